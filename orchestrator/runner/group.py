"""Plays a group's episodes side by side, then lets the env and the judge compare them."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import cast

from orchestrator.runner.attempt import (
    Attempt,
    call_with_deadline,
    ignored_deadline,
    log_failure,
    overrides,
    run_or_abandon,
    timed,
)
from orchestrator.runner.client.deadline import EpisodeDeadline
from orchestrator.runner.client.session import Session
from orchestrator.runner.envs import LiveEnv
from orchestrator.runner.messages import Play
from orchestrator.runner.outputs import read_answer, read_info, read_name, read_prompt, read_scores
from orchestrator.runner.stages.judge.judging import GroupJudge
from paceline._core.errors import place_of
from paceline._core.records import EpisodeRecord, GroupRecord
from paceline._core.rewards import Score
from paceline._core.seeds import derive_seed
from paceline._core.task import Task

_RETRY_DELAYS_S = (1, 4)

OpenSession = Callable[[int], AbstractContextManager[Session]]


async def play_group(
    job: Play,
    live: LiveEnv,
    open_session: OpenSession,
    on_task: Callable[[str], None],
    judge: GroupJudge | None = None,
) -> GroupRecord:
    try:
        task = live.tasks[job.task_index]
        on_task(read_name(task.id, "a task's id"))
        metadata = read_info(task.info or {})
    except BaseException as error:
        return failed_group(job, error, f"reading task {job.task_index} of {job.env}")
    room = asyncio.Semaphore(job.at_once or job.size)
    attempts = await asyncio.gather(
        *(_play_episode(job, live, task, open_session, index, room) for index in range(job.size))
    )
    episodes = [attempt.record for attempt in attempts]
    record = GroupRecord(metadata=metadata, answer=read_answer(task.answer), episodes=episodes)
    if task.prompt is not None and not all(episode.turns for episode in episodes):
        record.prompt = read_prompt(task.prompt)
    if overrides(live.env, "score_group") and (scored := _not_failed(attempts)):
        with timed([attempt.record for attempt in scored], "scoring_s", "total_s"):
            await _score_together(live, scored)
    if judge and (scored := _not_failed(attempts)):
        with timed([attempt.record for attempt in scored], "scoring_s", "total_s"):
            await judge.annotate(record, [(attempt.record, attempt.transcript) for attempt in scored])
    for attempt in attempts:
        attempt.keep_notes()
    return record


def failed_group(job: Play, error: BaseException, doing: str) -> GroupRecord:
    text, place = log_failure(error, doing), place_of(error)
    episodes = [EpisodeRecord(error=text, error_place=place, stop="error") for _ in range(job.size)]
    return GroupRecord(episodes=episodes)


async def _play_episode(
    job: Play, live: LiveEnv, task: Task, open_session: OpenSession, index: int, room: asyncio.Semaphore
) -> Attempt:
    for retries, delay in enumerate((0, *_RETRY_DELAYS_S)):
        if delay:
            await asyncio.sleep(delay)
        async with room, live.concurrency_limit:
            with open_session(derive_seed(job.seed, index)) as session:
                attempt = Attempt(live, task, job.split, session)
                await attempt.run()
        if retries:
            attempt.record.metrics["retries"] = float(retries)
        if not attempt.is_retryable:
            break
    return attempt


async def _score_together(live: LiveEnv, attempts: list[Attempt]) -> None:
    deadline = EpisodeDeadline()

    def fail_all(error: BaseException) -> None:
        text = log_failure(error, "score_group")
        for attempt in _not_failed(attempts):  # an abandoned hook may yet end
            attempt.record.fail(text, place_of(error))

    async def run() -> None:
        try:
            await _call_score_group(live, attempts, deadline)
        except BaseException as error:
            fail_all(error)

    if not await run_or_abandon(run(), lambda: deadline):
        fail_all(ignored_deadline("score_group"))


async def _call_score_group(live: LiveEnv, attempts: list[Attempt], deadline: EpisodeDeadline) -> None:
    episodes = [attempt.episode for attempt in attempts]
    seconds = live.config.score_timeout_s
    scores = await call_with_deadline(deadline, seconds, "score_group", live.env.score_group, episodes)
    if scores is None and not (overrides(live.env, "score") or live.config.is_judged):
        raise ValueError("score_group must return the rewards, since the env has no score")
    if scores is None:  # it may have changed the episodes' rewards and metrics in place
        scores = [Score(cast(float, each.episode.reward), {}, each.record.role_rewards) for each in attempts]
    elif episodes != [attempt.episode for attempt in attempts]:
        raise ValueError("score_group changed its list, so the order of its rewards is unclear: sort a copy")
    for attempt, score in zip(attempts, read_scores(scores, len(attempts)), strict=True):
        attempt.set_score(score)


def _not_failed(attempts: list[Attempt]) -> list[Attempt]:
    return [attempt for attempt in attempts if attempt.record.error is None]
