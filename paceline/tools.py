"""Calls tools, which are plain typed functions, with a model's arguments."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from paceline._core.errors import ToolError
from paceline._core.hooks import call_hook, refuse_unrun
from paceline._core.media import TEXT_ONLY, is_picture, medium_in_result
from paceline._core.reply import MALFORMED_NOTICE, Message, Reply, ToolCall
from paceline._core.sizes import check_size
from paceline._core.tool_schema import EPISODE_PARAMETER, Tool, signature_of
from paceline._core.tool_watcher import tool_watcher
from paceline.episode import Episode


def tools_by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    """Refuses two tools of one name, since the model could call only one of them."""
    by_name: dict[str, Tool] = {}
    for tool in tools:
        name = signature_of(tool).name
        if by_name.setdefault(name, tool) != tool:
            raise TypeError(f"two tools are named {name}")
    return by_name


async def call_tools(tools: Sequence[Tool], reply: Reply, episode: Episode) -> list[Message]:
    """Runs a reply's tool calls in order, and returns the messages that answer it. Empty if it has none."""
    answers: list[Message] = []
    for call in reply.tool_calls:
        result = await call_tool(tools, call, episode)
        answers.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if watcher := tool_watcher.get():
            watcher(answers[-1])
    if reply.malformed:
        answers.append({"role": "user", "content": MALFORMED_NOTICE})
    return answers


async def call_tool(tools: Sequence[Tool], call: ToolCall, episode: Episode) -> str:
    """Returns the text to show the model. The model's mistakes come back as text too, for it to correct."""
    by_name = tools_by_name(tools)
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
        result = refuse_unrun(await call_hook(tool, **arguments), f"tool {call.name}")
    except ToolError as error:
        return f"Error: {error}"
    if isinstance(result, str):
        return result
    check_size(result, f"the result of tool {call.name}")
    data = msgspec.to_builtins(result, enc_hook=_as_plain_data)
    if medium := medium_in_result(data):
        raise TypeError(f"tool {call.name} returned a part of type {medium}, but {TEXT_ONLY}")
    return json.dumps(data, ensure_ascii=False)


def _as_plain_data(value: Any) -> Any:
    if is_picture(value):
        raise TypeError(f"a tool returned an image, but {TEXT_ONLY}")
    for method in ("model_dump", "tolist"):  # pydantic; numpy and torch
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)
