"""The one client for every worker, vLLM or embedded."""

from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from inference.protocol import GENERATE, GenerateReply, GenerateRequest, ModelCard, PauseMode, SamplingParams

_QUERY_TIMEOUT = aiohttp.ClientTimeout(total=30)
_LOAD_TIMEOUT = aiohttp.ClientTimeout(total=1800, sock_connect=30)
_NO_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)


class WorkerUnavailable(Exception):
    """The worker failed or cannot be reached. The same request may work later, or on another."""


class RequestRefused(Exception):
    """The worker rejects the request itself, so repeating it cannot help."""


def http_session() -> aiohttp.ClientSession:
    # vLLM closes idle connections after 5 s; reusing one at that moment would fail.
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4))


class WorkerClient:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self.url = url.rstrip("/")

    async def generate(self, request: GenerateRequest) -> GenerateReply:
        """Cancelling this closes the connection, which makes the worker drop the request."""
        return await self._call("POST", GENERATE, request, GenerateReply, _NO_TIMEOUT)

    async def prompt_logprobs(self, token_ids: list[int]) -> list[float]:
        """The logprob of each token after the first."""
        params = SamplingParams(max_tokens=1, temperature=0.0, prompt_logprobs=0)
        request = GenerateRequest(token_ids=token_ids, sampling_params=params)
        reply = await self._call("POST", GENERATE, request, GenerateReply, _LOAD_TIMEOUT)
        entries = zip(token_ids[1:], reply.prompt_logprobs[1:], strict=True)
        return [entry[token].logprob for token, entry in entries]

    async def model(self) -> ModelCard:
        return msgspec.convert((await self._call("GET", "/v1/models"))["data"][0], ModelCard)

    async def label(self) -> str:
        return (await self._call("GET", "/weight_info"))["weight_version"]

    async def set_label(self, label: str) -> None:
        await self._call("POST", "/update_weight_version", {"new_version": label})

    async def is_paused(self) -> bool:
        return (await self._call("GET", "/is_paused"))["is_paused"]

    async def pause(self, mode: PauseMode) -> None:
        await self._call("POST", f"/pause?mode={mode}", timeout=_LOAD_TIMEOUT)

    async def resume(self) -> None:
        await self._call("POST", "/resume")

    async def load_weights(self, folder: Path) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await self._call("POST", "/collective_rpc", body, timeout=_LOAD_TIMEOUT)

    async def checksums(self) -> dict[str, str]:
        """By tensor name, without the rank that vLLM puts before it."""
        reply = await self._call("POST", "/weight_checker", {"action": "checksum"}, timeout=_LOAD_TIMEOUT)
        return {name.rpartition(":")[2]: value for name, value in reply["checksums"].items()}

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
        try:
            async with self._session.request(
                method, where, data=data, headers=headers, timeout=timeout
            ) as got:
                content = await got.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise WorkerUnavailable(f"{where}: {error or type(error).__name__}") from error
        if got.status != 200:
            kind = RequestRefused if 400 <= got.status < 500 and got.status != 429 else WorkerUnavailable
            raise kind(f"{where}: HTTP {got.status}: {_error_message(content)}")
        try:
            return msgspec.json.decode(content, type=reply_type)
        except msgspec.DecodeError as error:
            raise WorkerUnavailable(f"{where}: unreadable reply: {error}") from error


def _error_message(content: bytes) -> str:
    try:
        return str(msgspec.json.decode(content)["error"]["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return content[:300].decode(errors="replace")
