"""What an agent is given for one step of one episode."""

import asyncio
import math
from collections.abc import Mapping

from paceline import Episode
from paceline.envs._shared.core import comes_from, text_of, usable_time
from paceline.envs.terminal.sandboxes.sandbox import Sandbox
from paceline.envs.terminal.sandboxes.shell import Result, SandboxLost
from paceline.envs.terminal.tasks.folder import Step


class TrialOver(Exception):
    """Raised by `run` when no more commands may run. Let it end the agent; the step is still graded."""


class Trial:
    """An agent's handle on its task: the instruction, the model, and commands in the sandbox."""

    def __init__(
        self,
        episode: Episode,
        session_id: str,
        step: Step,
        sandbox: Sandbox,
        timeout_s: float,
        most_bytes: int,
    ) -> None:
        self.episode = episode
        """Has `chat`, and `base_url`, `api_key` and `sdk_env` for an SDK's client."""
        self.instruction = step.instruction
        self.session_id = session_id
        """The same for every step of the episode."""
        self._step, self._sandbox, self._timeout_s, self._most_bytes = step, sandbox, timeout_s, most_bytes
        # Waiting for the model does not count: that depends on the run's load, and on pauses.
        self._left_s = step.agent.timeout_sec or math.inf
        self._loop, self._turn = asyncio.get_running_loop(), asyncio.Lock()
        self._over: str | None = None
        self._is_lost = False

    async def run(
        self, command: str, timeout_s: float | None = None, *, env: Mapping[str, str] = {}
    ) -> Result:
        """Runs `command` in a new bash in the task's working directory.

        `env` adds variables: `episode.sdk_env` for a command that is itself an agent.
        """
        async with self._turn:
            if self._over:
                raise TrialOver(self._over)
            self._count("commands")
            started, seconds = usable_time(), min(timeout_s or self._timeout_s, self._left_s)
            try:
                result = await self._sandbox.run(
                    command,
                    seconds if math.isfinite(seconds) else None,
                    user=self._step.agent.user,
                    env={**self._step.agent.env, **env},
                    max_bytes=self._most_bytes,
                )
            except SandboxLost as error:
                self._over, self._is_lost = str(error), True
                raise TrialOver(self._over) from None
            self._left_s -= seconds if result.timed_out else usable_time() - started
            if result.timed_out:
                self._count("command_timeouts")
            if self._left_s <= 0:
                self._over, self.episode.stop = "the task's time is up", "timeout"
                raise TrialOver(self._over)
            return result

    def run_blocking(
        self, command: str, timeout_s: float | None = None, *, env: Mapping[str, str] = {}
    ) -> Result:
        """`run`, for an agent that is a plain `def`."""
        return asyncio.run_coroutine_threadsafe(self.run(command, timeout_s, env=env), self._loop).result()

    def _count(self, metric: str) -> None:
        self.episode.metrics[metric] = self.episode.metrics.get(metric, 0) + 1

    def _explains(self, error: Exception) -> bool:
        """Whether `error` only passes on our `TrialOver`, which an agent may wrap or quote."""
        reason = self._over
        if reason is None:
            return False
        return comes_from(error, lambda each: isinstance(each, TrialOver) or reason in text_of(each))

    def _end(self) -> None:
        """A thread of the agent's that is still running must not act during grading."""
        self._over = self._over or "the agent's turn has ended"
