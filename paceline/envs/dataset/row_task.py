"""The task that a row becomes."""

from dataclasses import dataclass, field
from typing import Any

from paceline import Task
from paceline.envs._shared.core import Message, ToolSchema, as_messages
from paceline.envs._shared.formats.base import Row
from paceline.envs.dataset.conversations import (
    COLUMNS,
    COMPLETION,
    calls_of_reply,
    conversation_column,
    read_conversation,
    with_completion,
)
from paceline.envs.dataset.options import Options


@dataclass(frozen=True)
class RowTask(Task):
    """A task with the row that it was made of."""

    row: Row = field(default_factory=dict)
    tools: list[ToolSchema] = field(default_factory=list)
    options: Options | None = None
    right_options: list[int] = field(default_factory=list)
    """Indices into `options`."""
    _paceline_earlier: dict[str, Any] = field(default_factory=dict, repr=False)
    """The fields as a release that read no options and system prompts from rows made them.

    Older run folders hold digests of the task with these values, so they must never change.
    """
    last_reply: Message | None = None
    """Of a row that is a whole conversation."""
    completion_column: str | None = None
    """Where the row has the reply that SFT trains on, if not in the answer."""

    def paceline_conversation(self) -> tuple[list[Message], list[ToolSchema]]:
        prompt = as_messages(self.prompt or [])
        if self.last_reply:
            return [*prompt, self.last_reply], self.tools
        if self.completion_column in COLUMNS and conversation_column(self.row, self.completion_column):
            messages = read_conversation(self.row, self.completion_column)
            if prompt[0]["role"] == "system":  # from the config or a column
                messages = [prompt[0], *messages[messages[0]["role"] == "system" :]]
            return messages, self.tools
        if self.completion_column:
            return with_completion(prompt, self.row, self.completion_column), self.tools
        if self.options and self.right_options:  # the answer may be an index, which the prompt never shows
            label = self.options.labels[self.right_options[0]]
            return with_completion(prompt, {COMPLETION: label}, COMPLETION), self.tools
        return prompt, self.tools

    def paceline_identity(self) -> Any:
        """Rows that ask the same are one task, whatever their other columns."""
        return self.prompt, self.tools

    def paceline_extra(self) -> Any:
        if self.last_reply and (calls := calls_of_reply(self.last_reply)):  # an eval expects them
            return self.tools, calls
        return self.tools or None
