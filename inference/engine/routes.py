"""vLLM's HTTP routes over the engine: generation, pausing and weight updates."""

import asyncio
import logging
import math
import typing
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from inference import protocol
from inference.engine.engine import Engine
from inference.engine.metrics import EngineMetrics
from inference.engine.sequence import Sequence

T = TypeVar("T")
log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 64 << 20


class _Refusal(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class _Label(msgspec.Struct):
    new_version: str


class _Abort(msgspec.Struct):
    request_ids: list[str] | None = None


class _Reload(msgspec.Struct):
    weights_path: str


class _Rpc(msgspec.Struct):
    method: typing.Literal["reload_weights"]
    kwargs: _Reload


def application(engine: Engine, model_name: str) -> web.Application:
    """Serve it with `handler_cancellation=True`, so that a closed connection aborts its request."""
    routes = _Routes(engine, model_name)
    app = web.Application(middlewares=[_errors_as_json], client_max_size=_MAX_BODY_BYTES)
    app.add_routes(
        [
            web.post(protocol.GENERATE, routes.generate),
            web.post("/inference/v1/abort_requests", routes.abort),
            web.post("/abort_requests", routes.abort),
            web.post("/pause", routes.pause),
            web.post("/resume", routes.resume),
            web.get("/is_paused", routes.is_paused),
            web.post("/collective_rpc", routes.collective_rpc),
            web.post("/update_weight_version", routes.update_weight_version),
            web.get("/weight_info", routes.weight_info),
            web.post("/weight_checker", routes.weight_checker),
            web.get("/v1/models", routes.models),
            web.get("/health", routes.health),
            web.get("/metrics", routes.metrics),
        ]
    )
    return app


class _Routes:
    def __init__(self, engine: Engine, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name

    async def generate(self, http: web.Request) -> web.Response:
        engine, loop, ended = self._engine, asyncio.get_running_loop(), asyncio.Event()
        request = await _body(http, protocol.GenerateRequest)
        self._check(request)
        request.request_id = protocol.REQUEST_ID_PREFIX + (request.request_id or uuid.uuid4().hex)
        sequence = Sequence(
            request, engine.max_length, engine.eos_ids, lambda: loop.call_soon_threadsafe(ended.set)
        )
        engine.call(engine.add, sequence)
        try:
            await ended.wait()
        except asyncio.CancelledError:
            engine.call(engine.abort, lambda other: other is sequence)
            raise
        return _json(_reply(sequence))

    async def abort(self, http: web.Request) -> web.Response:
        ids = (await _body(http, _Abort)).request_ids
        aborted = await self._do(self._engine.abort, lambda sequence: ids is None or sequence.id in ids)
        return _json({"status": "aborted", "aborted": aborted})

    async def pause(self, http: web.Request) -> web.Response:
        mode = http.query.get("mode", "abort")
        if mode not in typing.get_args(protocol.PauseMode):
            raise _Refusal(f"mode must be abort, wait or keep, not {mode!r}")
        await self._do(self._engine.set_pause, mode)
        while self._engine.pause_mode == "wait" and await self._do(lambda: self._engine.has_requests):
            await asyncio.sleep(0.01)
        return _json({"status": "paused"})

    async def resume(self, http: web.Request) -> web.Response:
        await self._do(self._engine.set_pause, None)
        return _json({"status": "resumed"})

    async def is_paused(self, http: web.Request) -> web.Response:
        return _json({"is_paused": self._engine.pause_mode is not None})

    async def collective_rpc(self, http: web.Request) -> web.Response:
        await self._do(self._engine.load, Path((await _body(http, _Rpc)).kwargs.weights_path))
        return _json({"results": [None]})

    async def update_weight_version(self, http: web.Request) -> web.Response:
        label = (await _body(http, _Label)).new_version
        await self._do(self._engine.set_label, label)
        return _json({"success": True, "new_version": label})

    async def weight_info(self, http: web.Request) -> web.Response:
        return _json({"weight_version": self._engine.label})

    async def weight_checker(self, http: web.Request) -> web.Response:
        checksums = await self._do(self._engine.checksums)
        return _json({"checksums": {f"dp0:pp0:pcp0:tp0:{name}": value for name, value in checksums.items()}})

    async def models(self, http: web.Request) -> web.Response:
        card = protocol.ModelCard(id=self._model_name, max_model_len=self._engine.max_length)
        return _json({"object": "list", "data": [card]})

    async def health(self, http: web.Request) -> web.Response:
        return web.Response()

    async def metrics(self, http: web.Request) -> web.Response:
        body = generate_latest(EngineMetrics(self._engine, self._model_name))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _check(self, request: protocol.GenerateRequest) -> None:
        engine, params, prompt = self._engine, request.sampling_params, request.token_ids
        if engine.pause_mode in ("abort", "wait"):
            raise _Refusal("generation is paused", status=503)
        if not prompt:
            raise _Refusal("token_ids is empty")
        if len(prompt) >= engine.max_length:
            raise _Refusal(
                f"{len(prompt)} prompt tokens fill the maximum context length, {engine.max_length}"
            )
        if min(prompt) < 0 or max(prompt) >= engine.vocabulary_size:
            raise _Refusal(f"token_ids must be from 0 to {engine.vocabulary_size - 1}")
        for is_asked, feature in (
            (request.stream, "stream"),
            (params.n != 1, "n other than 1"),
            (params.stop, "stop strings"),
            (params.logprobs or params.prompt_logprobs, "logprobs of tokens that were not chosen"),
        ):
            if is_asked:
                raise _Refusal(f"the embedded engine does not support {feature}")

    async def _do(self, command: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._engine.call(command, *args))


def _reply(sequence: Sequence) -> protocol.GenerateReply:
    assert sequence.id and sequence.finish_reason
    sampled = sequence.tokens[sequence.prompt_length :]
    choice = protocol.Choice(
        token_ids=sampled,
        finish_reason=sequence.finish_reason,
        stop_reason=sequence.stop_reason,
        weight_versions=sequence.spans,
    )
    usage = protocol.Usage(
        prompt_tokens=sequence.prompt_length,
        completion_tokens=len(sampled),
        total_tokens=len(sequence.tokens),
        prompt_tokens_details=protocol.PromptTokensDetails(sequence.cached_tokens),
    )
    reply = protocol.GenerateReply(request_id=sequence.id, choices=[choice], usage=usage)
    if sequence.params.logprobs is not None:
        choice.logprobs = protocol.Logprobs(
            list(map(protocol.TokenLogprob, sampled, map(_finite, sequence.logprobs)))
        )
    if sequence.params.prompt_logprobs is not None:
        scored = zip(sequence.tokens[1:], map(_finite, sequence.prompt_logprobs), strict=False)
        reply.prompt_logprobs = [None, *({token: protocol.PromptLogprob(value)} for token, value in scored)]
    return reply


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else protocol.LOWEST_LOGPROB


async def _body(http: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await http.read() or b"{}", type=kind)
    except msgspec.DecodeError as error:
        raise _Refusal(str(error)) from None


def _json(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (_Refusal, web.HTTPException) as error:
        message, status = str(error), error.status
    except Exception as error:
        log.exception("%s failed", request.path)
        message, status = str(error), 500
    kind = "BadRequestError" if status < 500 else "InternalServerError"
    return _json({"error": {"message": message, "type": kind, "param": None, "code": status}}, status)
