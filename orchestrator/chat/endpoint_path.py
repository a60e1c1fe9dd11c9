"""Chats through an outside chat-completions endpoint, which renders and parses for itself. Evals only."""

import asyncio
import json
import os
import re
import urllib.request
import uuid
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from orchestrator.chat.clock import Clock
from orchestrator.chat.session import ModelFailed
from paceline.config.schema import EndpointConfig, Sampling
from paceline.episode import EpisodeLimit
from paceline.process.listening import is_loopback
from paceline.records import OutsideTurn, Turn
from paceline.reply import Message, Reply, ToolCall, ToolSchema

_RETRY_DELAYS_S = (0.5, 2, 8, 30)
_MAX_RETRY_AFTER_S = 120
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)  # the episode's own limit bounds the rest
_OVERFLOW = re.compile(r"context[ _](length|window)|prompt is too long", re.IGNORECASE)


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _Call(msgspec.Struct):
    function: _Function = msgspec.field(default_factory=_Function)
    id: str | None = None


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None
    malformed_tool_calls: int = 0
    """Only Paceline's own gateway sends this. Those calls come last, as stand-ins."""


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Completion(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


class _Transient(Exception):
    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.wait_s = min(int(retry_after), _MAX_RETRY_AFTER_S) if retry_after.isdecimal() else 0


class EndpointPath:
    def __init__(self, http: aiohttp.ClientSession, endpoint: EndpointConfig, default_model: str) -> None:
        self._http, self._model = http, endpoint.model or default_model
        self._url = endpoint.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._key = os.environ[endpoint.api_key_env].strip() if endpoint.api_key_env else ""
        self._headers = {"Content-Type": "application/json", "X-Session-ID": uuid.uuid4().hex}
        if self._key:
            self._headers["Authorization"] = f"Bearer {self._key}"

    async def answer(
        self,
        messages: Sequence[Message],
        tools: list[ToolSchema] | None,
        sampling: Sampling,
        seed: int,
        clock: Clock,
    ) -> Turn:
        history = msgspec.to_builtins(list(messages), enc_hook=_sdk_object)
        wanted = {"tools": tools, "max_tokens": sampling.max_tokens, "top_k": sampling.top_k}
        body = {"model": self._model, "messages": history, "temperature": sampling.temperature}
        body |= {name: value for name, value in wanted.items() if value}
        if sampling.top_p < 1:
            body["top_p"] = sampling.top_p
        completion = await self._post_patiently(json.dumps(body).encode(), clock)
        last_reply = max(
            (at for at, each in enumerate(history) if each.get("role") == "assistant"), default=-1
        )
        usage = completion.usage or _Usage()
        outside = OutsideTurn(history[last_reply + 1 :], usage.prompt_tokens, usage.completion_tokens)
        return Turn(temperature=sampling.temperature, reply=_reply(completion.choices[0]), outside=outside)

    async def _post_patiently(self, body: bytes, clock: Clock) -> _Completion:
        delays = iter(_RETRY_DELAYS_S)
        while True:
            try:
                return await self._post(body)
            except _Transient as error:
                if (delay := next(delays, None)) is None:
                    raise ModelFailed(str(error)) from None
                with clock.stopped():
                    await asyncio.sleep(max(delay, error.wait_s))

    async def _post(self, body: bytes) -> _Completion:
        try:
            async with self._http.post(
                self._url, data=body, headers=self._headers, timeout=_TIMEOUT, proxy=_proxy_for(self._url)
            ) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _Transient(f"{self._url}: {error or type(error).__name__}") from None
        if response.status != 200:
            text = content.decode(errors="replace")
            text = (text.replace(self._key, "<key>") if self._key else text)[:500]
            if response.status in (400, 413) and _OVERFLOW.search(text):
                raise EpisodeLimit("context", text)
            problem = f"{self._url}: HTTP {response.status}: {text}"
            if response.status in (408, 429) or response.status >= 500:
                raise _Transient(problem, response.headers.get("Retry-After", ""))
            raise ModelFailed(problem)
        try:
            completion = msgspec.json.decode(content, type=_Completion)
        except ValueError as error:
            raise ModelFailed(f"{self._url} did not answer with a chat completion: {error}") from None
        if not completion.choices or completion.choices[0].finish_reason in ("abort", "error"):
            raise _Transient(f"{self._url} gave up on the request")
        return completion


def _reply(choice: _Choice) -> Reply:
    message = choice.message
    calls = [_read_call(call) for call in message.tool_calls or ()]
    if choice.malformed_tool_calls > 0:
        calls[-choice.malformed_tool_calls :] = [None] * min(len(calls), choice.malformed_tool_calls)
    if choice.finish_reason == "tool_calls" and not calls:
        calls = [None]
    return Reply(
        content=(message.content or "").strip(),
        reasoning=(message.reasoning_content or message.reasoning or "").strip(),
        tool_calls=[call for call in calls if call],
        malformed=calls.count(None),
        finish="length" if choice.finish_reason == "length" else "stop",
    )


def _read_call(call: _Call) -> ToolCall | None:
    arguments = call.function.arguments or {}
    try:
        arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return None
    if not (call.function.name and isinstance(arguments, dict)):
        return None
    return ToolCall(call.id or uuid.uuid4().hex[:9], call.function.name, arguments)


def _sdk_object(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"a message cannot hold a {type(value).__name__}")
    return value.model_dump(exclude_none=True)


def _proxy_for(url: str) -> str | None:
    parts = urlsplit(url)
    host = parts.hostname or ""
    if is_loopback(host) or urllib.request.proxy_bypass(host):
        return None
    return urllib.request.getproxies().get(parts.scheme)
