"""An episode's session with the model."""

import asyncio
import copy
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from orchestrator.runner.client.deadline import EpisodeDeadline
from orchestrator.runner.outputs import read_name, read_reward
from paceline._core.config.schema import Sampling, SamplingOverride
from paceline._core.records import Hook, Turn
from paceline._core.reply import Message, Reply, ToolSchema
from paceline._core.seeds import derive_seed
from paceline.episode import EpisodeLimit
from renderer.tool_choice import AUTO, ToolChoice

_NOTICEABLE_S = 0.1

OnReply = Callable[[Sequence[Message], list[ToolSchema] | None, Reply], None]


class SessionOver(Exception):
    def __init__(self) -> None:
        super().__init__("this episode has ended")


class ModelFailed(Exception):
    """No reply could be had, through no fault of the model's or the env's."""


class TurnOptions(NamedTuple):
    sampling: Sampling
    seed: int
    deadline: EpisodeDeadline
    is_trained: bool = False
    tool_choice: ToolChoice = AUTO


class ChatClient(Protocol):
    """What answers one session's chats: the run's own workers, or an outside endpoint."""

    async def answer(
        self, messages: Sequence[Message], tools: list[ToolSchema] | None, options: TurnOptions
    ) -> Turn:
        """Raises `EpisodeLimit` if the context is full, and `ModelFailed`."""

    def full_text(self, turn: Turn) -> str:
        """The reply with its reasoning, and the tags around that."""

    def count_tokens(
        self, messages: Sequence[Message], tools: list[ToolSchema] | None, choice: ToolChoice
    ) -> int:
        """The length of the prompt that `answer` would send."""


class ChatWatcher(Protocol):
    """Is shown a session's chats as they happen."""

    def asked(self, messages: Sequence[Message], tools: list[ToolSchema] | None) -> None:
        """Comes before any check, so the messages may be invalid."""

    def answered(self, messages: Sequence[Message], turn: Turn) -> None: ...


class GatewayReply(NamedTuple):
    """A reply, with what the agent had asked of it."""

    reply: Reply
    tools: list[ToolSchema]
    tool_choice: ToolChoice
    wants_json: bool


class SessionConfig(NamedTuple):
    sampling: Sampling
    max_turns: int | None
    is_training: bool
    template_args: Mapping[str, Any]


class Session:
    """One episode's chats, with their limits, timing and record. Env code and the gateway share it."""

    def __init__(self, chat_client: ChatClient, config: SessionConfig, seed: int) -> None:
        self.config = config
        self.deadline = EpisodeDeadline()
        self.turns: list[Turn] = []
        self.limit: EpisodeLimit | None = None
        """What the last chat ran into. Kept here, since an agent may catch the exception or wrap it."""
        self.gateway_reported_limit = False
        """Whether the gateway has answered with a limit, which no exception of ours then carries."""
        self.failure: ModelFailed | None = None
        """A fault of the workers or the endpoint. It fails the episode even if the env swallows it."""
        self.refusal: Exception | None = None
        """Why a request got no reply. It fails the episode too, unless a later chat succeeds."""
        self.gateway_replies: list[GatewayReply] = []
        """What an agent got for its last request. A chat of the env's own, as in a tool, leaves them."""
        self.timed_out = False
        """Whether `play` ran out of time."""
        self.model_s = 0.0
        """Wall time spent waiting for replies, so concurrent chats count once."""
        self.base_url = self.api_key = ""
        self.watcher: ChatWatcher | None = None
        self._chat_client, self._seed = chat_client, seed
        self._hook: Hook = "play"
        self._on_reply: OnReply | None = None
        self._chats_begun = 0
        self._in_flight: dict[asyncio.Timeout, tuple[float, float]] = {}
        """For each chat, the wall time and the deadline's time left at its start."""
        self._latest: Turn | None = None
        self._latest_of_play: Turn | None = None
        self._history: list[Message] = []
        self._played: list[tuple[Turn, Reply]] = []
        """The turns of `play`, each with the copy of its reply that the env was given."""
        self._last_reply_at = self._left_s_when_active = 0.0
        self._env_since: float | None = None
        self._is_over = False

    @property
    def reply(self) -> Reply:
        return self._latest.reply if self._latest else Reply()

    @property
    def full_reply(self) -> str:
        return self._chat_client.full_text(self._latest) if self._latest else ""

    @property
    def messages(self) -> list[Message]:
        return [*self._history, self._played[-1][0].reply.message] if self._played else []

    def reward_turn(self, reward: float, turn: int | Reply) -> None:
        if isinstance(turn, Reply):
            found = [each for each, reply in self._played if reply is turn]
        else:
            found = [self._played[turn][0]] if -len(self._played) <= turn < len(self._played) else []
        if not found:
            raise ValueError(f"reward_turn: {turn!r:.60} is none of the {len(self._played)} turns of play")
        found[0].reward = read_reward((found[0].reward or 0.0) + read_reward(reward))

    @property
    def idle_s(self) -> float:
        """The seconds charged to the deadline since the last chat ended, or 0 during one."""
        return 0.0 if self._in_flight else self._left_s_when_active - self.deadline.left_s

    def begin(self, hook: Hook, on_reply: OnReply | None = None) -> None:
        """Chats belong to `hook` from now on. Only those of `play` are trained, and count as turns."""
        self._hook, self._on_reply = hook, on_reply
        self.limit, self.gateway_reported_limit = None, False

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """For a library that scores within `play`: the block's chats count as those of `score`."""
        if self._hook != "play":
            yield
            return
        on_reply, refusal = self._on_reply, self.refusal
        ending = self.limit, self.gateway_reported_limit, self._latest
        self.begin("score")
        try:
            yield
        finally:
            self.begin("play", on_reply)
            self.limit, self.gateway_reported_limit, self._latest = ending
            self.refusal = refusal or self.refusal

    def count_tokens(
        self, messages: Sequence[Message], tools: list[ToolSchema] | None, choice: ToolChoice
    ) -> int:
        """Raises `EpisodeLimit` for a prompt that is far too long to be worth counting."""
        try:
            return self._chat_client.count_tokens(messages, tools, choice)
        except EpisodeLimit as limit:
            self._record_limit(limit)
            raise

    def note_activity(self) -> None:
        self._left_s_when_active = self.deadline.left_s

    def raise_fault(self) -> None:
        """Raises what kept a reply from the env, which may have swallowed it."""
        if fault := self.failure or self.refusal:
            raise fault

    async def chat(
        self,
        messages: Sequence[Message],
        tools: list[ToolSchema] | None,
        sampling: Mapping[str, Any] | None,
        train: bool,
        role: str | None = None,
    ) -> Reply:
        try:
            override = msgspec.convert({} if sampling is None else sampling, SamplingOverride)
        except msgspec.ValidationError as error:
            raise ValueError(f"chat: bad sampling: {error}") from None
        if override.temperature == math.inf:
            raise ValueError("chat: bad sampling: temperature must be finite")
        if isinstance(train, str):
            raise ValueError(f"chat: train must be True or False, not {train!r:.60}")
        role = None if role is None else read_name(role, "a role's name")
        await self.take_turn(messages, tools, override, train=bool(train), role=role)
        return self.reply

    async def take_turn(
        self,
        messages: Sequence[Message],
        tools: list[ToolSchema] | None,
        override: SamplingOverride,
        *,
        train: bool = True,
        seed: int | None = None,
        tool_choice: ToolChoice = AUTO,
        role: str | None = None,
    ) -> int:
        """Ask the model, record the turn, and return its index in `turns`."""
        if self._is_over or (self.limit and self.limit.stop == "turns"):
            await asyncio.sleep(0.1)  # or a retry loop would spin, and block every other episode
        if self.watcher:
            self.watcher.asked(messages, tools)
        self._check_may_chat()
        started, earlier_limit, earlier_refusal = time.perf_counter(), self.limit, self.refusal
        hook, on_reply = self._hook, self._on_reply
        sampling = self.config.sampling.overridden(override)
        trained = train and hook == "play" and self.config.is_training and sampling.temperature > 0
        if trained and sampling.truncates:
            raise ValueError("chat: top_p and top_k would bias the loss; use them with train=False")
        self._end_env_time()
        self._chats_begun += 1
        seed = derive_seed(self._seed, self._chats_begun) if seed is None else seed
        # A copy, since a chat beside this one may add to the same list. The renderer refuses other types.
        asked = list(messages) if isinstance(messages, list | tuple) else []
        options = TurnOptions(sampling, seed, self.deadline, trained, tool_choice)
        turn = await self._answer(messages, tools, options)

        now = time.perf_counter()
        turn.trained, turn.hook, turn.role, turn.model_s = trained, hook, role, now - started
        self.model_s += now - max(started, self._last_reply_at)
        self._last_reply_at = now
        self._env_since = None if self._in_flight else now
        # The env gets a copy, since it may put anything into a call's arguments.
        calls = [copy.deepcopy(call) for call in turn.reply.tool_calls]
        self._latest = replace(turn, reply=replace(turn.reply, tool_calls=calls))
        if hook == "play":
            self._history = asked
            self._played.append((turn, self._latest.reply))
        # A reply clears a limit or a refusal only if that came before its chat began.
        self.limit = None if self.limit is earlier_limit else self.limit
        self.refusal = None if self.refusal is earlier_refusal else self.refusal
        self.turns.append(turn)
        if self.watcher:
            self.watcher.answered(asked, turn)
        if on_reply:
            on_reply(asked, tools, turn.reply)
        return len(self.turns) - 1

    def _end_env_time(self) -> None:
        """The time since the last reply belongs to the turn that caused it."""
        if self._env_since is not None:
            self.turns[-1].env_s = time.perf_counter() - self._env_since
            self._env_since = None

    def end_play(self) -> None:
        self.timed_out, self._latest_of_play = self.deadline.expired, self._latest
        self._end_env_time()
        for start in self._in_flight.values():  # the gateway may not have seen its client hang up yet
            self._note_abandoned_chat(*start)
        self._cancel_chats()

    def close(self) -> None:
        """`reply` is that of `play` again, whatever `score` has asked since."""
        self._is_over = True
        self._latest = self._latest_of_play or self._latest
        self._cancel_chats()

    def _cancel_chats(self) -> None:
        while self._in_flight:
            self._in_flight.popitem()[0].reschedule(0)

    def _check_may_chat(self) -> None:
        if self._is_over:
            raise SessionOver
        max_turns = self.config.max_turns if self._hook == "play" else None
        if max_turns and len(self._played) + len(self._in_flight) >= max_turns:
            message = f"This episode has used all of its {max_turns} turns."
            raise self._record_limit(EpisodeLimit("turns", message))

    def _record_limit(self, limit: EpisodeLimit) -> EpisodeLimit:
        """Only a valid request gets as far as a limit, so it clears an earlier refusal."""
        self.limit, self.refusal = limit, None
        return limit

    def _note_abandoned_chat(self, began_at: float, left_s: float) -> None:
        """An env's own timeout does not pause with our deadline, so it can end a chat that we held up."""
        waited_s, counted_s = time.monotonic() - began_at, left_s - self.deadline.left_s
        if not self.deadline.expired and waited_s > max(2 * counted_s, _NOTICEABLE_S):
            self.refusal = ModelFailed(
                f"the env gave up on a chat after {waited_s:.1f} s, in which no worker served or the runner "
                "was blocked; give its client no timeout"
            )

    async def _answer(
        self, messages: Sequence[Message], tools: list[ToolSchema] | None, options: TurnOptions
    ) -> Turn:
        is_in_time = not self.deadline.expired
        try:
            async with asyncio.timeout(None) as handle:
                self._in_flight[handle] = time.monotonic(), self.deadline.left_s
                turn = await self._chat_client.answer(messages, tools, options)
        except TimeoutError:
            raise SessionOver from None
        except asyncio.CancelledError:
            if handle in self._in_flight:
                self._note_abandoned_chat(*self._in_flight[handle])
            raise
        except EpisodeLimit as limit:
            self._record_limit(limit)
            raise
        except ModelFailed as failure:
            self.failure = ModelFailed(f"turn {len(self.turns) + 1}: {failure}")
            raise self.failure from failure
        except Exception as error:  # as when the template cannot print these messages
            self.refusal = error
            raise
        finally:
            was_cancelled = self._in_flight.pop(handle, None) is None
            if is_in_time:
                self.note_activity()
        if was_cancelled:
            raise SessionOver
        return turn
