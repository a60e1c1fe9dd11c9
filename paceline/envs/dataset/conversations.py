"""Reads rows that hold the assistant's replies too: OpenAI messages, ShareGPT, or prompt and completion."""

import json
from typing import Any

from paceline.envs._shared.arguments import as_list
from paceline.envs._shared.core import Message, as_messages
from paceline.envs._shared.formats.base import Row
from paceline.envs.dataset.cells import as_text, cell, filled, is_empty
from paceline.envs.dataset.chat import ROLES, decoded, is_chat

COLUMNS = ("messages", "conversations", "conversation")
COMPLETION = "completion"

_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
    "system": "system",
}


def conversation_column(row: Row, named: str | None) -> str | None:
    """The column that holds a conversation through the assistant's last reply, if the row has one."""
    for name in [named] if named else (*COLUMNS, "prompt"):
        items = decoded(cell(row, name))
        if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
            continue
        is_sharegpt = any(str(item.get("from")).lower() in _SHAREGPT_ROLES for item in items)
        if is_sharegpt or items[-1].get("role") == "assistant":
            return name
    return None


def read_conversation(row: Row, name: str) -> list[Message]:
    """What follows the last reply is left out, as nothing could learn from it."""
    messages = _messages(name, decoded(filled(row, name)))
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    if len(messages) < 2:
        raise ValueError(f"{name!r} needs a prompt, and then a message of the assistant's")
    return messages


def with_completion(prompt: str | list[Message], row: Row, name: str) -> list[Message]:
    """Only the completion takes the loss, even if the prompt has replies too."""
    earlier = [each | {"weight": 0} if each["role"] == "assistant" else each for each in as_messages(prompt)]
    value = filled(row, name)
    if is_chat(found := decoded(value)) or is_chat(found := [found]):
        return earlier + _messages(name, found)
    if isinstance(value, list):
        raise ValueError(f"{name!r} is a list, and SFT needs one reply; name its column in args.completion")
    return [*earlier, {"role": "assistant", "content": as_text(name, value)}]


def text_of_reply(message: Message) -> str:
    """Without its reasoning."""
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "".join(str(part.get("text") or "") for part in as_list(content) if isinstance(part, dict))
    return content.rpartition("</think>")[2].strip()


def calls_of_reply(message: Message) -> list[tuple[Any, Any]]:
    """The name and arguments of each."""
    functions = [call.get("function") or call for call in message.get("tool_calls") or ()]
    return [(each.get("name"), decoded(each.get("arguments") or {})) for each in functions]


def _messages(name: str, items: Any) -> list[Message]:
    if isinstance(items, list) and all(isinstance(item, dict) and "from" in item for item in items):
        items = _from_sharegpt(name, items)
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise ValueError(f"{name!r} must be a list of messages, each with a role and content")
    for index, item in enumerate(items):
        if not is_chat([item]):
            raise ValueError(f"{name}[{index}] has the role {item.get('role')!r}, none of {', '.join(ROLES)}")
        if item["role"] == "assistant" and item.get("content") is None and is_empty(item.get("tool_calls")):
            raise ValueError(f"{name}[{index}] is the assistant's, but has neither content nor tool calls")
    return [_without_gaps(item) for item in items]


def _without_gaps(message: Message) -> Message:
    """Parquet gives every message all the keys that any has, and every call all the arguments."""
    kept = {key: value for key, value in message.items() if value is not None}
    if calls := decoded(kept.get("tool_calls")):
        if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
            raise ValueError("a message's tool_calls must be a list of calls")
        kept["tool_calls"] = _without_null_keys(calls) if calls is kept["tool_calls"] else calls
    if kept.get("weight", 1) not in (0, 1):
        raise ValueError(f"a message's weight must be 0 or 1, not {kept['weight']!r:.60}")
    return kept


def _without_null_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_null_keys(item) for key, item in value.items() if item is not None}
    return list(map(_without_null_keys, value)) if isinstance(value, list) else value


def _from_sharegpt(name: str, items: list[dict[str, Any]]) -> list[Message]:
    messages: list[Message] = []
    unanswered: list[str] = []
    for index, item in enumerate(items):
        speaker, value = str(item["from"]).lower(), item.get("value")
        if speaker not in _SHAREGPT_ROLES:
            raise ValueError(f"{name}[{index}] is from {speaker!r}, none of {', '.join(_SHAREGPT_ROLES)}")
        if value is None:
            raise ValueError(f'{name}[{index}] has no "value"')
        message: Message = {"role": _SHAREGPT_ROLES[speaker], "content": value, "weight": item.get("weight")}
        if speaker == "function_call":
            calls = _sharegpt_calls(f"{name}[{index}]", value, index)
            # As text again, since a null in JSON text is meant.
            message |= {"content": "", "tool_calls": json.dumps(calls) if isinstance(value, str) else calls}
            unanswered = [call["id"] for call in calls]
        elif message["role"] == "tool":
            message["content"] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            message["tool_call_id"] = unanswered.pop(0) if unanswered else None
        messages.append(message)
    return messages


def _sharegpt_calls(place: str, value: Any, index: int) -> list[dict[str, Any]]:
    functions = as_list(decoded(value))
    if is_empty(functions) or not all(isinstance(each, dict) and "name" in each for each in functions):
        raise ValueError(f'{place} must hold a call as JSON: {{"name": ..., "arguments": ...}}')
    return [
        {"id": f"call_{index}_{number}", "type": "function", "function": function}
        for number, function in enumerate(functions)
    ]
