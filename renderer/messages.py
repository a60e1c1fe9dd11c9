"""Checks messages and tools in OpenAI's form, and copies them out of the caller's reach."""

import difflib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from paceline._core.media import TEXT_ONLY, is_filled, medium_in_message
from paceline._core.reply import Message, Reply, ToolCall, ToolSchema
from paceline._core.sizes import check_size
from renderer.errors import RenderError

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_ONLY_FOR_ASSISTANT = ("tool_calls", *REASONING_FIELDS)
_FIELDS = ("role", "content", "name", "tool_call_id", *_ONLY_FOR_ASSISTANT)
# They say what the model should read. Other unknown keys are an agent's or an SDK's own notes.
_UNSUPPORTED = ("function_call", "refusal", "attachments", "documents", "prefix", "partial")
_MAX_KEYS_COMPARED = 20


class ChatMessage(msgspec.Struct, frozen=True):
    role: str
    content: str = ""
    reasoning: str = ""
    reasoning_is_part: bool = False
    """Whether the reasoning is a `thinking` part of the content, and not a field."""
    calls: Sequence[ToolCall] = ()
    call_id: str = ""
    """The call that a tool result answers."""
    name: str = ""

    @classmethod
    def of_reply(cls, reply: Reply) -> "ChatMessage":
        return cls("assistant", reply.content, reply.reasoning, calls=reply.tool_calls)

    def in_openai_form(self) -> Message:
        if self.role == "assistant":
            message = Reply(content=self.content, reasoning=self.reasoning, tool_calls=[*self.calls]).message
        else:
            message = {"role": self.role, "content": self.content}
        optional = {"tool_call_id": self.call_id, "name": self.name}
        return message | {key: text for key, text in optional.items() if text}


def check_history(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise RenderError("messages must be a list of at least one message")


def read_message(message: object, index: int) -> ChatMessage:
    try:
        return _read_message(message)
    except RenderError as error:
        raise RenderError(f"messages[{index}]: {error}") from None


def read_tools(tools: object) -> list[ToolSchema]:
    if tools is None:
        return []
    if not isinstance(tools, list | tuple):
        raise RenderError("tools must be a list")
    copies = _copy_json(tools, "tools")
    for index, tool in enumerate(copies):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RenderError(f'tools[{index}] must be {{"type": "function", "function": {{"name": ...}}}}')
        has_valid_schema = isinstance(function.get("parameters"), dict | None)
        if tool.get("type", "function") != "function" or not has_valid_schema:
            raise RenderError(
                f'tools[{index}] must have the type "function", and a JSON schema as parameters'
            )
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in copies]


def _read_message(message: object) -> ChatMessage:
    if type(message) is dict and len(message) == 2:  # the usual message needs none of the checks below
        given_role, text = message.get("role"), message.get("content")
        if isinstance(text, str) and isinstance(given_role, str) and given_role in _ROLES:
            return ChatMessage(_ROLES[given_role], text)
    if hasattr(message, "model_dump"):  # a message object of the openai SDK
        message = message.model_dump()
    if not isinstance(message, Mapping):
        raise RenderError(f"expected a dict with a role and content, got {type(message).__name__}")
    check_size(message, "it", math.inf, RenderError)  # too much text is a full context, and not an error
    role = _ROLES.get(_text_field(message, "role"))
    if role is None:
        raise RenderError(f"role must be one of {', '.join(_ROLES)}, not {message.get('role')!r:.60}")
    _refuse_unread(message, role)
    content, thinking = _read_content(message.get("content"))
    if thinking and role != "assistant":
        raise RenderError("only an assistant's message can have a thinking part")
    name = _text_field(message, "name")
    if role != "assistant":
        return ChatMessage(role, content, call_id=_text_field(message, "tool_call_id"), name=name)

    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple):
        raise RenderError("tool_calls must be a list")
    reasoning = next(filter(None, (_text_field(message, field) for field in REASONING_FIELDS)), thinking)
    return ChatMessage(role, content, reasoning, bool(thinking), list(map(_read_call, calls)), name=name)


def _refuse_unread(message: Mapping[str, Any], role: str) -> None:
    """Refuses a key whose text the model would never see, though it is meant to."""
    if medium := medium_in_message(message):
        raise RenderError(f"{medium} is not supported: {TEXT_ONLY}")
    filled = [key for key, value in message.items() if isinstance(key, str) and is_filled(value)]
    for key in filled:
        if key in _UNSUPPORTED:
            raise RenderError(f"{key} is not supported")
        if key in _ONLY_FOR_ASSISTANT and role != "assistant":
            raise RenderError(f"only an assistant's message can have {key}")
    if not (unknown := [key for key in filled if key not in _FIELDS][:_MAX_KEYS_COMPARED]):
        return
    for field in ("content", "tool_calls"):
        if field not in message and (typos := difflib.get_close_matches(field, unknown, n=1, cutoff=0.85)):
            raise RenderError(f"{typos[0]!r} is not a field of a message; did you mean {field}?")
    if "content" not in message and role != "assistant":
        raise RenderError(f"it has {unknown[0]!r:.60}, but no content")


def _read_content(content: object) -> tuple[str, str]:
    """The text, and the reasoning that came as `thinking` parts."""
    if content is None or isinstance(content, str):
        return content or "", ""
    if not isinstance(content, list | tuple):
        raise RenderError(f"content must be text or a list of text parts, not {type(content).__name__}")
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    for part in content:
        kind = _text_field(part, "type") if isinstance(part, Mapping) else type(part).__name__
        if kind not in texts:
            raise RenderError(f'content parts must be {{"type": "text", "text": ...}}, not {kind!r:.60}')
        if kind not in part:
            raise RenderError(f'a content part of type "{kind}" needs the key "{kind}"')
        texts[kind].append(_text_field(part, kind))
    return "".join(texts["text"]), "".join(texts["thinking"])


def _read_call(call: object) -> ToolCall:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not function.get("name"):
        raise RenderError('a tool call must be {"id": ..., "function": {"name": ..., "arguments": ...}}')
    name = _text_field(function, "name")
    what = f"the arguments of {name:.60}"
    for key in ("args", "parameters", "input"):
        if function.get(key) and not function.get("arguments"):
            raise RenderError(f'{what} must be under "arguments", not "{key}"')
    arguments = _copy_json(function.get("arguments") or {}, what)
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise RenderError(f"{what} are not JSON: {error}") from None
        check_size(arguments, f"the object with {what}", error=RenderError)
    if not isinstance(arguments, dict):
        raise RenderError(f"{what} must be a JSON object")
    return ToolCall(_text_field(call, "id"), name, arguments)


def _text_field(fields: Mapping[str, Any], key: str) -> str:
    value = fields.get(key)
    if value is not None and not isinstance(value, str):
        raise RenderError(f"{key} must be text, not {type(value).__name__}")
    return value or ""


def _copy_json(value: object, what: str) -> Any:
    check_size(value, what, error=RenderError)
    try:
        return value if isinstance(value, str) else json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise RenderError(f"{what} cannot be written as JSON: {error}") from None
