"""Parses a reply's text: reasoning first, then content with tool calls in it.

A call that is cut off or unreadable is counted, and its text is never content.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from paceline._core.reply import ToolCall, ToolSchema
from renderer.dialects.cursor import Cursor, MalformedCall

CallWriter = Callable[[str, dict[str, Any]], str]


@dataclass
class ParsedReply:
    tools: Sequence[ToolSchema]
    content: list[str] = field(default_factory=list)
    reasoning: str = ""
    reasoning_is_open: bool = False
    calls: list[ToolCall] = field(default_factory=list)
    """A call's id is empty unless the model wrote one."""
    malformed: int = 0
    stop_string: str | None = None


class Dialect:
    """One model family's format of tool calls. By default each stands between an opener and a closer."""

    name: str
    opener: str
    closer: str = ""
    """Openers and closers are regular expressions."""
    call_opener: str = ""
    call_closer: str = ""
    """Around each call, where `opener` and `closer` are around a section of several."""
    reasoning_tags = ("<think>", "</think>")
    text_closer = ""
    """What a model writes between an answer and its stop token."""
    stops: tuple[str, ...] = ()
    """Tokens that end a turn, besides those that the model's files and template show."""
    next_role_stops: tuple[str, ...] = ()
    """Stops that do not close the turn but open the next role's."""
    write_call: CallWriter | None = None
    """Needed only for templates that print no calls or no tool list."""

    def parse(self, text: str, tools: Sequence[ToolSchema], in_reasoning: bool) -> ParsedReply:
        cursor, parsed = Cursor(text), ParsedReply(tools)
        start, end = map(re.escape, self.reasoning_tags)
        if cursor.accept(rf"\s*+{start}") or in_reasoning:
            parsed.reasoning = cursor.text_before(end if cursor.find(end) else self.opener)
            parsed.reasoning_is_open = cursor.at_end
            cursor.accept(end)
        self.parse_answer(cursor, parsed)
        ends_as_a_call = self.closer and re.search(rf"(?:{self.closer})\Z", text.rstrip()[-100:])
        if ends_as_a_call and not (parsed.calls or parsed.malformed):  # the opener was left out
            parsed.content, parsed.malformed = [], 1
        return parsed

    def parse_answer(self, cursor: Cursor, parsed: ParsedReply) -> None:
        parsed.content.append(cursor.text_before(self.opener))
        while not cursor.at_end:
            self.parse_block(cursor, parsed)
            parsed.content.append(cursor.text_before(self.opener))

    def parse_block(self, cursor: Cursor, parsed: ParsedReply) -> None:
        try:
            parsed.calls.append(self.parse_call(cursor, parsed.tools))
        except MalformedCall:
            parsed.malformed += 1
            self.skip_call(cursor)

    def parse_call(self, cursor: Cursor, tools: Sequence[ToolSchema]) -> ToolCall:
        cursor.expect(self.call_opener or self.opener)
        call = self.parse_body(cursor, tools)
        cursor.expect(rf"\s*+{self.call_closer or self.closer}")
        return call

    def parse_body(self, cursor: Cursor, tools: Sequence[ToolSchema]) -> ToolCall:
        """Parses what stands between one tool call's tags, or raises `MalformedCall`."""
        raise NotImplementedError

    def skip_call(self, cursor: Cursor) -> None:
        # With no closer ahead, the call was cut off, and any opener that follows is inside it.
        cursor.text_before(f"{self.closer}|{self.opener}" if cursor.find(self.closer) else r"\Z")
        # A second closer before any opener shows that the first was inside the call.
        while cursor.accept(self.closer) and (following := cursor.find(f"({self.closer})|{self.opener}")):
            if following[1]:
                cursor.position = following.start()


class SectionDialect(Dialect):
    """One opener and closer hold any number of calls, each between tags of its own."""

    section_opener: str

    def __init__(self) -> None:
        self.opener = f"{self.section_opener}|{self.call_opener}"

    def parse_block(self, cursor: Cursor, parsed: ParsedReply) -> None:
        in_section = cursor.accept(rf"{self.section_opener}\s*+")
        super().parse_block(cursor, parsed)
        while not cursor.accept(rf"\s*+(?:{self.closer}|\Z)"):
            # Stray text inside a section is a broken call. After a section left open, it is content.
            if not cursor.sees(rf"\s*+{self.call_opener}") and not (in_section and cursor.find(self.closer)):
                return
            cursor.accept(rf"\s*+(?:{self.section_opener}\s*+)?")
            super().parse_block(cursor, parsed)

    def skip_call(self, cursor: Cursor) -> None:
        ends = f"{self.call_closer}|{self.closer}"
        cursor.text_before(f"{ends}|{self.call_opener}" if cursor.find(ends) else r"\Z")
        cursor.accept(self.call_closer)


class ListDialect(Dialect):
    """One opener holds a list of calls, which have no tags of their own. The closer may be empty."""

    list_start = ""
    separator: str
    list_end = ""

    def parse_block(self, cursor: Cursor, parsed: ParsedReply) -> None:
        cursor.expect(self.opener)
        ending = self.list_end + (rf"\s*+{self.closer}" if self.closer else "")
        try:
            cursor.expect(self.list_start)
            while True:
                call = self.parse_body(cursor, parsed.tools)
                # Without a closer, the ending may be empty, or just the start of a separator.
                is_last = cursor.accept(ending) if self.closer else None
                if not is_last and not cursor.accept(self.separator):
                    is_last = cursor.expect(ending)
                parsed.calls.append(call)
                if is_last:
                    return
        except MalformedCall:  # nothing shows where the next call starts, so the rest counts as one
            parsed.malformed += 1
            self.skip_call(cursor)

    def skip_call(self, cursor: Cursor) -> None:
        if self.closer:
            super().skip_call(cursor)
        else:
            cursor.text_before(self.opener)
