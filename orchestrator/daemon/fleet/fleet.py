"""Keeps each worker on its target version, and takes a dead or faulty worker out of service.

The supervisor replaces a dead worker's process. The new one is found here, and gets weights before traffic.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

import aiohttp

from inference.client import RequestRefused, WorkerClient, WorkerUnavailable
from orchestrator.daemon.fleet.chains import BrokenChain, Chains, OutOfReach
from orchestrator.daemon.fleet.discovery import Discovery
from orchestrator.daemon.fleet.handshake import IncompatibleWorker, handshake
from orchestrator.daemon.fleet.transports import BroadcastTransport, FileTransport, NoSender, Transport
from orchestrator.daemon.fleet.worker import UpdateTimes, Worker, WrongWeights
from orchestrator.daemon.schedule import placement
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.process.background import wait_at_most
from paceline._core.runfolder.layout import RunFolder

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 1.0
_LOOK_WHILE_NONE_SERVES_S = 0.1
_WAIT_FOR_REPAIR_S = 0.25
_PING_EVERY_S = 5.0
_MAX_FAILED_UPDATES = 3
_MAX_FAILED_FETCHES = 8
_MAX_RETRY_DELAY_S = 60
_RELEASE_PATIENCE_S = 5


class DuplicateWorker(Exception):
    """A second URL for a worker that is already in use."""


class WorkerSilent(WorkerUnavailable):
    """A worker has not answered for `silence_s`."""


_BLAMELESS = (NoSender, OutOfReach, DuplicateWorker, WorkerSilent)
_FAULTS = (WorkerUnavailable, RequestRefused, WrongWeights, IncompatibleWorker, *_BLAMELESS)


class Fleet:
    """The run's inference workers, each with a task that loads versions into it and watches it."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        http: aiohttp.ClientSession,
        on_change: Callable[[], None],
        on_update: Callable[[UpdateTimes], None] = lambda times: None,
    ) -> None:
        self._config, self._folder, self._http = config, folder, http
        self._on_change, self._on_update = on_change, on_update
        self._run_id = folder.identity().id
        self._discovery = Discovery(config, folder)
        self._transport: Transport = FileTransport(folder, config.model.name)
        if config.inference.weights == "broadcast":
            self._transport = BroadcastTransport(folder)
        self.chains = Chains(folder)
        self._target: tuple[int, int | None] | None = None
        self._target_changed = asyncio.Event()
        self._given_up: set[str] = set()
        self.workers: dict[str, Worker] = {}

    def set_target(self, newest: int, lease: int | None) -> None:
        """Workers move to the `newest` version, except one that holds the `lease` for an eval."""
        if self._target != (newest, lease):
            self._target = newest, lease
            self._target_changed.set()
            self._target_changed = asyncio.Event()

    @property
    def serving(self) -> dict[str, int]:
        return {url: worker.version for url, worker in self.workers.items() if worker.version is not None}

    @property
    def arriving(self) -> dict[str, int]:
        """The version that each serving worker has paused for."""
        versions = {url: self.workers[url].arriving for url in self.serving}
        return {url: version for url, version in versions.items() if version is not None}

    @property
    def admission_version(self) -> int | None:
        """Groups start during a worker's pause, so that their requests are there when it resumes."""
        return placement.admission_version(self._held() | self.arriving, self._lease)

    @property
    def checked_version(self) -> int | None:
        """`admission_version`, by the versions that have passed their checks."""
        return placement.admission_version(self._held(), self._lease)

    @property
    def versions_in_use(self) -> set[int]:
        versions = (
            each for worker in self.workers.values() for each in (worker.loading, worker.loading_from)
        )
        return set(filter(None, versions))

    @property
    def versions_held(self) -> set[int]:
        """The versions from which workers will go on by patches."""
        versions = (
            each for worker in self.workers.values() for each in (worker.version, worker.loading_from)
        )
        return set(filter(None, versions))

    @property
    def fault(self) -> str | None:
        return next(filter(None, (each.fault for each in self.workers.values())), self._discovery.dns_fault)

    def mark_suspect(self, url: str) -> None:
        """A request failed there. The request may be to blame, so the worker is only tested."""
        if worker := self.workers.get(url):
            worker.is_suspect = True

    async def run(self) -> None:
        tasks: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            for service in self._config.inference.dns:
                group.create_task(self._discovery.follow(service))
            while True:
                urls = await self._discovery.urls()
                for url in urls - tasks.keys():
                    client = WorkerClient(self._http, url)
                    self.workers[url] = Worker(
                        client, self._transport, self.chains, self._run_id, self._on_change
                    )
                    tasks[url] = group.create_task(self._manage(self.workers[url]))
                for url in tasks.keys() - urls:
                    log.info("the worker at %s has left", url)
                    tasks.pop(url).cancel()
                    self._given_up.discard(url)
                    group.create_task(_release(self.workers.pop(url)))
                    self._on_change()
                await asyncio.sleep(_LOOK_EVERY_S if self.serving else _LOOK_WHILE_NONE_SERVES_S)

    async def release(self) -> None:
        await asyncio.gather(*map(_release, self.workers.values()))

    @property
    def _lease(self) -> int | None:
        return self._target[1] if self._target else None

    def _held(self) -> dict[str, int | None]:
        """The version of each worker that is not faulty, so that an eval's lease never waits on one."""
        return {url: worker.version for url, worker in self.workers.items() if not worker.fault}

    async def _manage(self, worker: Worker) -> None:
        failed_updates = 0
        while self._target is None:
            await self._target_changed.wait()
        while True:
            try:
                async with self._unless_silent(worker):
                    await self._follow_target(worker)
                failed_updates = 0
            except _FAULTS as error:
                if str(error) != worker.fault:
                    log.warning("a worker is out of service: %s", error)
                worker.fault = str(error)
                self._take_out_of_service(worker)
                # One that answers, yet cannot take the weights, will not recover by waiting.
                if not isinstance(error, _BLAMELESS) and await worker.client.is_up():
                    failed_updates += 1
                if self._is_beyond_repair(error) or failed_updates >= _MAX_FAILED_UPDATES:
                    self._give_up_on(worker, error)
                await asyncio.sleep(min(_LOOK_EVERY_S * max(1, failed_updates), _MAX_RETRY_DELAY_S))

    def _is_beyond_repair(self, error: Exception) -> bool:
        if isinstance(error, BrokenChain):
            return not self._config.train.envs  # an eval alone has no trainer
        return isinstance(error, IncompatibleWorker)

    @contextlib.asynccontextmanager
    async def _unless_silent(self, worker: Worker) -> AsyncIterator[None]:
        """Raises `WorkerSilent` once pings go unanswered. A load itself may take many minutes."""
        silence_s, now = self._config.orchestrator.silence_s, asyncio.get_running_loop().time

        async def extend(deadline: asyncio.Timeout) -> None:
            while True:
                await asyncio.sleep(min(_PING_EVERY_S, silence_s / 4))
                if await worker.client.is_up() and not deadline.expired():
                    deadline.reschedule(now() + silence_s)

        try:
            async with asyncio.timeout(silence_s) as deadline:
                pinging = asyncio.create_task(extend(deadline))
                yield
        except TimeoutError:
            raise WorkerSilent(f"{worker.client.url} was silent for {silence_s:g} s") from None
        finally:
            pinging.cancel()

    async def _follow_target(self, worker: Worker) -> None:
        if worker.version is None:
            await self._register(worker)
        elif worker.is_suspect:
            await worker.confirm()
        elif (target := self._target_of(worker)) == worker.version:
            await self._watch(worker)
        elif target < worker.version:
            self._take_out_of_service(worker)  # its requests were promised weights at least as new as it has
        else:
            await self._move(worker, target)

    async def _register(self, worker: Worker) -> None:
        if (url := worker.client.url) in self._discovery.out_of_reach:
            raise WorkerUnavailable(f"the worker at {url} is on another machine; give it an inference.host")
        found = await handshake(worker.client, self._config, self._run_id)
        for other in self.workers.values():
            if other is not worker and found.ranks and other.ranks == found.ranks:
                raise DuplicateWorker(f"the worker at {url} is already in use as {other.client.url}")
        worker.ranks = found.ranks
        await worker.register(found, self._target_of(worker))
        worker.fault, worker.has_served, worker.failed_fetches = None, True, 0
        self._given_up.discard(url)
        log.info("%s has joined with version %d", url, worker.version)
        self._on_change()

    async def _move(self, worker: Worker, target: int) -> None:
        try:
            times = await worker.move_to(target)
        except OutOfReach as error:
            # It goes on serving the version that it has, unless it alone may be what holds the run back.
            worker.failed_fetches += not isinstance(error, BrokenChain)
            if worker.version is None or worker.failed_fetches > _MAX_FAILED_FETCHES:
                raise
            await asyncio.sleep(_WAIT_FOR_REPAIR_S * max(1, worker.failed_fetches))
            return
        worker.failed_fetches = 0
        if times:
            text = "%s serves version %d, %.3f s after its step, and was paused for %.3f s"
            log.info(text, worker.client.url, target, times.since_step_s, times.paused_s)
            self._on_update(times)
        self._on_change()

    def _target_of(self, worker: Worker) -> int:
        assert self._target
        url = worker.client.url
        return placement.targets(self._held() | {url: worker.version}, *self._target)[url]

    async def _watch(self, worker: Worker) -> None:
        if not await wait_at_most(_LOOK_EVERY_S, self._target_changed.wait()):
            await worker.confirm()

    def _take_out_of_service(self, worker: Worker) -> None:
        worker.version = None
        self._on_change()

    def _give_up_on(self, worker: Worker, error: Exception) -> None:
        """It is still tried now and then, as someone may fix it. The run ends if it has no other."""
        url = worker.client.url
        self._given_up.add(url)
        named = {each.rstrip("/") for each in self._config.inference.urls}
        is_a_config_mistake = isinstance(error, IncompatibleWorker) and url in named and not worker.has_served
        none_is_left = self._given_up >= self.workers.keys() and not self._discovery.expects_more
        if is_a_config_mistake or none_is_left:
            raise FatalError(str(error))


async def _release(worker: Worker) -> None:
    with contextlib.suppress(WorkerUnavailable, RequestRefused):
        await wait_at_most(_RELEASE_PATIENCE_S, worker.release())
