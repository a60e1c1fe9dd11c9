"""The renderer client: messages to ids, ids to a worker, ids to a reply. All chats take this one path."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from inference.client import RequestRefused, WorkerUnavailable
from orchestrator.runner.clock import Clock
from orchestrator.runner.router import Lane, Router
from paceline.arrays import pack_floats, pack_ints
from paceline.config.schema import Sampling, SamplingOverride
from paceline.episode import EpisodeLimit
from paceline.records import Turn
from paceline.reply import Message, Reply, ToolSchema
from paceline.seeds import derive_seed
from renderer import Renderer
from renderer.conversation import Conversation


class SessionOver(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What a group's sessions have in common."""

    renderer: Renderer
    router: Router
    lane: Lane
    sampling: Sampling
    max_length: int
    max_turns: int | None = None
    is_training: bool = False


class Session:
    """One episode's chats, and their record."""

    def __init__(self, terms: Terms, seed: int) -> None:
        self.terms = terms
        self.clock = Clock()
        self.turns: list[Turn] = []
        self.reply = Reply()
        self.limit: EpisodeLimit | None = None
        """What the last chat ran into. Kept here, since an agent may catch the exception or wrap it."""
        self.failure: Exception | None = None
        """A worker's fault, which must fail the episode even if the env swallows it."""
        self.model_s = 0.0
        """Wall time, so concurrent chats count once."""
        self.base_url = self.api_key = ""
        self._seed = seed
        self._conversation = Conversation(terms.renderer)
        self._chats_begun = 0
        self._in_flight: set[asyncio.Timeout] = set()
        self._last_reply_at = 0.0
        self._env_since: float | None = None
        self._is_over = False

    async def chat(
        self,
        messages: Sequence[Message],
        tools: list[ToolSchema] | None,
        sampling: Mapping[str, Any] | None,
        train: bool,
    ) -> Reply:
        try:
            override = msgspec.convert(sampling or {}, SamplingOverride)
        except msgspec.ValidationError as error:
            raise ValueError(f"chat: bad sampling: {error}") from None
        return self.turns[await self.take_turn(messages, tools, override, train)].reply

    async def take_turn(
        self,
        messages: Sequence[Message],
        tools: list[ToolSchema] | None,
        override: SamplingOverride,
        train: bool,
    ) -> int:
        """The new turn's index in `turns`."""
        if self._is_over:
            raise SessionOver("this episode has ended")
        started = time.perf_counter()
        self.end_env_time()
        sampling = self.terms.sampling.overridden(override)
        trained = train and self.terms.is_training and sampling.temperature > 0
        if trained and sampling.truncates:
            raise ValueError("chat: top_p and top_k would bias the loss; use them with train=False")
        prompt = self._conversation.prompt(messages, tools)
        room = self._room_after(len(prompt.ids))
        sampling = msgspec.structs.replace(sampling, max_tokens=min(room, sampling.max_tokens or room))
        self._chats_begun += 1
        seed = derive_seed(self._seed, self._chats_begun)
        try:
            async with asyncio.timeout(None) as handle:
                self._in_flight.add(handle)
                sampled = await self.terms.router.generate(
                    prompt.ids, sampling, seed, self.terms.lane, self.clock
                )
        except TimeoutError:
            raise SessionOver("this episode has ended") from None
        except (WorkerUnavailable, RequestRefused) as error:
            self.failure = error
            raise
        finally:
            self._in_flight.discard(handle)
        if self._is_over:
            raise SessionOver("this episode has ended")

        self.reply, self.limit = self._conversation.finish(prompt, sampled.token_ids), None
        now = time.perf_counter()
        self.model_s += now - max(started, self._last_reply_at)
        self._last_reply_at, self._env_since = now, None if self._in_flight else now
        self.turns.append(
            Turn(
                parent=prompt.parent,
                new_prompt_ids=pack_ints(prompt.ids[prompt.shared :]),
                token_ids=pack_ints(sampled.token_ids),
                logprobs=pack_floats(sampled.logprobs),
                versions=pack_ints(sampled.versions),
                temperature=sampling.temperature,
                trained=trained,
                reply=self.reply,
                model_s=now - started,
            )
        )
        return len(self.turns) - 1

    def end_env_time(self) -> None:
        """The time since the last reply belongs to the turn that caused it."""
        if self._env_since is not None:
            self.turns[-1].env_s, self._env_since = time.perf_counter() - self._env_since, None

    def cancel_chats(self) -> None:
        while self._in_flight:
            self._in_flight.pop().reschedule(0)

    def close(self) -> None:
        self._is_over = True
        self.cancel_chats()

    def _room_after(self, prompt_length: int) -> int:
        max_length, max_turns = self.terms.max_length, self.terms.max_turns
        if max_turns and len(self.turns) + len(self._in_flight) >= max_turns:
            self.limit = EpisodeLimit("turns", f"This episode has used all of its {max_turns} turns.")
        elif prompt_length >= max_length:
            self.limit = EpisodeLimit(
                "context",
                f"This model's maximum context length is {max_length} tokens. "
                f"However, your messages resulted in {prompt_length} tokens.",
            )
        else:
            return max_length - prompt_length
        raise self.limit
