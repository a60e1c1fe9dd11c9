"""A task's steps. In each, the sandbox is prepared, the agent acts, and the tests grade it."""

import asyncio
import shlex
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from paceline import Episode, RetryableError, Score
from paceline.envs._shared.core import mean
from paceline.envs.terminal.grading import WIPE, GraderError, Rewards, grade
from paceline.envs.terminal.sandboxes.sandbox import ROOT, Sandbox, SandboxError
from paceline.envs.terminal.tasks.files import files_in
from paceline.envs.terminal.tasks.folder import Step, TaskFolder
from paceline.envs.terminal.tasks.settings import Healthcheck
from paceline.envs.terminal.trial import Trial


@dataclass(frozen=True, kw_only=True)
class StepConfig:
    agent: Callable[[Trial], Awaitable[None]]
    command_timeout_s: float
    max_output_bytes: int
    grader_network: bool
    isolate_grader: bool
    reward_key: str | None


class StepRunner:
    """Takes one episode through its task's steps."""

    def __init__(self, episode: Episode, task: TaskFolder, sandbox: Sandbox, config: StepConfig) -> None:
        self._episode, self._task, self._sandbox, self._config = episode, task, sandbox, config
        self._session_id = uuid.uuid4().hex
        self._graded: list[Rewards] = []
        self._failure: Exception | None = None
        self._is_lost = False
        self._is_below_min_reward = False
        self._needs_grading = False  # whether a step has been prepared, but not yet graded

    @property
    def _step(self) -> Step:
        return self._task.steps[len(self._graded)]

    async def begin(self) -> None:
        await self._sandbox.run_as_root(f"mkdir -p {shlex.quote(self._sandbox.workdir)}")
        await self._await_health(self._task.settings.environment.healthcheck)
        await self._prepare()

    async def play(self) -> None:
        """Plays the steps. `score` grades the last one, or one that a limit cuts short."""
        while True:
            await self._act()
            if self._is_lost or self._sandbox._fault or self._step is self._task.steps[-1]:
                return
            try:
                await self._grade()
                if self._is_below_min_reward:
                    return
                await self._prepare()
            except Exception as error:  # in `play`, it might pass for a limit that the agent has hit
                self._failure = error
                return

    async def score(self) -> Score:
        if failure := self._failure or self._sandbox._fault:
            raise failure
        if self._needs_grading:
            await self._grade()
        # Steps that the agent had no time for count as 0. Those that min_reward skips do not count.
        missed = 0 if self._is_below_min_reward else len(self._task.steps) - len(self._graded)
        counted = self._graded + [{} for _ in range(missed)]
        if self._task.settings.multi_step_reward_strategy == "final":
            counted = counted[-1:]
        names = {name: None for rewards in counted for name in rewards if name != "reward"}
        parts = {name: mean(rewards.get(name, 0.0) for rewards in counted) for name in names}
        for step, rewards in zip(self._task.steps, self._graded, strict=False):
            if step.name:
                parts[f"step_{step.name}"] = self._reward(rewards)
        return Score(mean(self._reward(rewards) if rewards else 0.0 for rewards in counted), parts)

    async def _prepare(self) -> None:
        step, sandbox = self._step, self._sandbox
        if step.workdir:
            await sandbox.put(files_in(step.workdir), sandbox.workdir, scripts="setup.sh")
            if (step.workdir / "setup.sh").is_file():
                seconds = self._task.settings.environment.build_timeout_sec
                if (result := await sandbox.run("bash setup.sh", seconds, user=ROOT)).exit_code != 0:
                    raise SandboxError(f"setup.sh of step {step.name} failed: {result.tail}")
        await self._await_health(step.healthcheck)
        # So that a user who does not exist is no fault of the agent's.
        if (result := await sandbox.run("true", user=step.agent.user)).exit_code != 0:
            raise SandboxError(f"the agent's user cannot run a command: {result.tail}")
        self._needs_grading = True

    async def _await_health(self, check: Healthcheck | None) -> None:
        started, failures = time.monotonic(), 0
        while check and (result := await self._sandbox.run(check.command, check.timeout_sec)).exit_code != 0:
            if time.monotonic() - started >= check.start_period_sec:
                failures += 1
            if failures >= max(check.retries, 1):
                raise RetryableError(f"the health check `{check.command}` kept failing: {result.tail}")
            await asyncio.sleep(check.interval_sec)

    async def _act(self) -> None:
        config = self._config
        limits = (config.command_timeout_s, config.max_output_bytes)
        trial = Trial(self._episode, self._session_id, self._step, self._sandbox, *limits)
        try:
            await config.agent(trial)
        except Exception as error:
            if not (self._sandbox._fault or trial._explains(error)):
                raise
        finally:
            trial._end()
            if trial._is_lost:
                self._is_lost = True
                self._episode.metrics["sandbox_lost"] = 1.0

    async def _grade(self) -> None:
        step = self._step
        if self._config.isolate_grader:
            network = self._config.grader_network and self._task.wants_network(step.verifier)
            async with self._sandbox.isolated(network) as isolated:
                isolated.workdir, isolated.env = self._sandbox.workdir, self._sandbox.env
                rewards = await grade(isolated, step)
        else:
            rewards = await grade(self._sandbox, step)
            await self._sandbox.run_as_root(WIPE)
        reward, least = self._reward(rewards), step.min_reward
        if isinstance(least, dict):
            self._is_below_min_reward = any(key not in rewards or rewards[key] < least[key] for key in least)
        else:
            self._is_below_min_reward = least is not None and reward < least
        self._graded.append(rewards)
        self._needs_grading = False

    def _reward(self, rewards: Rewards) -> float:
        if (key := self._config.reward_key) and key not in rewards:
            raise GraderError(f"test.sh gave no reward named {key!r}, only {', '.join(rewards)}")
        return rewards.get(key or "reward", mean(rewards.values()))
