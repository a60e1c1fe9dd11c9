"""Updates one worker's weights: prepare, pause, load, label, resume, check."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from inference.client import PatchRefused, RequestRefused, WorkerClient, WorkerFailed, WorkerUnavailable
from inference.protocol import INITIAL_LABEL, RankFacts
from orchestrator.daemon.fleet.chains import PATCHES_AT_ONCE, Chains, OutOfReach, Route
from orchestrator.daemon.fleet.handshake import HandshakeResult, check_sampling
from orchestrator.daemon.fleet.routing_check import RoutingCheck
from orchestrator.daemon.fleet.transports import Load, NoSender, Transport
from orchestrator.daemon.fleet.version_checks import VersionChecks, WrongWeights
from orchestrator.runner.client.labels import RELEASED, claim, label
from paceline._core.runfolder.versions import Manifest

log = logging.getLogger(__name__)


class NeedsWhole(WorkerFailed):
    """A worker cannot apply patches until it has loaded a whole version."""


@dataclass(frozen=True)
class UpdateTimes:
    paused_s: float
    since_step_s: float


class Worker:
    """One inference worker as the fleet sees it: its client, and the version that it is known to hold."""

    def __init__(
        self,
        client: WorkerClient,
        transport: Transport,
        chains: Chains,
        run_id: str,
        on_arriving: Callable[[], None] = lambda: None,
    ) -> None:
        self.client = client
        self.version: int | None = None
        """The version that has passed the checks. While this is None it gets no traffic."""
        self.arriving: int | None = None
        """The version that it has paused for, and so the only one that a new request can get."""
        self.loading: int | None = None
        self.loading_from: int | None = None
        """The whole version that the way to `loading` starts with, if any."""
        self.ranks: list[RankFacts] = []
        self.fault: str | None = None
        self.has_served = False
        self.is_suspect = False
        self.failed_fetches = 0
        self._transport, self._chains, self._run_id = transport, chains, run_id
        self._on_arriving = on_arriving
        self._is_ours = False
        self._digest: str | None = None
        self._checks = VersionChecks(client)
        self._routing: RoutingCheck | None = None

    async def register(self, found: HandshakeResult, version: int) -> None:
        """Claims a worker whose weights are unknown for this run, and brings it to `version`."""
        self.loading = version
        self._routing = found.routing
        try:
            if found.is_untouched:
                await check_sampling(self.client, self._routing)
                self._digest = None
                self._checks.forget()
            elif found.ranks and found.ranks[0]["takes_broadcast"]:
                await self.client.abandon_update()
            self._is_ours = True
            if found.gets_patches:
                await self.client.expect_patches()
            if found.is_untouched and version == 0:
                await self.client.set_label(label(self._run_id, 0))
            else:
                await self.client.set_label(claim(self._run_id))
                await self._update(version)
            if not found.is_untouched:
                await check_sampling(self.client, self._routing)
            self.version = version
        finally:
            self.loading = self.loading_from = None

    async def move_to(self, version: int) -> UpdateTimes | None:
        self.loading = version
        try:
            times = await self._update(version)
            self.version = version
            return times
        finally:
            self.arriving = self.loading = self.loading_from = None

    async def confirm(self) -> None:
        """Checks its version label: a worker that restarted on the same port has the base model again."""
        assert self.version is not None
        if (found := await self.client.label()) != label(self._run_id, self.version):
            raise WrongWeights(f"{self.client.url} now has the weights {found!r}")
        if self.is_suspect:
            self.is_suspect = False
            await check_sampling(self.client, self._routing)

    async def release(self) -> None:
        """Lets another run use it."""
        if self._is_ours:
            untouched = self.version == 0 and self._digest is None and not await self.client.is_paused()
            await self.client.set_label(INITIAL_LABEL if untouched else RELEASED)

    async def _update(self, version: int) -> UpdateTimes | None:
        is_fresh = self.version is None
        route = await self._route(self.version, version)
        if route.manifest and not is_fresh and route.manifest.digest == self._digest:
            await self.client.set_label(label(self._run_id, version))  # the step changed nothing
            return None
        try:
            try:
                return await self._follow(route, version, is_fresh)
            except NeedsWhole as error:
                log.info("a worker must load a whole version: %s", error)
                return await self._follow(await self._route(None, version), version, self.version is None)
        except (WrongWeights, WorkerFailed):
            self._chains.ask_for_whole(version)  # in case the chain is to blame
            raise

    async def _route(self, held: int | None, version: int) -> Route:
        takes_patches = bool(self.ranks and self.ranks[0].get("takes_patches"))
        route = await self._chains.route(held, version, takes_patches)
        self.loading_from = route.whole
        return route

    async def _follow(self, route: Route, version: int, is_fresh: bool) -> UpdateTimes | None:
        client, manifest = self.client, route.manifest
        loads = self._loads(route, is_fresh)
        async with contextlib.AsyncExitStack() as stack:
            first_load = await anext(loads)
            paused_at = time.perf_counter()
            async with client.pausing("abort" if is_fresh else "keep", early=route.whole is None):
                probing = None
                if manifest and not is_fresh:
                    # Queued now, it is the first to run. After the resume it would wait for a reply to end.
                    probing = stack.enter_context(self._checks.probing(manifest))
                if probing and route.whole is not None:  # a patch's pause is too short to be of use
                    self.arriving = version
                    self._on_arriving()
                await first_load()
            try:
                if route.whole_manifest:
                    await self._checks.before_resume(route.whole_manifest, self.ranks)
                async for load in loads:
                    await load()
            except (OutOfReach, NeedsWhole):
                self.version = None  # it is left between two versions
                raise
            await client.set_label(label(self._run_id, version))
            await client.resume()
            paused_s = time.perf_counter() - paused_at
            if not manifest:
                self._digest = None
                self._checks.forget()
                return None
            self._digest = manifest.digest
            probing = probing or stack.enter_context(self._checks.probing(manifest))
            try:
                await self._checks.after_resume(manifest, self.ranks, probing)
            except WrongWeights:
                with contextlib.suppress(WorkerUnavailable, RequestRefused):
                    await client.pause("keep")
                raise
        return UpdateTimes(paused_s, time.time() - manifest.stepped_at)

    async def _loads(self, route: Route, is_fresh: bool) -> AsyncIterator[Load]:
        """Prepares each load as it is asked for. A worker that has kept up has only one."""
        if route.whole is not None:
            yield await self._transport.prepare_whole(self.client, self.ranks, route.whole, is_fresh)
        for start in range(0, len(route.patches), PATCHES_AT_ONCE):
            yield await self._prepare_patches(route.patches[start : start + PATCHES_AT_ONCE])

    async def _prepare_patches(self, patches: list[Manifest]) -> Load:
        try:
            return await self._transport.prepare_patches(self.client, patches)
        except NoSender as error:
            raise OutOfReach(str(error)) from None
        except PatchRefused as refusal:
            if refusal.fault == "needs_whole":
                raise NeedsWhole(str(refusal)) from None
            if refusal.fault == "damaged":
                self._chains.note_damage([each.version for each in patches], str(refusal))
            raise OutOfReach(str(refusal)) from None
