"""vLLM's HTTP routes over the engine: generation and pausing."""

import asyncio
import functools
import math
import os
import typing
import uuid
from pathlib import Path

import msgspec
import numpy as np
from aiohttp import web

from inference import protocol
from inference.engine.engine import Engine
from inference.engine.metrics import EngineMetrics
from inference.engine.sequence import Sequence
from inference.engine.stop_strings import StopStrings
from inference.engine.weight_routes import weight_routes
from inference.routed_experts import encode_routing
from inference.serving import errors_as_json, json_reply, read_body
from paceline._core.model_description import BadCheckpoint
from paceline._core.process.listening import require_bearer_token
from paceline._core.process.vitals import serve_metrics
from paceline._core.tokenizer_files import read_tokenizer

_MAX_BODY_BYTES = 64 << 20
_PASSES_BEFORE_A_PAUSE = 8


class _Abort(msgspec.Struct):
    request_ids: list[str] | None = None


class _Detokenize(msgspec.Struct):
    tokens: list[typing.Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]]


def application(engine: Engine, model_name: str, folder: Path) -> web.Application:
    """Serve it with `handler_cancellation=True`, so that a closed connection aborts its request."""
    routes = web.RouteTableDef()
    tokenizer = functools.cache(lambda: read_tokenizer(folder))  # most runs never need it

    def stop_strings(stop: list[str] | str | None) -> StopStrings | None:
        if not stop:
            return None
        try:
            return StopStrings([stop] if isinstance(stop, str) else stop, tokenizer())
        except BadCheckpoint as error:
            raise web.HTTPBadRequest(reason=f"stop strings need the model's tokenizer: {error}") from None

    @routes.post(protocol.GENERATE)
    async def generate(http: web.Request) -> web.Response:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        request = await read_body(http, protocol.GenerateRequest)
        if engine.pause_mode in ("abort", "wait"):
            raise web.HTTPServiceUnavailable(reason="generation is paused")
        if problem := _problem_with(request, engine):
            raise web.HTTPBadRequest(reason=problem)
        request.request_id = protocol.REQUEST_ID_PREFIX + (request.request_id or uuid.uuid4().hex)
        sequence = Sequence(
            request,
            engine.max_length,
            engine.eos_ids,
            lambda: loop.call_soon_threadsafe(ended.set),
            stop_strings(request.sampling_params.stop),
        )
        engine.call(engine.scheduler.add, sequence)
        try:
            await ended.wait()
        except asyncio.CancelledError:
            engine.call(engine.abort, lambda other: other is sequence)
            raise
        return json_reply(_reply(sequence))

    @routes.post("/inference/v1/abort_requests")
    @routes.post("/abort_requests")
    async def abort(http: web.Request) -> web.Response:
        ids = (await read_body(http, _Abort)).request_ids
        aborted = await engine.ask(engine.abort, lambda sequence: ids is None or sequence.id in ids)
        return json_reply({"status": "aborted", "aborted": aborted})

    @routes.post("/detokenize")
    async def detokenize(http: web.Request) -> web.Response:
        ids = (await read_body(http, _Detokenize)).tokens
        return json_reply({"prompt": tokenizer().decode(ids, skip_special_tokens=False)})

    @routes.post("/pause")
    async def pause(http: web.Request) -> web.Response:
        mode = http.query.get("mode", "abort")
        if mode not in typing.get_args(protocol.PauseMode):
            raise web.HTTPBadRequest(reason=f"mode must be abort, wait or keep, not {mode!r}")
        if mode == "keep":
            # Ending a few short replies takes less than computing their prompts again.
            last_pass = engine.passes + _PASSES_BEFORE_A_PAUSE
            while await engine.ask(engine.ends_by, last_pass):
                await asyncio.sleep(0.001)  # or the questions could keep the engine from its next pass
        await engine.ask(engine.set_pause, mode)
        while engine.pause_mode == "wait" and await engine.ask(lambda: engine.has_requests):
            await asyncio.sleep(0.01)
        return json_reply({"status": "paused"})

    @routes.post("/resume")
    async def resume(http: web.Request) -> web.Response:
        await engine.ask(engine.set_pause, None)
        return json_reply({"status": "resumed"})

    @routes.get("/is_paused")
    async def is_paused(http: web.Request) -> web.Response:
        return json_reply({"is_paused": engine.pause_mode is not None})

    @routes.get("/v1/models")
    async def models(http: web.Request) -> web.Response:
        card = protocol.ModelCard(id=model_name, max_model_len=engine.max_length)
        return json_reply({"object": "list", "data": [card]})

    @routes.get("/health")
    async def health(http: web.Request) -> web.Response:
        return web.Response()

    key = os.environ.get(protocol.API_KEY_VARIABLE)
    guards = [require_bearer_token(key, protocol.API_KEY_VARIABLE, ["/health", "/metrics"])] if key else []
    app = web.Application(middlewares=[errors_as_json, *guards], client_max_size=_MAX_BODY_BYTES)
    app.add_routes([*routes, *weight_routes(engine, model_name)])
    serve_metrics(app, EngineMetrics(engine, model_name))
    return app


def _problem_with(request: protocol.GenerateRequest, engine: Engine) -> str | None:
    params, prompt = request.sampling_params, request.token_ids
    if not prompt:
        return "token_ids is empty"
    if len(prompt) >= engine.max_length:
        return f"{len(prompt)} prompt tokens fill the maximum context length, {engine.max_length}"
    if min(prompt) < 0 or max(prompt) >= engine.vocabulary_size:
        return f"token_ids must be from 0 to {engine.vocabulary_size - 1}"
    if params.routed_experts_prompt_start > len(prompt):
        return f"routed_experts_prompt_start must be from 0 to the prompt's length, {len(prompt)}"
    if isinstance(params.stop, list) and "" in params.stop:
        return "a stop string is empty"
    for is_asked, feature in (
        (request.stream, "stream"),
        (params.n != 1, "n other than 1"),
        (params.logprobs or params.prompt_logprobs, "logprobs of tokens that were not chosen"),
    ):
        if is_asked:
            return f"the embedded engine does not support {feature}"
    return None


def _reply(sequence: Sequence) -> protocol.GenerateReply:
    assert sequence.id and sequence.finish_reason
    sampled = sequence.tokens[sequence.prompt_length :]
    choice = protocol.Choice(
        token_ids=sampled,
        finish_reason=sequence.finish_reason,
        stop_reason=sequence.stop_reason,
        weight_versions=sequence.spans,
        routed_experts=encode_routing(np.concatenate(sequence.routing)) if sequence.routing else None,
    )
    usage = protocol.Usage(
        prompt_tokens=sequence.prompt_length,
        completion_tokens=len(sampled),
        total_tokens=len(sequence.tokens),
        prompt_tokens_details=protocol.PromptTokensDetails(sequence.cached_tokens),
    )
    reply = protocol.GenerateReply(request_id=sequence.id, choices=[choice], usage=usage)
    if sequence.params.logprobs is not None:
        logprobs = map(_finite, sequence.logprobs)
        choice.logprobs = protocol.Logprobs(list(map(protocol.TokenLogprob, sampled, logprobs)))
    if sequence.params.prompt_logprobs is not None:
        scored = zip(sequence.tokens[1:], map(_finite, sequence.prompt_logprobs), strict=False)
        reply.prompt_logprobs = [None, *({token: protocol.PromptLogprob(value)} for token, value in scored)]
    return reply


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else protocol.LOWEST_LOGPROB
