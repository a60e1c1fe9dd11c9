"""Drives any provider: prepares images ahead of their episodes, and sets up each sandbox for its task."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager

from paceline.envs.terminal.sandboxes.provider import SandboxProvider, SandboxSpec
from paceline.envs.terminal.sandboxes.sandbox import Sandbox
from paceline.envs.terminal.tasks.files import files_in

log = logging.getLogger(__name__)

_MAX_PREPARING = 4
_MAX_PREFETCHING = 2  # fewer, so that an episode's own image never waits behind the others


class SandboxLifecycle:
    """One runner's use of a provider, from `start` to `close`."""

    def __init__(self, provider: SandboxProvider) -> None:
        self._provider = provider
        self._preparing: dict[str, asyncio.Task[None]] = {}
        self._prefetchers: list[asyncio.Task[None]] = []
        self._slots = asyncio.Semaphore(_MAX_PREPARING)

    async def start(self, prefetch: Iterable[SandboxSpec] = ()) -> None:
        await self._provider.start()
        waiting = iter(prefetch)
        self._prefetchers = [asyncio.create_task(self._prefetch(waiting)) for _ in range(_MAX_PREFETCHING)]

    async def close(self) -> None:
        running = [*self._prefetchers, *self._preparing.values()]
        for each in running:
            each.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        await self._provider.close()

    @asynccontextmanager
    async def open(self, spec: SandboxSpec, env: Mapping[str, object]) -> AsyncIterator[Sandbox]:
        await self._prepared(spec)
        async with self._provider.open(spec) as sandbox:
            if not isinstance(sandbox, Sandbox):
                name = type(self._provider).__name__
                raise TypeError(f"{name}.open must give a Sandbox, not {type(sandbox).__name__}")
            if spec.workdir:
                sandbox.workdir = spec.workdir if spec.workdir.startswith("/") else f"/{spec.workdir}"
            sandbox.env = {**sandbox.env, **env}
            await sandbox.run_as_root("mkdir -p /logs/{agent,artifacts,verifier} && chmod 777 /logs/*")
            if spec.context.is_dir() and not spec.dockerfile and not self._provider._copies_context:
                await sandbox.put(files_in(spec.context), sandbox.workdir)
            yield sandbox

    async def _prefetch(self, waiting: Iterator[SandboxSpec]) -> None:
        for spec in waiting:
            try:
                await self._prepared(spec)
            except Exception as error:
                log.warning("task %s has no image yet; its episodes will try again: %s", spec.task_id, error)

    async def _prepared(self, spec: SandboxSpec) -> None:
        """The work goes on when the episode that asked for it gives up, for the next one."""
        work = self._preparing.get(spec.task_id)
        if not work or (work.done() and (work.cancelled() or work.exception())):
            work = self._preparing[spec.task_id] = asyncio.create_task(self._prepare(spec))
        await asyncio.shield(work)

    async def _prepare(self, spec: SandboxSpec) -> None:
        async with self._slots:
            await self._provider.prepare(spec)
