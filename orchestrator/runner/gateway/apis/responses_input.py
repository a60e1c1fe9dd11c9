"""Translates the input items and the tools of OpenAI's Responses API."""

from typing import Literal

import msgspec

from orchestrator.runner.gateway.errors import unsupported
from orchestrator.runner.gateway.fields import Json, convert
from orchestrator.runner.gateway.request import function_tool
from paceline._core.media import TEXT_ONLY

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "text")


class _Part(msgspec.Struct):
    type: str
    text: str | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _Reasoning(msgspec.Struct):
    content: list[_Part] | None = None


class _Call(msgspec.Struct):
    call_id: str
    name: str
    arguments: str


class _Output(msgspec.Struct):
    call_id: str
    output: str | list[_Part]


class _Tool(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


def messages_of(items: list[Json]) -> list[Json]:
    """One reply comes back as several items, which become one message again."""
    messages: list[Json] = []

    def reply_without(*fields: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, fields)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        where = f"input[{index}]"
        match item.get("type") or "message":
            case "message":
                message = convert(item, _Message, where)
                text = _text(message.content, where)
                if message.role == "assistant":
                    reply_without("content")["content"] = text
                else:
                    messages.append({"role": message.role, "content": text})
            case "reasoning":
                text = _text(convert(item, _Reasoning, where).content or "", where)
                reply_without("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
            case "function_call":
                call = convert(item, _Call, where)
                function = {"name": call.name, "arguments": call.arguments}
                reply_without().setdefault("tool_calls", []).append(
                    {"id": call.call_id, "function": function, "type": "function"}
                )
            case "function_call_output":
                result = convert(item, _Output, where)
                text = _text(result.output, where)
                messages.append({"role": "tool", "tool_call_id": result.call_id, "content": text})
            case kind:
                raise unsupported(f"{where}: an item of type {kind!r:.60} is not supported.", "input")
    return messages


def tools_of(tools: list[Json]) -> list[Json]:
    functions = []
    for index, given in enumerate(tools):
        if (kind := given.get("type")) != "function":
            raise unsupported(
                f'tools[{index}] has the type {kind!r:.60}: only "function" is supported.', "tools"
            )
        tool = convert(given, _Tool, f"tools[{index}]")
        functions.append(function_tool(tool.name, tool.description, tool.parameters))
    return functions


def _text(content: str | list[_Part], where: str) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.type not in _TEXT_PARTS or part.text is None:
            raise unsupported(
                f"{where}: a part of type {part.type!r:.60} has no text, but {TEXT_ONLY}", "input"
            )
    return "".join(part.text or "" for part in content)
