"""Who may call the gateway, and which session answers a request."""

import asyncio
import hashlib
import json
import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from orchestrator.runner.client.session import Session, SessionOver
from orchestrator.runner.gateway.request import ChatRequest
from orchestrator.runner.gateway.response_store import ResponseStore
from paceline._core.config.schema import SamplingOverride

_MAX_SESSIONS = 256
_MAX_TURNS = 1000


class EpisodeSessions:
    """The sessions of a runner: each episode has a key of its own, and samples as the run says."""

    sampling_is_fixed = True

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._responses: dict[str, ResponseStore] = {}

    @contextmanager
    def hosting(self, session: Session, base_url: str) -> Iterator[Session]:
        session.base_url, session.api_key = base_url, f"sk-{secrets.token_hex(16)}"
        self._sessions[session.api_key] = session
        try:
            yield session
        finally:
            del self._sessions[session.api_key]
            self._responses.pop(session.api_key, None)

    def knows(self, api_key: str) -> bool:
        return api_key in self._sessions

    def episode_of(self, api_key: str) -> Session | None:
        return self._sessions.get(api_key)

    def responses_of(self, api_key: str) -> ResponseStore:
        return self._responses.setdefault(api_key, ResponseStore())

    def session_for(self, api_key: str, request: ChatRequest) -> Session:
        session = self._sessions.get(api_key)
        # An agent in a thread or a sandbox outlives its `play`.
        if session is None or session.timed_out or session.deadline.expired:
            raise SessionOver
        return session

    async def take_turns(self, api_key: str, request: ChatRequest) -> tuple[Session, list[int]]:
        session = self.session_for(api_key, request)
        # A shorter reply leaves every token's probability as it was, so the agent may ask for one.
        limits = (session.config.sampling.max_tokens, request.token_limit)
        override = SamplingOverride(max_tokens=min(filter(None, limits), default=None))
        return session, await _take_turns(session, request, override)


class OpenSessions:
    """The sessions of `paceline serve`: any number of conversations, each sampled as its requests say."""

    sampling_is_fixed = False

    def __init__(self, new_session: Callable[[], Session], api_key: str | None) -> None:
        self._new_session, self._api_key = new_session, api_key
        self._sessions: OrderedDict[str, tuple[Session, int]] = OrderedDict()
        """With the turns asked of each. Counted and refused requests leave their histories behind too."""
        self._responses = ResponseStore()

    def knows(self, api_key: str) -> bool:
        given = api_key.encode(errors="replace")
        return not self._api_key or secrets.compare_digest(given, self._api_key.encode())

    def episode_of(self, api_key: str) -> Session | None:
        return None

    def responses_of(self, api_key: str) -> ResponseStore:
        return self._responses

    async def take_turns(self, api_key: str, request: ChatRequest) -> tuple[Session, list[int]]:
        body, session = request.body, self.session_for(api_key, request)
        override = SamplingOverride(
            temperature=body.temperature,
            max_tokens=request.token_limit,
            top_p=body.top_p,
            top_k=None if body.top_k is None else max(0, body.top_k),
        )
        return session, await _take_turns(session, request, override)

    def session_for(self, api_key: str, request: ChatRequest) -> Session:
        """A session that was forgotten costs only a fresh render of its history."""
        name = request.body.session_id or _first_message_digest(request)
        session, asked = self._sessions.pop(name, (None, 0))
        if session is None or asked >= _MAX_TURNS:
            session, asked = self._new_session(), 0
        self._sessions[name] = session, asked + request.n
        if len(self._sessions) > _MAX_SESSIONS:
            self._sessions.popitem(last=False)
        return session


SessionStore = EpisodeSessions | OpenSessions


async def _take_turns(session: Session, request: ChatRequest, override: SamplingOverride) -> list[int]:
    """Sample the request's `n` replies side by side, each as a turn of its own."""
    override = replace(override, stop=[*session.config.sampling.stop, *request.stop])

    async def take_turn(index: int) -> int:
        seed = None if request.body.seed is None else request.body.seed + index
        return await session.take_turn(
            request.messages, request.tools, override, seed=seed, tool_choice=request.tool_choice
        )

    if request.n == 1:
        return [await take_turn(0)]
    tasks = [asyncio.create_task(take_turn(index)) for index in range(request.n)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _first_message_digest(request: ChatRequest) -> str:
    """Without a session id, a conversation is known by its first user message."""
    users = (each for each in request.messages if isinstance(each, dict) and each.get("role") == "user")
    return hashlib.sha256(json.dumps(next(users, {}).get("content")).encode()).hexdigest()
