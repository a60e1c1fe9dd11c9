"""The one form into which every API's request is translated."""

import json
import re
from collections.abc import Sequence
from typing import Any

from orchestrator.runner.gateway.errors import ApiError, unsupported
from orchestrator.runner.gateway.fields import Body, Json
from orchestrator.runner.gateway.unreadable_calls import without_stand_ins
from renderer.messages import check_history, read_message, read_tools
from renderer.tool_choice import AUTO, ToolChoice


class ChatRequest:
    """Messages and tools in the form of chat completions, with what is asked of the reply."""

    def __init__(
        self,
        body: Body,
        messages: list[Any],
        tools: list[Any] | None,
        *,
        token_limit: int | None,
        tool_choice: ToolChoice = AUTO,
        response_format: Json | None = None,
        stop: Sequence[str] = (),
        n: int = 1,
    ) -> None:
        check_history(messages)
        _check_choice(tool_choice, tools)
        instruction = _format_instruction(response_format or {"type": "text"})
        self.body, self.tools, self.token_limit, self.n = body, tools, token_limit, n
        self.messages = without_stand_ins(messages)
        if instruction:
            self.messages = _with_instruction(self.messages, instruction)
        self.wants_json = bool(instruction)
        self.tool_choice = tool_choice if tools else AUTO
        # No reply can hold a lone surrogate, and no worker could be sent one.
        self.stop = [string for string in stop if string and not re.search("[\ud800-\udfff]", string)]


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    """A tool as the other APIs' clients would have written it for chat completions."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


def openai_tool_choice(choice: str | Json, parallel_tool_calls: bool) -> ToolChoice:
    max_calls = None if parallel_tool_calls else 1
    match choice:
        case "none":
            return ToolChoice(max_calls=0)
        case "auto" | "required":
            return ToolChoice(choice == "required", None, max_calls)
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return ToolChoice(True, name, 1)
        case {"type": "allowed_tools", "allowed_tools": dict(allowed)}:
            return openai_tool_choice(allowed | {"type": "allowed_tools"}, parallel_tool_calls)
        case {"type": "allowed_tools", "mode": "required", "tools": [dict(tool)]}:
            return openai_tool_choice(tool, parallel_tool_calls)
        case {"type": "allowed_tools", "mode": str(mode)}:
            return openai_tool_choice(mode, parallel_tool_calls)
    message = f'tool_choice must be "auto", "none", "required" or a function, not {json.dumps(choice):.100}.'
    raise unsupported(message, "tool_choice")


def _check_choice(choice: ToolChoice, tools: list[Any] | None) -> None:
    if not choice.required:
        return
    names = [tool["function"]["name"] for tool in read_tools(tools)]
    if not names or choice.name not in (None, *names):
        wanted = "a tool" if choice.name is None else repr(choice.name)
        raise ApiError(f"tool_choice requires {wanted:.100}, which tools does not have.", param="tool_choice")


def _format_instruction(response_format: Json) -> str:
    """The model is told the format. Holding it to one would change the distribution that the loss assumes."""
    instruction = "Write your final answer as JSON and nothing else."
    match response_format:
        case {"type": "text"}:
            return ""
        case {"type": "json_object"}:
            return instruction
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema",
            "schema": dict(schema),
        }:
            return f"{instruction} It must follow this schema:\n{json.dumps(schema, ensure_ascii=False)}"
    message = 'The response format must have the type "text", "json_object", or "json_schema" with a schema.'
    raise unsupported(message, "response_format")


def _with_instruction(messages: list[Any], instruction: str) -> list[Any]:
    first = read_message(messages[0], 0)
    if first.role != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [{"role": "system", "content": f"{first.content}\n\n{instruction}"}, *messages[1:]]
