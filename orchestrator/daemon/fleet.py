"""Finds the run's workers, and keeps each on the version that it should hold."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import aiohttp

from inference.client import RequestRefused, WorkerClient, WorkerUnavailable
from orchestrator.daemon.worker import Unsuitable, Worker, WrongWeights
from orchestrator.schedule import placement
from paceline.config.schema import Config
from paceline.role import Fatal
from paceline.runfolder.layout import RunFolder
from paceline.runfolder.registry import registered

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 1.0
_EAGERLY_S = 0.1
_MAX_FAILED_UPDATES = 3
_RELEASE_PATIENCE_S = 5


class Fleet:
    def __init__(
        self, config: Config, folder: RunFolder, http: aiohttp.ClientSession, on_change: Callable[[], None]
    ) -> None:
        self._config, self._folder, self._http, self._on_change = config, folder, http, on_change
        self._run_id = folder.identity().id
        self._named = {url.rstrip("/") for url in config.inference.urls}
        self._workers: dict[str, Worker] = {}
        self._aim: tuple[int, int | None] | None = None
        self._aim_changed = asyncio.Event()
        self.last_fault: str | None = None

    def aim(self, newest: int, lease: int | None) -> None:
        if self._aim != (newest, lease):
            self._aim = newest, lease
            self._aim_changed.set()
            self._aim_changed = asyncio.Event()

    @property
    def serving(self) -> dict[str, int]:
        return {url: version for url, version in self._held.items() if version is not None}

    @property
    def admission_version(self) -> int | None:
        return placement.admission_version(self._held, self._aim[1] if self._aim else None)

    @property
    def versions_in_use(self) -> set[int]:
        return {worker.loading for worker in self._workers.values() if worker.loading is not None}

    async def run(self) -> None:
        keepers: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                found = await asyncio.to_thread(registered, self._folder, "worker")
                urls = self._named | {entry.url for entry in found if entry.url}
                for url in urls - keepers.keys():
                    client = WorkerClient(self._http, url)
                    self._workers[url] = Worker(client, self._folder, self._run_id, self._config.model)
                    keepers[url] = group.create_task(self._keep(url))
                for url in keepers.keys() - urls:
                    log.warning("the worker at %s has gone", url)
                    keepers.pop(url).cancel()
                    del self._workers[url]
                    self._on_change()
                await asyncio.sleep(_LOOK_EVERY_S if self.serving else _EAGERLY_S)

    async def release(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELEASE_PATIENCE_S):
                await asyncio.gather(
                    *(each.release() for each in self._workers.values()), return_exceptions=True
                )

    @property
    def _held(self) -> dict[str, int | None]:
        return {url: worker.version for url, worker in self._workers.items()}

    async def _keep(self, url: str) -> None:
        worker, failed_updates = self._workers[url], 0
        while True:
            if self._aim is None:
                await self._aim_changed.wait()
                continue
            target = placement.targets(self._held, *self._aim)[url]
            try:
                if worker.version == target:
                    await self._watch(worker)
                else:
                    await self._move(worker, target)
                    failed_updates = 0
            except (WorkerUnavailable, RequestRefused, WrongWeights, Unsuitable) as error:
                failed_updates += not isinstance(error, Unsuitable) and await _is_up(worker)
                is_hopeless = isinstance(error, Unsuitable) and url in self._named
                if is_hopeless or failed_updates >= _MAX_FAILED_UPDATES:
                    raise Fatal(str(error)) from None
                if str(error) != self.last_fault:
                    log.warning("a worker is out of service: %s", error)
                self.last_fault = str(error)
                self._take_out(worker)
                await asyncio.sleep(_LOOK_EVERY_S)

    async def _watch(self, worker: Worker) -> None:
        try:
            await asyncio.wait_for(self._aim_changed.wait(), _LOOK_EVERY_S)
        except TimeoutError:
            await worker.confirm()

    async def _move(self, worker: Worker, target: int) -> None:
        if worker.version is not None and target < worker.version:
            self._take_out(worker)  # its requests were promised weights at least as new as it has
        await worker.move_to(target)
        log.info("%s serves version %d", worker.client.url, target)
        self._on_change()

    def _take_out(self, worker: Worker) -> None:
        worker.version = None
        self._on_change()


async def _is_up(worker: Worker) -> bool:
    """A worker that answers, yet cannot take the weights, will not mend by waiting."""
    try:
        await worker.client.model()
    except WorkerUnavailable:
        return False
    except RequestRefused:
        pass
    return True
