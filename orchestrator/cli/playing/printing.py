"""What `paceline play` prints: a session's chats as they happen, or a demonstration's tokens."""

import json
from collections.abc import Iterable, Iterator, Sequence

from orchestrator.cli.columns import printable
from orchestrator.cli.episode_text import message_lines, reply_lines, tools_line
from orchestrator.runner.samples import branches
from paceline._core.arrays import ints
from paceline._core.records import EpisodeRecord, Turn
from paceline._core.reply import Message, ToolSchema
from renderer import Renderer, RenderError
from renderer.messages import read_message, read_tools

_Node = dict[str, "_Node"]


def show(lines: Iterable[str]) -> None:
    print(*lines, sep="\n", flush=True)


class ChatPrinter:
    """Prints each message once, though every chat repeats its history."""

    def __init__(self) -> None:
        self._shown: _Node = {}
        """The histories so far, as a tree of messages."""
        self._latest = self._shown
        self._tools: list[ToolSchema] = []
        self._turns = 0

    def asked(self, messages: Sequence[Message], tools: list[ToolSchema] | None) -> None:
        if not (isinstance(messages, list | tuple) and messages):
            return
        node, known = self._shown, 0
        while known < len(messages) and (key := _key(messages[known])) in node:
            node, known = node[key], known + 1
        if node is not self._latest:
            show(["", f"(going on from message {known} of an earlier chat)" if known else "(a new chat)"])
        self._show_tools(tools)
        for message in messages[known:]:
            node = node.setdefault(_key(message), {})
            show(["", *message_lines(message)])
        self._latest = node

    def answered(self, messages: Sequence[Message], turn: Turn) -> None:
        node = self._shown
        for message in (*messages, turn.reply.message):
            node = node.setdefault(_key(message), {})
        self._latest = node
        self._turns += 1
        show(["", *reply_lines(self._turns, turn)])

    def tool_ran(self, result: Message) -> None:
        self._latest = self._latest.setdefault(_key(result), {})
        show(["", *message_lines(result)])

    def _show_tools(self, given: list[ToolSchema] | None) -> None:
        try:
            tools = read_tools(given)
        except RenderError:  # the chat itself reports that
            return
        if tools and tools != self._tools:
            show(["", tools_line(tools)])
        self._tools = tools


def demonstration_lines(episode: EpisodeRecord, renderer: Renderer) -> Iterator[str]:
    """Each sequence that the trainer would get, cut where the loss begins and ends."""
    sequences = list(branches(episode.turns))[::-1]
    for number, (token_ids, places) in enumerate(sequences, 1):
        ids, end = ints(token_ids).tolist(), 0
        spans = sorted(places.values(), key=lambda span: span.start)
        yield ""
        yield (
            f"sequence {number} of {len(sequences)}: {len(ids)} tokens, "
            f"of which the {sum(map(len, spans))} marked with + take the loss"
        )
        for span in spans:
            yield from _marked(" ", renderer.decode(ids[end : span.start]))
            yield from _marked("+", renderer.decode(ids[span.start : span.stop]))
            end = span.stop


def _marked(mark: str, text: str) -> list[str]:
    """A line feed is written out too, so that it is plain on which side of the cut it falls."""
    lines = printable(text).replace("\n", "\\n\n").removesuffix("\n").split("\n")
    return [f"{mark} | {line}" for line in lines]


def _key(message: Message) -> str:
    """Without what agents drop or change as they send a reply back: its reasoning and its calls' ids."""
    try:
        read = read_message(message, 0)
    except RenderError:
        return repr(message)
    calls = [(call.name, call.arguments) for call in read.calls]
    return json.dumps([read.role, read.content.strip(), calls], sort_keys=True)
