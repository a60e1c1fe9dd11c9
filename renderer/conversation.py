"""The turns of one episode. They form a tree: each stores only the ids that it adds to its parent."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from paceline._core.reply import Message, Reply, ToolCall, ToolSchema
from renderer.errors import FarTooLong
from renderer.history_tree import HistoryNode
from renderer.messages import ChatMessage, check_history, read_tools
from renderer.renderer import Renderer
from renderer.tool_choice import AUTO, ToolChoice, call_opening

_ID_OBJECTS: dict[int, int] = {}


@dataclass(frozen=True, slots=True)
class _Turn:
    number: int
    parent: "_Turn | None"
    index: int
    """Where its reply stands in the history."""
    added_ids: list[int]
    """Its prompt's ids after the parent's."""
    sampled_ids: list[int]
    stop_id: int | None
    reasoning_is_open: bool
    call_ids: list[str]
    written_call_ids: list[str]
    """For each call, the id that the model wrote, if any. A result must quote that one."""
    reasoning: dict[int, str]
    """By place in the history, for the assistant messages that it adds to the parent's."""
    holds_reasoning: bool
    """Whether its ids, or those before them, hold reasoning that the template may yet drop."""

    def lineage(self) -> Iterator["_Turn"]:
        turn: _Turn | None = self
        while turn:
            yield turn
            turn = turn.parent


@dataclass(frozen=True, slots=True)
class _Pending:
    """What `finish` needs to know about a prompt."""

    parent: _Turn | None
    path: list[HistoryNode]
    """The tool list's node, and then each message's."""
    index: int
    tools: list[ToolSchema]
    added_ids: list[int]
    reasoning: dict[int, str]
    holds_reasoning: bool
    max_calls: int | None


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: list[int]
    """The whole prompt for the worker."""
    parent: int | None
    """The earlier turn whose prompt ids and sampled ids are a prefix of `ids`. None for a fresh render."""
    shared: int
    """The length of that prefix."""
    forced: int
    """How many of the last ids start a required tool call."""
    branch_reason: str | None
    """Where the history departs from the last turn's, if sampled ids had to be left behind."""
    new_messages: list[ChatMessage] = field(repr=False, compare=False)
    """The history after the parent's reply."""
    _pending: _Pending = field(repr=False, compare=False)

    @property
    def tools(self) -> list[ToolSchema]:
        return self._pending.tools


class Conversation:
    """One episode's token ids. Sampled ids are kept, and a later prompt extends them wherever it can."""

    def __init__(
        self, renderer: Renderer, openings: dict[str, list[int]] | None = None, max_length: int | None = None
    ) -> None:
        """Conversations that are likely to open alike may share `openings`, and so tokenize that once.

        A prompt far beyond `max_length` tokens raises `FarTooLong`, at a cost that `max_length` bounds.
        """
        self._renderer, self._max_length = renderer, max_length
        self._vocabulary = renderer._writer.vocabulary
        self._openings = openings
        self._roots: dict[str, HistoryNode] = {}  # one per tool list, since it is printed at the top
        self._turns_at: dict[HistoryNode, list[_Turn]] = {}
        self._turn_count = 0
        self._call_ids: set[str] = set()
        self._latest_turn: _Turn | None = None
        self._latest_path: list[HistoryNode] = []
        self._answered: set[HistoryNode] = set()
        self._latest_ids: list[int] = []  # spares the usual case from joining every turn's ids again

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] | None = None,
        choice: ToolChoice = AUTO,
    ) -> Prompt:
        """The prompt for the reply to this whole history. Calling `finish` on it is optional."""
        check_history(messages)
        if self._max_length and len(messages) > self._max_length:
            raise FarTooLong(f"the prompt has {len(messages)} messages")
        schemas = read_tools(tools)
        root = self._roots.setdefault(json.dumps(schemas, sort_keys=True), HistoryNode())
        history, path = root.walk(messages)
        parent = self._deepest_turn(history, path)
        new = history[parent.index + 1 :] if parent else history
        # Checked before the template runs, but not for an assistant's text, which it may leave out.
        texts = [each.content.strip() for each in new if each.role != "assistant"]
        self._vocabulary.refuse_far_too_long(texts, self._max_length)
        added = self._extend(parent, history, schemas) if parent else None
        if added is None:
            parent = None
            added = self._encode(self._renderer._writer.write(_with_reasoning_as_parts(history), schemas))
        forced = self._forced_ids(choice)
        if forced:
            added = added + forced  # a copy, since other episodes share an opening

        first_new = parent.index + 1 if parent else 0
        reasoning = {}
        holds_reasoning = parent is not None and parent.holds_reasoning
        for index, message in enumerate(history[first_new:], first_new):
            self._call_ids.update(call.id for call in message.calls)
            if message.role == "assistant":
                reasoning[index] = message.reasoning.strip()
            keeps_earlier = holds_reasoning and not self._drops_reasoning(message)
            holds_reasoning = bool(message.reasoning) or keeps_earlier
        path = [root, *path]
        pending = _Pending(
            parent, path, len(history), schemas, added, reasoning, holds_reasoning, choice.max_calls
        )
        ids = self._ids_through(parent) + added
        is_extension = parent is not None and not reasoning
        reason = None if is_extension else self._branch_reason(history, path)
        number, shared = parent.number if parent else None, len(ids) - len(added)
        return Prompt(ids, number, shared, len(forced), reason, history[first_new:], pending)

    def finish(self, prompt: Prompt, sampled_ids: Sequence[int], stop: Sequence[str] = ()) -> Reply:
        """Records the next turn, and reads its reply."""
        pending = prompt._pending
        before, forced = prompt.ids, []
        if prompt.forced:
            before, forced = prompt.ids[: -prompt.forced], prompt.ids[-prompt.forced :]
        parsed = self._renderer._parse(sampled_ids, pending.tools, before, stop, forced)
        if pending.max_calls is not None:
            del parsed.calls[pending.max_calls :]
            parsed.malformed = min(parsed.malformed, pending.max_calls - len(parsed.calls))
        reply = self._renderer._reply(sampled_ids, parsed, str(self._turn_count), self._call_ids)
        turn = _Turn(
            number=self._turn_count,
            parent=pending.parent,
            index=pending.index,
            added_ids=pending.added_ids,
            sampled_ids=self._interned(sampled_ids),
            stop_id=sampled_ids[-1] if self._renderer._stopped(sampled_ids) else None,
            reasoning_is_open=parsed.reasoning_is_open,
            call_ids=[call.id for call in reply.tool_calls],
            written_call_ids=[call.id for call in parsed.calls],
            reasoning={**pending.reasoning, pending.index: reply.reasoning},
            holds_reasoning=pending.holds_reasoning or bool(reply.reasoning),
        )
        self._turn_count += 1
        asked, said = pending.path[-1], ChatMessage.of_reply(reply)
        self._turns_at.setdefault(asked.child(said), []).append(turn)
        if reply.stop_string and not reply.tool_calls:  # agents often put the string back
            for text in (said.content, "".join(parsed.content)):
                restored = replace(said, content=text + reply.stop_string)
                self._turns_at.setdefault(asked.child(restored), []).append(turn)
        self._answered.add(asked)
        self._latest_path = [*pending.path, asked.child(said)]
        self._latest_ids = self._ids_through(turn.parent)
        self._latest_ids += turn.added_ids
        self._latest_ids += turn.sampled_ids
        self._latest_turn = turn
        return reply

    def _forced_ids(self, choice: ToolChoice) -> list[int]:
        opening = call_opening(self._renderer._writer, choice.name) if choice.required else ""
        return self._vocabulary.encode_continuation(opening) if opening else []

    def _branch_reason(self, history: list[ChatMessage], path: list[HistoryNode]) -> str | None:
        if not self._latest_path or path[-1] in self._answered:  # the first turn, or another try at one
            return None
        if path[0] is not self._latest_path[0]:
            return "the list of tools changed"
        for index, (node, earlier) in enumerate(zip(path[1:], self._latest_path[1:], strict=False)):
            if node is not earlier:
                return f"messages[{index}] ({history[index].role}) differs from the last turn's"
        if len(path) < len(self._latest_path):
            return f"the messages after messages[{len(history) - 1}] were dropped"
        return "earlier reasoning changed, or the chat template rewrites earlier turns"

    def _deepest_turn(self, history: list[ChatMessage], path: list[HistoryNode]) -> _Turn | None:
        for node in reversed(path):
            alike = [turn for turn in self._turns_at.get(node, ()) if _reasoning_is_intact(turn, history)]
            if alike:
                # Replies that differ only in reasoning are told apart by their call ids, if those came back.
                given = [call.id for call in history[alike[0].index].calls]
                return max(alike, key=lambda turn: (turn.call_ids == given, turn.number))
        return None

    def _extend(self, parent: _Turn, history: list[ChatMessage], tools: list[ToolSchema]) -> list[int] | None:
        bridge, new = self._renderer._bridge, history[parent.index + 1 :]
        if bridge is None or (parent.holds_reasoning and any(map(self._drops_reasoning, new))):
            return None
        reply = history[parent.index]
        pairs = list(zip(reply.calls, parent.written_call_ids, strict=True))
        as_written = {call.id: written for call, written in pairs if written}
        calls = [ToolCall(written or call.id, call.name, call.arguments) for call, written in pairs]
        new = [replace(message, call_id=as_written.get(message.call_id, message.call_id)) for message in new]
        history = [*history[: parent.index], replace(reply, calls=calls), *_with_reasoning_as_parts(new)]
        ids = bridge.ids_after(
            history, parent.index, tools, parent.stop_id, parent.reasoning_is_open, self._max_length
        )
        return None if ids is None else self._interned(ids)

    def _encode(self, text: str) -> list[int]:
        openings = {} if self._openings is None or self._turn_count else self._openings
        if text not in openings:
            self._vocabulary.refuse_far_too_long([text], self._max_length)
            openings[text] = self._interned(self._vocabulary.encode(text))
        return openings[text]

    def _drops_reasoning(self, message: ChatMessage) -> bool:
        return message.role in self._renderer._roles_that_drop_reasoning

    def _interned(self, ids: Sequence[int]) -> list[int]:
        """Uses one int object per id. Copying a list touches each object, so fewer make it faster."""
        return list(map(_ID_OBJECTS.setdefault, ids, ids))

    def _ids_through(self, turn: _Turn | None) -> list[int]:
        if turn is None:
            return []
        if turn is self._latest_turn:
            return self._latest_ids
        ids: list[int] = []
        for ancestor in reversed(list(turn.lineage())):
            ids += ancestor.added_ids
            ids += ancestor.sampled_ids
        return ids


def _with_reasoning_as_parts(messages: list[ChatMessage]) -> list[ChatMessage]:
    """An agent sends reasoning back in a field, and some templates would not see it there."""
    return [replace(message, reasoning_is_part=True) for message in messages]


def _reasoning_is_intact(turn: _Turn, history: list[ChatMessage]) -> bool:
    """Reasoning may be left out of the history. If it is there and different, the history was rewritten."""
    for ancestor in turn.lineage():
        for index, recorded in ancestor.reasoning.items():
            given = history[index].reasoning
            if given and given != recorded and given.strip() != recorded:
                return False
    return True
