"""What the model answered, in the form that envs see."""

import json
from typing import Any, Literal

import msgspec

Message = dict[str, Any]
"""One chat message in OpenAI's form."""

ToolSchema = dict[str, Any]
"""One tool in OpenAI's form: `{"type": "function", "function": {...}}`."""

MALFORMED_NOTICE = "A tool call in your last reply could not be read. Write it again in the required format."


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


class ToolCall(msgspec.Struct, frozen=True):
    id: str
    name: str
    arguments: dict[str, Any]


class Reply(msgspec.Struct, frozen=True, kw_only=True):
    """The model's parsed answer in one turn."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    malformed: int = 0
    """How many tool calls were cut off or unreadable. They are in neither `content` nor `tool_calls`."""
    finish: Literal["stop", "length"] = "stop"
    stop_string: str | None = None
    """The stop string that ended it. It was sampled, but is not in `content`."""

    @property
    def message(self) -> Message:
        """This reply as an assistant message, to append to the history."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [_in_openai_form(call) for call in self.tool_calls]
        return message


def _in_openai_form(call: ToolCall) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
