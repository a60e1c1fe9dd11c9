"""Plays one episode: set-up, play, scoring and clean-up, each with its deadline."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator.runner.client.deadline import EpisodeDeadline
from orchestrator.runner.client.session import Session
from orchestrator.runner.envs import LiveEnv
from orchestrator.runner.limit_errors import passes_on_limit
from orchestrator.runner.model_mistakes import is_agent_turn_limit, passes_on_mistake
from orchestrator.runner.outputs import read_metrics, read_score, read_stop, read_text
from orchestrator.runner.stages.judge.transcript import Transcript
from paceline._core.errors import RetryableError, one_line, place_of
from paceline._core.hooks import call_hook, refuse_unrun
from paceline._core.process.loop_time import checking
from paceline._core.records import EpisodeRecord
from paceline._core.task import Split, Task
from paceline.env import Env
from paceline.episode import Episode

log = logging.getLogger(__name__)

_GRACE_S = 5.0
_OUR_CANCELLATION = "its group is no longer wanted"
_TASKS: set[asyncio.Task[None]] = set()


class Attempt:
    """One try at an episode. A hook may raise anything, even SystemExit, or cancel its own task."""

    def __init__(self, live: LiveEnv, task: Task, split: Split, session: Session) -> None:
        self._live, self._session, self._task_id = live, session, task.id
        self.episode = Episode(task, split, session)
        self.record = EpisodeRecord(turns=session.turns, started_at=time.time())
        self.is_retryable = False
        self.transcript = Transcript()
        """Stays empty unless the env has a judge."""
        self._stage, self._deadline = "setup", session.deadline

    async def run(self) -> None:
        """Never raises for the env's faults: they go in the record."""
        # The stages share one task, as libraries' cancel scopes need.
        if await run_or_abandon(self._run_stages(), lambda: self._deadline):
            return
        self._session.close()
        if self._stage == "clean-up":
            self.record.metrics["cleanup_failed"] = 1.0
        else:
            self._fail(ignored_deadline(self._stage))
            _hold(asyncio.create_task(self._clean_up()))

    def set_score(self, given: object) -> None:
        score = read_score(given)
        if self.record.role_rewards and not score.roles:
            raise ValueError("score gave rewards for roles, so score_group must give a Score with them too")
        self.episode.metrics.update(score.parts)
        self.keep_metrics()
        self.record.reward = self.episode.reward = score.reward
        self.record.role_rewards = score.roles
        for turn in self.record.turns if score.roles else ():
            if turn.role is None and turn.session_id in score.roles:  # how an agent names its role
                turn.role = turn.session_id
            if turn.trained and turn.role not in (None, *score.roles):
                raise ValueError(f"Score.roles has no reward for {turn.role!r}, only for {[*score.roles]}")

    def keep_metrics(self) -> None:
        self.record.metrics |= read_metrics(self.episode.metrics)

    def keep_notes(self) -> None:
        if self.episode._notes:
            self.record.note = read_text("\n".join(self.episode._notes))

    def _fail(self, error: BaseException) -> None:
        self.record.fail(log_failure(error, f"task {self._task_id}"), place_of(error))

    async def _run_stage(self, seconds: float, stage: str, hook: Callable[..., Any], *args: Any) -> Any:
        self._stage = stage
        return await call_with_deadline(self._deadline, seconds, stage, hook, *args)

    async def _run_stages(self) -> None:
        timing = self.record.timing
        with timed([self.record], "total_s"):
            try:
                with timed([self.record], "setup_s"):
                    await self._set_up()
                await self._play()
                with timed([self.record], "scoring_s"):
                    await self._score()
            except BaseException as error:
                if self.record.error is None:  # or it has been abandoned
                    self.is_retryable = isinstance(error, RetryableError)
                    self._fail(error)
            finally:
                self._session.close()
                await self._clean_up()
        timing.model_s, timing.env_s = self._session.model_s, sum(turn.env_s for turn in self.record.turns)
        timing.generation_s = timing.model_s + timing.env_s
        timing.overhead_s = timing.total_s - timing.setup_s - timing.generation_s - timing.scoring_s

    async def _set_up(self) -> None:
        self._session.begin("setup")
        await self._run_stage(self._live.config.setup_timeout_s, "setup", self._live.env.setup, self.episode)
        self._session.raise_fault()

    async def _play(self) -> None:
        session, deadline = self._session, self._session.deadline
        seconds = self._live.config.timeout_s
        self._stage = "play"
        session.begin("play", self.transcript.add if self._live.config.is_judged else None)
        try:
            async with deadline.limit(seconds):
                session.note_activity()
                refuse_unrun(
                    await deadline.charging_blocked_time(call_hook(self._live.env.play, self.episode)), "play"
                )
        except Exception as error:
            if not (session.failure or passes_on_limit(error, session)):
                if not passes_on_mistake(error, session):
                    raise
                log.debug("task %s is scored, though its agent raised %s", self._task_id, one_line(error))
                self.episode.metrics["agent_raised"] = 1.0
                if is_agent_turn_limit(error):
                    self.episode.stop = "turns"
        finally:
            is_stalled = deadline.expired and session.idle_s > seconds / 2
            session.end_play()
        if self.record.error:
            raise ignored_deadline("play")
        session.raise_fault()
        if deadline.expired:
            self.episode.stop = "timeout"
        elif session.limit:
            self.episode.stop = session.limit.stop
        elif session.reply.finish == "length":
            self.episode.stop = "length"
        self.record.stop = self.episode.stop = read_stop(self.episode.stop)
        self.record.stalled = is_stalled

    async def _score(self) -> None:
        env, config = self._live.env, self._live.config
        may_lack_score = config.is_judged or getattr(config, "teacher", None)
        if may_lack_score and not (overrides(env, "score") or overrides(env, "score_group")):
            self.keep_metrics()
            return
        self._session.begin("score")
        score = await self._run_stage(config.score_timeout_s, "score", env.score, self.episode)
        self._session.raise_fault()
        self.set_score(score)

    async def _clean_up(self) -> None:
        """The episode is already scored, so a fault here is counted but costs it nothing."""
        self._deadline = EpisodeDeadline()  # an abandoned hook still holds the session's
        try:
            await self._run_stage(self._live.config.cleanup_timeout_s, "clean-up", self.episode.stack.aclose)
            if self.record.error is None:
                self.keep_metrics()
        except BaseException as error:
            log_failure(error, f"the clean-up of task {self._task_id}")
            self.record.metrics["cleanup_failed"] = 1.0


@contextmanager
def timed(records: list[EpisodeRecord], *fields: str) -> Iterator[None]:
    """Add the block's duration to these fields of each record's timing."""
    started = time.perf_counter()
    try:
        yield
    finally:
        spent = time.perf_counter() - started
        for record, name in itertools.product(records, fields):
            setattr(record.timing, name, getattr(record.timing, name) + spent)


def _hold(task: asyncio.Task[None]) -> asyncio.Task[None]:
    """Keep a task alive until it ends, since the loop holds it only weakly."""
    _TASKS.add(task)
    task.add_done_callback(_TASKS.discard)
    return task


async def call_with_deadline(
    deadline: EpisodeDeadline, seconds: float, stage: str, hook: Callable[..., Any], *args: Any
) -> Any:
    """Calls a hook. Past its deadline that is a TimeoutError, even if it catches that and returns."""
    async with deadline.limit(seconds):
        result = await deadline.charging_blocked_time(call_hook(hook, *args))
    if deadline.expired:
        raise TimeoutError(f"{stage} took longer than {seconds:g} s")
    return refuse_unrun(result, stage)


async def run_or_abandon(work: Coroutine[Any, Any, None], deadline: Callable[[], EpisodeDeadline]) -> bool:
    """Runs `work` as a task. Return False if it was abandoned for swallowing the deadline's cancellation."""
    loop, task = asyncio.get_running_loop(), _hold(asyncio.create_task(work))
    overdue: asyncio.Future[None] = loop.create_future()

    def check() -> float | None:
        if deadline().overdue_s <= _GRACE_S:
            return _GRACE_S
        overdue.set_result(None)
        return None

    try:
        # A plain timer: waking a task for each check adds up over thousands of episodes.
        with checking(check, _GRACE_S):
            await asyncio.wait([task, overdue], return_when=asyncio.FIRST_COMPLETED)
        # A hook's `cancel()` or GeneratorExit can still hit the task after `work` has dealt with it.
        if task.done() and not task.cancelled() and not isinstance(task.exception(), GeneratorExit):
            task.result()
        return task.done()
    finally:
        task.cancel(_OUR_CANCELLATION)


def ignored_deadline(stage: str) -> TimeoutError:
    return TimeoutError(f"{stage} went on after its deadline had cancelled it")


def overrides(env: Env, hook: str) -> bool:
    return getattr(getattr(env, hook), "__func__", None) is not getattr(Env, hook)


def log_failure(error: BaseException, what: str) -> str:
    """Logs the traceback and gives one line for the record. Passes our own cancellation on."""
    if isinstance(error, asyncio.CancelledError) and error.args == (_OUR_CANCELLATION,):
        raise error
    log.warning("%s failed", what, exc_info=(type(error), error, error.__traceback__))
    return one_line(error)
