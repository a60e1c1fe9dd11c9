"""A chat completion as servers send it, and the reply that it holds."""

import uuid
from typing import Any

import msgspec

from paceline._core.reply import Reply, ToolCall
from paceline._core.sizes import check_size


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _Call(msgspec.Struct):
    function: _Function = msgspec.field(default_factory=_Function)
    id: str | None = None


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None
    stop_reason: Any = None
    """vLLM and Paceline's own gateway send the stop string here."""
    malformed_tool_calls: int = 0
    """Only Paceline's own gateway sends this. Those calls come last, as stand-ins."""


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Completion(msgspec.Struct):
    choices: list[_Choice]
    usage: Usage | None = None

    @property
    def reply(self) -> Reply:
        choice = self.choices[0]
        message = choice.message
        calls = [_read_call(call) for call in message.tool_calls or ()]
        if choice.malformed_tool_calls > 0:
            calls[-choice.malformed_tool_calls :] = [None] * min(len(calls), choice.malformed_tool_calls)
        if choice.finish_reason == "tool_calls" and not calls:
            calls = [None]
        return Reply(
            content=(message.content or "").strip(),
            reasoning=(message.reasoning_content or message.reasoning or "").strip(),
            tool_calls=[call for call in calls if call],
            malformed=calls.count(None),
            finish="length" if choice.finish_reason == "length" else "stop",
            stop_string=choice.stop_reason if isinstance(choice.stop_reason, str) else None,
        )


def _read_call(call: _Call) -> ToolCall | None:
    arguments = call.function.arguments or {}
    try:
        arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
        check_size(arguments, "a call")
    except (ValueError, RecursionError):
        return None
    if not (call.function.name and isinstance(arguments, dict)):
        return None
    return ToolCall(call.id or uuid.uuid4().hex[:9], call.function.name, arguments)
