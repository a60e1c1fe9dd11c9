"""The gateway's HTTP server."""

import functools
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.client.session import GatewayReply, ModelFailed, SessionOver
from orchestrator.runner.gateway.apis.chat_completions import ChatCompletion
from orchestrator.runner.gateway.apis.exchange import Answer, Exchange
from orchestrator.runner.gateway.apis.messages import Message, anthropic_error
from orchestrator.runner.gateway.apis.responses import Response
from orchestrator.runner.gateway.errors import ApiError, as_api_error, openai_error
from orchestrator.runner.gateway.fields import Json, read_fields
from orchestrator.runner.gateway.sessions import SessionStore
from orchestrator.runner.gateway.streaming import stream
from paceline._core.process.listening import listen
from paceline._core.records import prompt_ids
from paceline.episode import EpisodeLimit

_ROUTES = "POST /v1/chat/completions, /v1/responses or /v1/messages, or GET /v1/models"


@asynccontextmanager
async def open_gateway(client: RendererClient, sessions: SessionStore, index: int = 0) -> AsyncIterator[str]:
    """Serve within the block, and yield the base URL. A runner's `index` is added to a fixed port."""
    settings, routes = client.config.gateway, _Routes(client, sessions)
    app = web.Application(middlewares=[routes.handle_errors], client_max_size=settings.max_body_bytes + 1)
    app.router.add_post("/v1/chat/completions", routes.chat_completions)
    app.router.add_post("/v1/responses", routes.responses)
    for prefix in ("/v1", "/v1/v1"):  # Anthropic's SDK adds /v1 to the base URL, which may have it already
        app.router.add_post(f"{prefix}/messages", routes.messages)
        app.router.add_post(f"{prefix}/messages/count_tokens", routes.count_tokens)
    app.router.add_get("/v1/models", routes.models)
    app.router.add_get("/v1/models/{name:.+}", routes.model)
    # With cancellation, a client that hangs up frees its worker and leaves no turn behind.
    server = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    port = settings.port and settings.port + index
    try:
        yield await listen(server, settings.host, port, "gateway.port", settings.public_host) + "/v1"
    finally:
        await server.cleanup()


class _Routes:
    def __init__(self, client: RendererClient, sessions: SessionStore) -> None:
        self._client, self._config, self._sessions = client, client.config, sessions

    @web.middleware
    async def handle_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPException as error:
            message = f"{request.method} {request.path}: {error.reason}. Try {_ROUTES}."
            refusal = ApiError(message, status=error.status)
            if request.method == "POST":  # clients try GET routes to find out what kind of server this is
                self._refuse(request, refusal)
        except Exception as error:
            refusal = self._refuse(request, error)
        is_anthropic = "/v1/messages" in request.path or "anthropic-version" in request.headers
        response = _json_reply((anthropic_error if is_anthropic else openai_error)(refusal), refusal.status)
        response.headers["X-Should-Retry"] = "false"  # all that can be retried has been
        return response

    def _refuse(self, http: web.Request, error: Exception) -> ApiError:
        """An agent may swallow an error and end, and its episode must not be scored as if it had played."""
        session = self._sessions.episode_of(self._given_key(http))
        if session and isinstance(error, EpisodeLimit):
            session.gateway_reported_limit = True
        elif session and not isinstance(error, SessionOver | ModelFailed):  # it knows of these
            session.refusal = error
        return as_api_error(error)

    async def chat_completions(self, http: web.Request) -> web.StreamResponse:
        return await self._answer(http, ChatCompletion(await self._fields(http), self._client))

    async def responses(self, http: web.Request) -> web.StreamResponse:
        store = self._sessions.responses_of(self._key(http))
        return await self._answer(http, Response(await self._fields(http), self._client, store))

    async def messages(self, http: web.Request) -> web.StreamResponse:
        store = self._sessions.responses_of(self._key(http))
        return await self._answer(http, Message(await self._fields(http), self._client, store))

    async def count_tokens(self, http: web.Request) -> web.Response:
        store = self._sessions.responses_of(self._key(http))
        request = Message(await self._fields(http), self._client, store, is_count=True).request
        session = self._sessions.session_for(self._given_key(http), request)
        tokens = session.count_tokens(request.messages, request.tools, request.tool_choice)
        return _json_reply({"input_tokens": tokens})

    async def _fields(self, http: web.Request) -> Json:
        episode = self._sessions.episode_of(self._key(http))
        return read_fields(
            await self._body(http),
            http.headers.get("X-Session-ID"),
            episode.config.template_args if episode else self._config.renderer.template_args,
            sampling_is_fixed=self._sessions.sampling_is_fixed,
        )

    async def _answer(self, http: web.Request, exchange: Exchange) -> web.StreamResponse:
        reply = self._reply(self._given_key(http), exchange)
        if exchange.request.body.stream:
            return await stream(http, exchange, reply, functools.partial(self._refuse, http))
        return _json_reply(await reply)

    async def _reply(self, key: str, exchange: Exchange) -> Json:
        request = exchange.request
        session, indexes = await self._sessions.take_turns(key, request)
        answers = [Answer(session.turns[index], prompt_ids(session.turns, index)) for index in indexes]
        for answer in answers:
            answer.turn.session_id = request.body.session_id
        session.gateway_replies = [
            GatewayReply(answer.turn.reply, request.tools or [], request.tool_choice, request.wants_json)
            for answer in answers
        ]
        return exchange.whole(answers)

    async def models(self, http: web.Request) -> web.Response:
        self._key(http)
        return _json_reply({"object": "list", "data": [self._card(self._client.model_name)]})

    async def model(self, http: web.Request) -> web.Response:
        self._key(http)
        return _json_reply(self._card(http.match_info["name"]))  # chats accept any name too

    def _card(self, name: str) -> Json:
        length = self._config.model.max_length
        return {"id": name, "object": "model", "created": 0, "owned_by": "paceline", "max_model_len": length}

    def _key(self, http: web.Request) -> str:
        key = self._given_key(http)
        if not self._sessions.knows(key):
            raise ApiError(
                "The API key is wrong, or its episode has ended.", status=401, code="invalid_api_key"
            )
        return key

    def _given_key(self, http: web.Request) -> str:
        """Anthropic's SDK sends both headers if its environment has both a key and a token."""
        key = http.headers.get("X-Api-Key", "").strip()
        scheme, _, token = http.headers.get("Authorization", "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" and not self._sessions.knows(key) else key

    async def _body(self, http: web.Request) -> bytes:
        limit = self._config.gateway.max_body_bytes
        try:
            if len(body := await http.read()) <= limit:
                return body
        except web.HTTPRequestEntityTooLarge:
            pass
        raise ApiError(
            f"The body is over {limit} bytes (gateway.max_body_bytes).", status=413, code="body_too_large"
        )


def _json_reply(body: Json, status: int = 200) -> web.Response:
    """A reply quotes parts of its request, which may hold lone surrogates. Only `json` can write those."""
    return web.Response(body=json.dumps(body).encode(), status=status, content_type="application/json")
