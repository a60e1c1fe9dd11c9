"""Routes requests to workers."""

import asyncio
import functools
import logging
import random
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy as np
from numpy.typing import NDArray

from inference.client import WorkerClient, WorkerUnavailable
from inference.protocol import PROBE_IDS, Choice, GenerateRequest, SamplingParams
from inference.routed_experts import BadRouting, read_routing
from orchestrator.runner.client.deadline import EpisodeDeadline
from orchestrator.runner.client.labels import version_of
from orchestrator.runner.client.liveness import LivenessProbe
from orchestrator.runner.client.session import TurnOptions
from paceline._core.seeds import derive_seed

log = logging.getLogger(__name__)

_RETRY_DELAYS_S = (0.25, 0.5, 1, 2, 4, 8, 16)
_MAX_STOP_STRINGS = 4  # vLLM refuses more. The renderer client cuts the reply at the others.


@dataclass(eq=False)
class GroupAffinity:
    """Keeps a group's episodes on one worker, for its prefix cache, and on a fitting policy version."""

    min_version: int
    exact: bool = False
    url: str | None = None
    openings: dict[str, list[int]] = field(default_factory=dict)
    """The episodes' first prompts, tokenized once."""

    def accepts(self, version: int | None) -> bool:
        if version is None:
            return False
        return version == self.min_version if self.exact else version >= self.min_version


@dataclass
class Sampled:
    """A reply's tokens so far, from one request or several."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routing: list[NDArray[Any]] = field(default_factory=list)
    """If asked for, the routed experts from each request, which follow each other."""

    def truncate(self, count: int) -> None:
        extra = len(self.token_ids) - count
        del self.token_ids[count:], self.logprobs[count:], self.versions[count:]
        if extra and self.routing:
            self.routing = [np.concatenate(self.routing)[:-extra]]


class Router:
    """Sends token ids to a worker with a fitting version, and carries on through aborts and outages."""

    def __init__(
        self, http: aiohttp.ClientSession, run_id: str, stop_ids: list[int], on_failure: Callable[[str], None]
    ) -> None:
        self._http, self._run_id, self._stop_ids, self._on_failure = http, run_id, stop_ids, on_failure
        self._versions: dict[str, int] = {}
        self._next_versions: dict[str, int] = {}
        self._liveness: dict[str, LivenessProbe] = {}
        self._clients: dict[str, WorkerClient] = {}
        self._is_paused = False
        self._admission = asyncio.Lock()
        self._changed = asyncio.Event()
        self._affinities: defaultdict[str, weakref.WeakSet[GroupAffinity]] = defaultdict(weakref.WeakSet)
        self._requests: defaultdict[str, set[asyncio.Timeout]] = defaultdict(set)

    def update(
        self, versions: dict[str, int], is_paused: bool = False, arriving: Mapping[str, int] = {}
    ) -> None:
        """Set the serving workers' versions, by URL. During a pause, new requests wait.

        A worker gets requests for an `arriving` version at once, but its replies wait for the checks.
        """
        self._is_paused = is_paused
        for url in self._versions.keys() - versions.keys():  # a frozen worker would never answer
            self._affinities.pop(url, None)
            for request in self._requests.pop(url, ()):
                request.reschedule(0)
        self._liveness = {url: self._liveness.get(url) or self._new_probe(url) for url in versions}
        self._clients = {url: self._clients.get(url) or WorkerClient(self._http, url) for url in versions}
        self._versions = versions
        self._next_versions = {url: arriving.get(url, version) for url, version in versions.items()}
        self._changed.set()
        self._changed = asyncio.Event()

    async def generate(
        self,
        prompt: list[int],
        options: TurnOptions,
        affinity: GroupAffinity,
        routing_start: int | None = None,
    ) -> Sampled:
        """The options' `max_tokens` must be set, and fit in the context.

        With `routing_start`, the result has the routed experts from that token of the prompt on.
        """
        sampling, seed, deadline = options.sampling, options.seed, options.deadline
        assert sampling.max_tokens
        sampled, delays = Sampled(), iter(_RETRY_DELAYS_S)
        while True:
            url = await self._worker_for(affinity, deadline)
            done = len(sampled.token_ids)
            token_ids = prompt + sampled.token_ids if done else prompt  # a long prompt is slow to copy
            # A worker that reports routing does so for every request, but the prompt's can be left out.
            skipped = (
                len(token_ids) if routing_start is None else routing_start + sum(map(len, sampled.routing))
            )
            params = SamplingParams(
                max_tokens=sampling.max_tokens - done,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k,
                seed=derive_seed(seed, done),
                logprobs=0,
                stop_token_ids=self._stop_ids,
                stop=list(dict.fromkeys(sampling.stop))[:_MAX_STOP_STRINGS] or None,
                routed_experts_prompt_start=skipped,
            )
            sent_at, left_s = time.monotonic(), deadline.left_s
            is_early = not affinity.accepts(self._versions[url])
            try:
                with (
                    deadline.checking_for_faults(
                        functools.partial(self._liveness[url].seconds_lost, sent_at)
                    ),
                    self._clock_stopped_until_served(url, affinity, deadline) if is_early else nullcontext(),
                ):
                    choice = await self._request(url, token_ids, params)
                routing = [] if routing_start is None else _routing_in(choice, len(token_ids) - skipped, url)
                self._append(choice, sampled, affinity, url)
                sampled.routing += routing
                if choice.finish_reason != "abort" or len(sampled.token_ids) >= sampling.max_tokens:
                    return sampled
            except WorkerUnavailable as error:
                deadline.refund(max(0, left_s - deadline.left_s) if is_early else time.monotonic() - sent_at)
                if url not in self._versions:  # an outage, which the episode sits out
                    delays = iter(_RETRY_DELAYS_S)
                    continue
                if (delay := next(delays, None)) is None:
                    raise
                self._on_failure(url)
                log.debug("trying again in %s s: %s", delay, error)
                with deadline.paused():
                    await asyncio.sleep(delay)

    async def admit_chat(self, deadline: EpisodeDeadline) -> None:
        """Lets one new chat start in each round of the loop. Thousands at once would block it for minutes."""
        with deadline.paused() if self._admission.locked() else nullcontext():
            await self._admission.acquire()
        asyncio.get_running_loop().call_soon(self._admission.release)

    def leave(self, affinity: GroupAffinity) -> None:
        if affinity.url and affinity.url in self._affinities:
            self._affinities[affinity.url].discard(affinity)

    def _new_probe(self, url: str) -> LivenessProbe:
        probe = functools.partial(self._request, url, PROBE_IDS, SamplingParams(max_tokens=1))
        return LivenessProbe(probe, lambda: self._on_failure(url))

    async def _worker_for(self, affinity: GroupAffinity, deadline: EpisodeDeadline) -> str:
        while self._is_paused or not (
            affinity.url and affinity.accepts(self._next_versions.get(affinity.url))
        ):
            fitting = [url for url, version in self._next_versions.items() if affinity.accepts(version)]
            if fitting and not self._is_paused:
                self.leave(affinity)
                affinity.url = min(fitting, key=self._load)
                self._affinities[affinity.url].add(affinity)
            else:
                with deadline.paused():
                    await self._changed.wait()
        return affinity.url

    @contextmanager
    def _clock_stopped_until_served(
        self, url: str, affinity: GroupAffinity, deadline: EpisodeDeadline
    ) -> Iterator[None]:
        """An episode does not pay for the load of the version that it has asked for."""

        async def wait() -> None:
            with deadline.paused():
                while not affinity.accepts(self._versions.get(url)):
                    await self._changed.wait()

        waiting = asyncio.create_task(wait())
        try:
            yield
        finally:
            waiting.cancel()

    def _load(self, url: str) -> tuple[int, float]:
        """Groups count too, as they come back after their tools. Ties are broken at random."""
        return len(self._requests.get(url, ())) + len(self._affinities.get(url, ())), random.random()

    async def _request(self, url: str, token_ids: list[int], params: SamplingParams) -> Choice:
        # The salt leaves out the version, so that a turn after an update finds what the last one cached.
        # It holds the worker, since workers on different versions may share an outside cache.
        salt = f"{self._run_id}-{derive_seed(url)}"
        request = GenerateRequest(token_ids=token_ids, sampling_params=params, cache_salt=salt)
        on_worker, liveness = self._requests[url], self._liveness[url]
        try:
            async with asyncio.timeout(None) as handle:
                on_worker.add(handle)
                try:
                    choice = (await self._clients[url].generate(request)).choices[0]
                    liveness.note_reply()
                    await self._wait_for_weight_checks(url, choice)
                    return choice
                finally:
                    on_worker.discard(handle)
        except TimeoutError:
            raise WorkerUnavailable(f"{url} was taken out of service") from None

    async def _wait_for_weight_checks(self, url: str, choice: Choice) -> None:
        """Hold a reply from new weights until its worker passes its checks. If one fails, it is cancelled."""
        newest = max(
            (version_of(span.version, self._run_id) or 0 for span in choice.weight_versions or ()), default=0
        )
        while self._versions.get(url, -1) < newest:
            await self._changed.wait()

    def _append(self, choice: Choice, sampled: Sampled, affinity: GroupAffinity, url: str) -> None:
        """Check each token's version by the worker's own labels, since our table may lag behind a restart."""
        versions = []
        for span in choice.weight_versions or ():
            version = version_of(span.version, self._run_id)
            if version is None or not affinity.accepts(version):
                raise WorkerUnavailable(
                    f"{url} answered with weights {span.version}, not version {affinity.min_version}"
                )
            versions += [version] * (span.end - span.start)
        logprobs = [entry.logprob for entry in choice.logprobs.content] if choice.logprobs else []
        if choice.finish_reason not in ("stop", "length", "abort"):
            raise WorkerUnavailable(f"{url} ended a request with {choice.finish_reason!r}")
        if not len(choice.token_ids) == len(logprobs) == len(versions):
            counts = f"{len(logprobs)} logprobs and {len(versions)} weight versions"
            raise WorkerUnavailable(f"{url} gave {counts} for {len(choice.token_ids)} tokens")
        sampled.token_ids += choice.token_ids
        sampled.logprobs += logprobs
        sampled.versions += versions


def _routing_in(choice: Choice, prompt_tokens: int, url: str) -> list[NDArray[Any]]:
    if not choice.token_ids:  # aborted before its first token
        return []
    try:
        return [read_routing(choice, prompt_tokens + len(choice.token_ids) - 1)]
    except BadRouting as error:
        raise WorkerUnavailable(f"{url} {error}") from None
