"""Calls tools, which are plain typed functions, with a model's arguments."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from paceline.hooks import call_hook
from paceline.reply import ToolCall, ToolSchema
from paceline.tool_schema import EPISODE_PARAMETER, Tool, signature_of

if TYPE_CHECKING:
    from paceline.episode import Episode


class ToolError(Exception):
    """Raise this from a tool to show its message to the model. Any other exception fails the episode."""


def tool_schemas(tools: Sequence[Tool | ToolSchema]) -> list[ToolSchema]:
    return [signature_of(tool).schema if callable(tool) else tool for tool in tools]


async def call_tool(tools: Sequence[Tool], call: ToolCall, episode: "Episode") -> str:
    """The text to show the model. Its own mistakes come back as text too, so that it can mend them."""
    by_name = {signature_of(tool).name: tool for tool in tools}
    if call.name not in by_name:
        return f"Error: there is no tool named {call.name!r}. The tools are: {', '.join(by_name)}."
    tool = by_name[call.name]
    signature = signature_of(tool)
    try:
        arguments = signature.typed(call.arguments)
    except msgspec.ValidationError as error:
        return f"Error: bad arguments for {call.name}: {error}"
    if signature.takes_episode:
        arguments[EPISODE_PARAMETER] = episode
    try:
        result = await call_hook(tool, **arguments)
    except ToolError as error:
        return f"Error: {error}"
    if isinstance(result, str):
        return result
    return json.dumps(msgspec.to_builtins(result, enc_hook=_as_plain_data), ensure_ascii=False)


def _as_plain_data(value: Any) -> Any:
    for method in ("model_dump", "tolist"):  # pydantic; numpy and torch
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)
