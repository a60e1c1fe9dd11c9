"""What the sandboxes on the runner's own machine share: a shell for commands, and a claim on its room."""

import os
import shlex
from abc import abstractmethod
from dataclasses import dataclass

from paceline.envs.terminal.sandboxes.provider import SandboxProvider, SandboxSpec
from paceline.envs.terminal.sandboxes.sandbox import ROOT, Sandbox, SandboxError
from paceline.envs.terminal.sandboxes.shell import FLOOD_BYTES, Result, Shell

MAX_PROCESSES = 1024


@dataclass(frozen=True, kw_only=True)
class Limits:
    memory_mb: int
    network: bool


class LocalProvider(SandboxProvider):
    """A provider whose sandboxes run on the runner's machine."""

    isolates_grader = True

    def resources(self, spec: SandboxSpec) -> dict[str, float]:
        """The limits that the task or the config states. The default is a backstop, and no estimate."""
        needs: dict[str, float] = {}
        if spec.cpus:
            needs["cpus"] = min(spec.cpus, os.cpu_count() or 1)
        if spec.memory_mb:
            needs["memory_gib"] = spec.memory_mb / 1024
        return needs


class ShellSandbox(Sandbox):
    """A sandbox that is driven through one long-lived `Shell` for each user."""

    @abstractmethod
    async def shell(self, user: str | None) -> Shell: ...

    async def exec(self, command: str, user: str | None, timeout_s: float | None) -> Result:
        return await self._exec_shortened(command, user, timeout_s, FLOOD_BYTES)

    async def _exec_shortened(
        self, command: str, user: str | None, timeout_s: float | None, max_bytes: int
    ) -> Result:
        shell = await self.shell(user)
        return await shell.run(command, timeout_s, max_bytes)

    async def upload(self, archive: bytes, folder: str) -> None:
        target, shell = shlex.quote(folder), await self.shell(ROOT)
        result = await shell.run_with_input(f"mkdir -p {target} && tar -xof - -C {target}", archive)
        if result.exit_code != 0:
            raise SandboxError(f"files could not be put in {folder}: {result.tail}")
