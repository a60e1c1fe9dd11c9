"""Sandboxes made of this machine's own /usr, read-only, over a root folder in memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

from paceline import FatalError
from paceline.envs.terminal.sandboxes.local import Limits, LocalProvider
from paceline.envs.terminal.sandboxes.namespaces import NamespaceSandbox, open_sandbox
from paceline.envs.terminal.sandboxes.provider import DEFAULT_MEMORY_MB, SandboxSpec
from paceline.envs.terminal.sandboxes.replay import check_replay, plan_build, replay
from paceline.envs.terminal.sandboxes.sandbox import Sandbox
from paceline.envs.terminal.sandboxes.shell import SandboxLost
from paceline.envs.terminal.sandboxes.system_folders import SystemChanges

_DEFAULT_STORAGE_MB = 10240


class Bubblewrap(LocalProvider):
    """The provider of bubblewrap's sandboxes, which replays each task's Dockerfile in place of an image."""

    _copies_context = True

    def __init__(self, tasks_folder: Path) -> None:
        # Under /usr, as in many images, these would be in plain view.
        private = {path.resolve() for path in (tasks_folder, Path.home(), Path.cwd())}
        self._hidden = {path for path in private if path.is_relative_to("/usr") and len(path.parts) > 3}

    def check(self, spec: SandboxSpec) -> list[str]:
        if (task := spec.context.parent.resolve()).is_relative_to("/usr"):
            self._hidden.add(task)
        return check_replay(spec)

    async def start(self) -> None:
        try:
            async with self._sandbox(Limits(memory_mb=256, network=False), 1, SystemChanges()):
                pass
        except SandboxLost as error:
            needs = "It needs version 0.8 or newer, and user namespaces for users other than root."
            raise FatalError(f"bubblewrap does not work here. {needs}\n{error}") from None

    @asynccontextmanager
    async def open(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        build = await asyncio.to_thread(plan_build, spec)
        limits = Limits(memory_mb=spec.memory_mb or DEFAULT_MEMORY_MB, network=spec.network)
        storage_mb = min(spec.storage_mb or _DEFAULT_STORAGE_MB, limits.memory_mb)
        async with self._sandbox(limits, storage_mb, build.changes) as sandbox:
            await replay(build, sandbox, spec)
            sandbox.workdir, sandbox.env = build.workdir, build.recipe.env
            yield sandbox

    def _sandbox(
        self, limits: Limits, storage_mb: float, changes: SystemChanges
    ) -> AbstractAsyncContextManager[NamespaceSandbox]:
        outermost = [path for path in self._hidden if self._hidden.isdisjoint(path.parents)]
        return open_sandbox(limits, storage_mb, outermost, changes)
