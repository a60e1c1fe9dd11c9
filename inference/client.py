"""The one client for every worker, vLLM or embedded."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec

from inference.protocol import (
    API_KEY_VARIABLE,
    EXTENSION,
    GENERATE,
    PATCH_FILES,
    URGENT,
    Coverage,
    GenerateReply,
    GenerateRequest,
    ModelCard,
    OfferPatches,
    OpenChannel,
    Outcome,
    PatchFault,
    PatchOrder,
    PauseMode,
    RankFacts,
    Rendezvous,
    SamplingParams,
    SendVersion,
)

T = TypeVar("T")

_POLL_S = 0.005
_LONGEST_POLL_S = 0.05
_LOAD_PATIENCE_S = 1800
_QUERY_TIMEOUT = aiohttp.ClientTimeout(total=30)
_LOAD_TIMEOUT = aiohttp.ClientTimeout(total=_LOAD_PATIENCE_S, sock_connect=30)
PATIENT = aiohttp.ClientTimeout(total=None, sock_connect=30)


class WorkerUnavailable(Exception):
    """The worker failed or cannot be reached. The same request may work later, or on another."""


class RequestRefused(Exception):
    """The worker rejects the request itself, so repeating it cannot help."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class WorkerFailed(WorkerUnavailable):
    """The worker answered with HTTP 500: it is there, but the call raised."""


class PatchRefused(Exception):
    """A worker could not stage patches. Its weights are as they were."""

    def __init__(self, message: str, fault: PatchFault) -> None:
        super().__init__(message)
        self.fault = fault


class _Models(msgspec.Struct):
    data: list[ModelCard]


class _Results(msgspec.Struct, Generic[T]):
    results: list[T]


class _Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str | None = None) -> None:
        # A request has one Authorization header, and a URL's own login is meant for just this server.
        self.has_login = "@" in urlsplit(url).netloc
        self._key = None if self.has_login else key or os.environ.get(API_KEY_VARIABLE)
        self.session = session
        self.url = url.rstrip("/")

    async def _call(
        self,
        method: str,
        route: str,
        body: Any = None,
        reply_type: Any = Any,
        timeout: aiohttp.ClientTimeout = _QUERY_TIMEOUT,
    ) -> Any:
        where = f"{self.url}{route}"
        data = None if body is None else msgspec.json.encode(body)
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        if method == "POST" and route != GENERATE:
            headers["Connection"] = "close"  # after a 500, vLLM resets the connection's next request
        try:
            request = self.session.request(method, where, data=data, headers=headers, timeout=timeout)
            async with request as got:
                content = await got.read()
        except aiohttp.ClientError as error:
            raise WorkerUnavailable(f"{where}: {str(error) or type(error).__name__}") from error
        except TimeoutError as error:
            waited = f" within {timeout.total:g} s" if timeout.total else ""
            raise WorkerUnavailable(f"{where}: no answer{waited}") from error
        if got.status != 200:
            text = f"{where}: HTTP {got.status}: {_error_message(content)}"
            if 400 <= got.status < 500 and got.status != 429:
                raise RequestRefused(text, got.status)
            raise (WorkerFailed if got.status == 500 else WorkerUnavailable)(text)
        try:
            return msgspec.json.decode(content, type=reply_type)
        except msgspec.DecodeError as error:
            raise WorkerUnavailable(f"{where}: unreadable reply: {error}") from error


class SenderClient(_Client):
    async def open(self, request: OpenChannel) -> Rendezvous:
        return await self._call("POST", "/open", request, Rendezvous)

    async def prepare(self, request: SendVersion) -> None:
        await self._call("POST", "/prepare", request, timeout=_LOAD_TIMEOUT)

    async def send(self, request: SendVersion) -> None:
        await self._call("POST", "/send", request, timeout=_LOAD_TIMEOUT)

    async def offer(self, versions: list[int]) -> str:
        """Returns a link to these versions' patches, which works without the run's token."""
        reply = await self._call("POST", "/offer", OfferPatches(versions))
        return f"{self.url}{PATCH_FILES}?ticket={reply['ticket']}"


class WorkerClient(_Client):
    """One worker's routes, for generating and for updating its weights."""

    async def generate(self, request: GenerateRequest, patient: bool = True) -> GenerateReply:
        """Cancelling this closes the connection, which makes the worker drop the request."""
        timeout = PATIENT if patient else _LOAD_TIMEOUT
        return await self._call("POST", GENERATE, request, GenerateReply, timeout)

    async def prompt_logprobs(self, token_ids: list[int]) -> list[float]:
        """The logprob of each token after the first. It goes before the requests that wait."""
        params = SamplingParams(max_tokens=1, temperature=0.0, prompt_logprobs=0)
        request = GenerateRequest(token_ids=token_ids, sampling_params=params, priority=URGENT)
        reply = await self._call("POST", GENERATE, request, GenerateReply, _LOAD_TIMEOUT)
        entries = zip(token_ids[1:], reply.prompt_logprobs[1:], strict=True)
        return [entry[token].logprob for token, entry in entries]

    async def models(self) -> list[ModelCard]:
        return (await self._call("GET", "/v1/models", reply_type=_Models)).data

    async def is_up(self) -> bool:
        try:
            await self.models()
        except (WorkerUnavailable, RequestRefused) as error:
            return isinstance(error, RequestRefused)  # a refusal is an answer too
        return True

    async def label(self) -> str:
        return (await self._call("GET", "/weight_info"))["weight_version"]

    async def set_label(self, label: str) -> None:
        await self._call("POST", "/update_weight_version", {"new_version": label})

    async def is_paused(self) -> bool:
        return (await self._call("GET", "/is_paused"))["is_paused"]

    async def pause(self, mode: PauseMode) -> None:
        """Also empties the cache, so that running requests compute their prefixes again."""
        await self._call("POST", f"/pause?mode={mode}&clear_cache=true", timeout=_LOAD_TIMEOUT)

    @contextlib.asynccontextmanager
    async def pausing(self, mode: PauseMode, early: bool) -> AsyncIterator[None]:
        """Pauses for the block, which with `early` starts as soon as the scheduler has stopped.

        vLLM answers a pause 20 ms after that, which is as long as a small model's patch takes.
        """
        request = asyncio.create_task(self.pause(mode))
        try:
            await asyncio.sleep(0)  # so that the request is sent first
            while not (request.done() or (early and await self.is_paused())):
                await asyncio.wait([request], timeout=_POLL_S)
            if request.done():
                request.result()
            yield
            await request
        finally:
            if not request.cancel() and not request.cancelled():
                request.exception()  # if the block failed first, that is the error to report

    async def resume(self) -> None:
        await self._call("POST", "/resume")

    async def load_weights(self, folder: Path) -> None:
        await self._rpc("reload_weights", weights_path=str(folder))

    async def checksums(self) -> dict[str, str]:
        reply = await self._call("POST", "/weight_checker", {"action": "checksum"}, timeout=_LOAD_TIMEOUT)
        return reply["checksums"]

    async def rank_facts(self) -> list[RankFacts]:
        """Empty for a vLLM without our extension, which every `paceline_` call needs."""
        # An unknown call is harmless only with one rank. Asking for the config takes many seconds.
        if await self.world_size() > 1 and await self.extension() != EXTENSION:
            return []
        try:
            return await self._rpc("paceline_facts", RankFacts)
        except WorkerFailed:
            return []

    async def extension(self) -> str:
        info = await self._call("GET", "/server_info?config_format=json", timeout=_LOAD_TIMEOUT)
        return info["vllm_config"]["parallel_config"]["worker_extension_cls"]

    async def load_staged(self, folder: Path) -> None:
        await self._attempt("paceline_load", weights_path=str(folder))

    async def received(self) -> list[str | None]:
        """For each rank, the digest of the last version that it loaded and checked."""
        return [digest for (digest,) in await self._rpc("paceline_received", tuple[str | None])]

    async def coverage(self) -> list[Coverage]:
        return await self._rpc("paceline_coverage", Coverage)

    async def fingerprints(self) -> dict[int, str]:
        """For each rank, a digest of the tensors that it computes with. Generation goes on meanwhile."""
        found: dict[int, str] = {}
        while True:
            ranks = await self._rpc("paceline_fingerprint", tuple[str | None])
            found |= {rank: digest for rank, (digest,) in enumerate(ranks) if digest}
            if len(found) == len(ranks):
                return found
            await asyncio.sleep(_POLL_S)

    async def stage(self, folder: Path) -> None:
        """Has every rank read the files. Generation goes on meanwhile."""
        await self._until_done("paceline_stage", weights_path=str(folder))

    async def expect_patches(self) -> None:
        """Makes later whole loads keep what patches need."""
        await self._rpc("paceline_expect_patches")

    async def stage_patches(self, order: PatchOrder) -> None:
        """Has every rank fetch, unpack and check them. Generation goes on meanwhile."""
        outcomes = await self._until_done("paceline_stage_patches", order=msgspec.json.encode(order).decode())
        if refusal := next((rank for rank in outcomes if "fault" in rank), None):
            raise PatchRefused(f"{self.url}: {refusal['error']}", refusal["fault"])

    async def apply_patches(self, order: PatchOrder) -> None:
        await self._attempt("paceline_apply_patches", order_id=order.id)

    async def verify_patches(self) -> None:
        """Has every rank read all of its weights and check them. Generation goes on meanwhile."""
        await self._until_done("paceline_verify_patches")

    async def world_size(self) -> int:
        return (await self._call("GET", "/get_world_size"))["world_size"]

    async def join_channel(self, rendezvous: Rendezvous) -> None:
        body = {"init_info": rendezvous}
        await self._call("POST", "/init_weight_transfer_engine", body, timeout=_LOAD_TIMEOUT)
        await self._attempt("paceline_outcome")

    async def start_update(self) -> None:
        await self._call("POST", "/start_weight_update", timeout=_LOAD_TIMEOUT)

    async def receive_update(self) -> None:
        await self._call("POST", "/update_weights", {"update_info": {}}, timeout=_LOAD_TIMEOUT)
        await self._attempt("paceline_outcome")

    async def finish_update(self) -> None:
        await self._call("POST", "/finish_weight_update", {}, timeout=_LOAD_TIMEOUT)

    async def abandon_update(self) -> None:
        """Ends an update that was left open, if there is one."""
        await self._rpc("paceline_abandon")

    async def _until_done(self, method: str, **kwargs: str) -> list[Outcome]:
        """Each question takes time from the worker, so they get rarer as the job goes on."""
        began = time.monotonic()
        while True:
            outcomes = await self._attempt(method, **kwargs)
            if all(rank["is_done"] for rank in outcomes):
                return outcomes
            if (waited_s := time.monotonic() - began) > _LOAD_PATIENCE_S:
                raise WorkerUnavailable(f"{self.url}: {method}: not done in {_LOAD_PATIENCE_S} s")
            await asyncio.sleep(min(_POLL_S + waited_s / 10, _LONGEST_POLL_S))

    async def _attempt(self, method: str, **kwargs: str) -> list[Outcome]:
        outcomes = await self._rpc(method, Outcome, **kwargs)
        if error := next((rank["error"] for rank in outcomes if rank["error"] and "fault" not in rank), None):
            raise WorkerFailed(f"{self.url}: {method}: {error}")
        return outcomes

    async def _rpc(self, method: str, result: Any = Any, **kwargs: str) -> list[Any]:
        """One result per rank."""
        body = {"method": method, "kwargs": kwargs}
        reply = await self._call("POST", "/collective_rpc", body, _Results[result], _LOAD_TIMEOUT)
        return reply.results


def _error_message(content: bytes) -> str:
    try:
        return str(msgspec.json.decode(content)["error"]["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return content[:300].decode(errors="replace")
