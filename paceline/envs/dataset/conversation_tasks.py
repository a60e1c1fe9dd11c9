"""Turns rows of whole conversations into tasks. Outside SFT, the last reply is the expected answer."""

from typing import Any

from paceline import Task
from paceline.envs._shared.core import Message, ToolSchema
from paceline.envs._shared.formats.base import DataError, Row, Rows, folded
from paceline.envs._shared.splits import Pool, as_fingerprints, fingerprint
from paceline.envs.dataset.cells import cell, is_empty
from paceline.envs.dataset.chat import are_tools, medium_in, read_tools, with_system_message
from paceline.envs.dataset.columns import Columns
from paceline.envs.dataset.conversations import read_conversation, text_of_reply
from paceline.envs.dataset.known_columns import known_columns
from paceline.envs.dataset.row_task import RowTask


class ConversationTasks:
    """Makes the tasks of one source."""

    def __init__(self, rows: Rows, label: str, columns: Columns, column: str) -> None:
        self._rows, self._label, self._columns, self._column = rows, label, columns, column

    def pool(self) -> Pool:
        """Reads every row once, so that a bad one stops the start."""
        columns, prints = self._columns, bytearray()
        named = [("id", columns.id), ("tools_column", columns.tools)]
        for argument, name in (*named, *(("report_by", name) for name in columns.report_by)):
            if name and not any(cell(row, name, ...) is not ... for row in self._rows):
                raise DataError(f"{self._rows.place(0)}: there is no column {name!r} for args.{argument}")
        for index, row in enumerate(self._rows):
            try:
                messages = self._messages(row)
                self._tools(row)
                self._answer(messages[-1])
                if medium := medium_in(messages, []):
                    raise ValueError(f"it holds {medium}, but Paceline trains on text only")
            except ValueError as error:
                raise DataError(f"{self._rows.place(index)}: {error}") from None
            # By the first question, so that no variant of a held-out conversation is trained on.
            first_reply = next(place for place, each in enumerate(messages) if each["role"] == "assistant")
            prints += fingerprint(messages[:first_reply])
        return Pool(self._task, as_fingerprints(prints))

    def _task(self, index: int) -> Task:
        row = self._rows[index]
        messages, own_id = self._messages(row), cell(row, self._columns.id or "id")
        return RowTask(
            id=f"{self._label}-{index + 1}" if is_empty(own_id) else str(own_id),
            prompt=messages[:-1],
            answer=self._answer(messages[-1]),
            info={name: value for name, value in row.items() if folded(name) != folded(self._column)},
            row=row,
            tools=self._tools(row),
            last_reply=messages[-1],
        )

    def _answer(self, reply: Message) -> Any:
        text = text_of_reply(reply)
        return text if reply.get("tool_calls") else self._columns.read_answer(text)

    def _messages(self, row: Row) -> list[Message]:
        messages = read_conversation(row, self._column)
        if own := self._columns.system_prompt:
            return [{"role": "system", "content": own}, *messages[messages[0]["role"] == "system" :]]
        names = known_columns(tuple(row)).system if own is None else []
        texts = [row[name] for name in names if isinstance(row[name], str) and row[name].strip()]
        return with_system_message(messages, texts[0]) if texts else messages

    def _tools(self, row: Row) -> list[ToolSchema]:
        named = self._columns.tools
        names = known_columns(tuple(row)).tools if named is None else [named] if named else []
        cells = {name: cell(row, name) for name in names}
        return [tool for name, value in cells.items() if are_tools(value) for tool in read_tools(name, value)]
