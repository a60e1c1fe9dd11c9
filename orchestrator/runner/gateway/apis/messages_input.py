"""Translates the messages and the tools of Anthropic's Messages API."""

import json
from typing import Literal

import msgspec

from orchestrator.runner.gateway.errors import ApiError, unsupported
from orchestrator.runner.gateway.fields import Json, convert
from orchestrator.runner.gateway.request import function_tool
from paceline._core.media import TEXT_ONLY

# Claude Code opens its system prompt with this line, and changes it at every request.
_BILLING_HEADER = "x-anthropic-billing-header:"


class InputMessage(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Json]


class _Text(msgspec.Struct):
    text: str


class _Thinking(msgspec.Struct):
    thinking: str


class _ToolUse(msgspec.Struct):
    id: str
    name: str
    input: Json


class _ToolResult(msgspec.Struct):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None


class _Tool(msgspec.Struct):
    name: str
    input_schema: Json
    description: str | None = None


def messages_of(system: str | list[Json], given: list[InputMessage]) -> list[Json]:
    instructions = _text(system, "system")
    if instructions.startswith(_BILLING_HEADER):
        instructions = instructions.partition("\n")[2].lstrip("\n")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for index, message in enumerate(given):
        where, blocks = f"messages[{index}]", _blocks(message.content)
        if message.role == "assistant":
            messages.append(_reply(blocks, where))
            continue
        results = [_result(block, where) for block in blocks if block.get("type") == "tool_result"]
        others = [block for block in blocks if block.get("type") != "tool_result"]
        messages += results
        if others or not results:
            messages.append({"role": message.role, "content": _text(others, where)})
    return messages


def tools_of(tools: list[Json]) -> list[Json]:
    functions = []
    for index, given in enumerate(tools):
        if (kind := given.get("type")) not in (None, "custom"):
            message = (
                f"tools[{index}] has the type {kind!r:.60}: only tools with an input_schema are supported."
            )
            raise unsupported(message, "tools")
        tool = convert(given, _Tool, f"tools[{index}]")
        functions.append(function_tool(tool.name, tool.description, tool.input_schema))
    return functions


def _reply(blocks: list[Json], where: str) -> Json:
    thoughts, calls, others = [], [], []
    for block in blocks:
        if block.get("type") == "thinking":
            thoughts.append(convert(block, _Thinking, where).thinking)
        elif block.get("type") == "tool_use":
            use = convert(block, _ToolUse, where)
            function = {"name": use.name, "arguments": json.dumps(use.input, ensure_ascii=False)}
            calls.append({"id": use.id, "type": "function", "function": function})
        else:
            others.append(block)
    optional = {"reasoning_content": "\n\n".join(thoughts), "tool_calls": calls}
    reply: Json = {"role": "assistant", "content": _text(others, where)}
    return reply | {name: value for name, value in optional.items() if value}


def _result(block: Json, where: str) -> Json:
    result = convert(block, _ToolResult, where)
    text = _text(result.content or "", where)
    if result.is_error and "error" not in text.lower():  # templates have no place for the flag
        text = f"Error: {text}"
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(content: str | list[Json], where: str) -> str:
    texts = []
    for block in _blocks(content):
        if (kind := block.get("type")) != "text":
            raise ApiError(f"{where}: a block of type {kind!r:.60} is not supported here: {TEXT_ONLY}")
        texts.append(convert(block, _Text, where).text)
    return "\n\n".join(texts)
