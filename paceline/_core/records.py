"""What is kept of a group. Stored as MessagePack in run folders, so fields may be added but never changed."""

from typing import Any, Literal

import msgspec

from paceline._core.arrays import TokenArray
from paceline._core.reply import Message, Reply, ToolSchema

ChatPath = Literal["renderer", "endpoint"]
Stop = Literal["done", "length", "context", "turns", "timeout", "error"]
Hook = Literal["setup", "play", "score"]

_HUGE_INTEGER = 1


class OutsideTurn(msgspec.Struct):
    """What is known of a turn at an outside endpoint, which shows no token ids."""

    messages: list[Message]
    """The messages after the last assistant message."""
    prompt_tokens: int
    completion_tokens: int


class Turn(msgspec.Struct, kw_only=True):
    """One call to the model: its prompt, the sampled tokens, and the parsed reply."""

    parent: int | None = None
    """The earlier turn whose prompt and sampled ids begin this prompt."""
    new_prompt_ids: bytes = b""
    """The rest of the prompt. This and the next three are packed by `paceline._core.arrays`."""
    token_ids: bytes = b""
    logprobs: bytes = b""
    versions: bytes = b""
    temperature: float
    reply: Reply
    trained: bool = False
    hook: Hook = "play"
    """In which of the env's hooks the chat began. Only those of `play` can be trained."""
    model_s: float = 0.0
    env_s: float = 0.0
    session_id: str | None = None
    """As an agent gave it to the gateway."""
    outside: OutsideTurn | None = None
    arrays: dict[str, TokenArray] = {}
    """Per-token arrays. Each goes on where the ancestors' of that name end, or else from the first token."""
    forced_tokens: int = 0
    """How many of the prompt's last ids start the tool call that the agent required."""
    branch_reason: str | None = None
    """Where its history departs from the last turn's, if that kept it from extending the sampled ids."""
    messages: list[Message] = []
    """The history after the parent's reply, or all of it. Empty at an endpoint, and from earlier releases."""
    tools: list[ToolSchema] = []
    """Those on offer, in a turn without a parent. The others have their parent's."""
    role: str | None = None
    reward: float | None = None
    """What the env gave for this turn alone."""
    advantage: float | None = None
    """In place of the episode's, where turns or roles have rewards of their own."""
    teacher_logprobs: bytes = b""
    """Of the sampled tokens, at temperature 1. It lacks the last if that one filled the context."""


class Timing(msgspec.Struct, kw_only=True):
    """Where an episode's time went."""

    setup_s: float = 0.0
    model_s: float = 0.0
    env_s: float = 0.0
    generation_s: float = 0.0
    scoring_s: float = 0.0
    total_s: float = 0.0
    overhead_s: float = 0.0


class EpisodeRecord(msgspec.Struct, kw_only=True):
    """One finished episode: its turns, its reward and how it ended."""

    reward: float | None = None
    advantage: float | None = None
    error: str | None = None
    """An episode that has neither this nor a reward is a demonstration, or learns from a teacher alone."""
    stop: Stop = "done"
    metrics: dict[str, float] = {}
    turns: list[Turn] = []
    timing: Timing = msgspec.field(default_factory=Timing)
    started_at: float = 0.0
    independent_reward: float | None = None
    """The env's own reward, where a judge has the last word."""
    explanation: str | None = None
    """The judge's reason for `reward`."""
    stalled: bool = False
    """Whether it timed out in one long wait for the env, so that its reward says nothing of the model."""
    role_rewards: dict[str, float] = {}
    note: str | None = None
    """What the env wrote for a person to read."""
    error_place: str | None = None
    """The file and line that raised `error`."""

    def fail(self, error: str, place: str | None = None) -> None:
        self.reward, self.error, self.error_place, self.stop = None, error, place, "error"
        self.role_rewards = {}


class GroupRecord(msgspec.Struct, kw_only=True):
    """A finished group: the episodes of one task. Stages annotate it in place, so no field is lost."""

    path: ChatPath = "renderer"
    metadata: dict[str, Any] = {}
    metrics: dict[str, float] = {}
    episodes: list[EpisodeRecord] = []
    drop_reason: str | None = None
    """Why the group must not be trained on."""
    has_array_file: bool = False
    """Whether its turns' arrays were moved to a file of their own, which is kept while a step may need it."""
    answer: Any = None
    """The task's, as JSON holds it. A long one is cut."""
    prompt: list[Message] | None = None
    """The task's, if some episode has no turn that would show it."""
    objective: Literal["rl", "sft"] = "rl"
    """With "sft" nothing was sampled, so the turns have no logprobs and no versions."""
    teacher_weight: float = 0.0
    """The coefficient of the turns' `teacher_logprobs`."""


class Failure(msgspec.Struct, frozen=True):
    """The episodes that failed for one cause."""

    count: int
    place: str | None
    example: str

    @property
    def cause(self) -> tuple[str, str | None]:
        """The class of the exception, and where it was raised. Messages differ from task to task."""
        return self.example.partition(":")[0], self.place


class Tally(msgspec.Struct, array_like=True):
    """The mean of some values, and how many they are."""

    mean: float
    count: int


class GroupSummary(msgspec.Struct, kw_only=True):
    """The few numbers of a group that the ledger keeps, so that no decision needs its tokens."""

    rewards: list[float | None]
    """With None for an episode that failed."""
    drop_reason: str | None = None
    first_error: str | None = None
    truncated: int = 0
    malformed: int = 0
    tokens: int = 0
    oldest_version: int | None = None
    version_sum: int | None = None
    """The sum of the versions of all sampled tokens."""
    timing: Timing | None = None
    """The episodes' mean."""
    branched_turns: int = 0
    branch_reason: str | None = None
    """One turn's reason, if no turn of the group extends another."""
    unscored: int = 0
    """The episodes that need no reward, and so are not in `rewards`."""
    reply_tokens: Tally | None = None
    """This and the next three are over the episodes that did not fail."""
    turns: Tally | None = None
    metrics: dict[str, Tally] = {}
    roles: dict[str, Tally] = {}
    stops: dict[str, int] = {}
    failures: list[Failure] = []

    @property
    def episodes(self) -> int:
        return len(self.rewards) + self.unscored


GroupArrays = list[list[dict[str, TokenArray]]]
"""`Turn.arrays`, by episode and turn."""


def detach_arrays(record: GroupRecord) -> GroupArrays:
    """Takes the arrays out of the turns. Returns those that can be trained on: an empty list if none."""
    arrays: GroupArrays = []
    for episode in record.episodes:
        is_trained = episode.advantage is not None and not record.drop_reason
        arrays.append([turn.arrays if is_trained else {} for turn in episode.turns])
        for turn in episode.turns:
            turn.arrays = {}
    record.has_array_file = any(map(any, arrays))
    return arrays if record.has_array_file else []


def attach_arrays(record: GroupRecord, arrays: GroupArrays) -> None:
    for episode, of_episode in zip(record.episodes, arrays, strict=True):
        for turn, of_turn in zip(episode.turns, of_episode, strict=True):
            turn.arrays = of_turn


def encode_record(record: GroupRecord) -> bytes:
    """An env's messages may hold a subclass of str, such as NumPy's, which is stored as plain text."""
    try:
        return msgspec.msgpack.encode(record, enc_hook=str)
    except (OverflowError, UnicodeEncodeError):
        return msgspec.msgpack.encode(
            _storable(msgspec.to_builtins(record, builtin_types=[bytes], enc_hook=str))
        )


def decode_record(data: bytes) -> GroupRecord:
    return msgspec.msgpack.decode(data, type=GroupRecord, ext_hook=lambda _, digits: int(bytes(digits), 16))


def _storable(value: Any) -> Any:
    """Replaces what JSON can hold and MessagePack cannot: huge integers and lone surrogates."""
    if isinstance(value, dict):
        return {_storable(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return msgspec.msgpack.Ext(_HUGE_INTEGER, b"%x" % value)
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def conversation(turns: list[Turn], index: int) -> tuple[list[Message], list[ToolSchema]]:
    """The messages through a turn's reply, and the tools that it was offered."""
    lineage = [turns[index]]
    while (parent := lineage[-1].parent) is not None:
        lineage.append(turns[parent])
    messages = [message for turn in reversed(lineage) for message in (*turn.messages, turn.reply.message)]
    return messages, lineage[-1].tools


def prompt_ids(turns: list[Turn], index: int) -> bytes:
    """A turn's whole prompt, exactly as the worker got it."""
    pieces = [turns[index].new_prompt_ids]
    parent = turns[index].parent
    while parent is not None:
        pieces += [turns[parent].token_ids, turns[parent].new_prompt_ids]
        parent = turns[parent].parent
    return b"".join(reversed(pieces))
