"""Reads the cells of a row that are in OpenAI's form: its messages and its tools."""

import json
from typing import Any

from paceline.envs._shared.arguments import as_list
from paceline.envs._shared.core import Message, ToolSchema, as_messages, medium_in_message
from paceline.envs._shared.formats.base import folded
from paceline.envs._shared.formats.limits import check_nesting

ROLES = ("system", "developer", "user", "assistant", "tool")


def decoded(value: Any) -> Any:
    """A CSV file can hold a list or an object only as JSON text, and many Parquet files do so too."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        found = json.loads(value)
        check_nesting(found)
    except (ValueError, RecursionError):
        return value
    return found


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) and item.get("role") in ROLES for item in value)
    )


def read_messages(name: str, items: list[Any]) -> list[Message]:
    if not is_chat(items):
        raise ValueError(f"{name!r} must be text, or a list of messages with a role and content each")
    if items[-1]["role"] == "assistant":
        raise ValueError(f"{name!r} ends with the assistant's message; move that to the answer's column")
    if not items[-1].get("content"):
        raise ValueError(f"the last message of {name!r} has no content")
    # Parquet gives every message all the keys that any has.
    return [{key: value for key, value in item.items() if value is not None} for item in items]


def medium_in(question: str | list[Any], media_columns: list[str]) -> str | None:
    """An image, audio or video among a prompt's messages or texts, or a tag such as <image> for a column."""
    for item in as_list(question):
        if isinstance(item, dict) and (medium := medium_in_message(item)):
            return medium
        for column in media_columns:
            tag = f"<{folded(column).removesuffix('s')}>"
            if tag in str(item.get("content") if isinstance(item, dict) else item):
                return f"{tag}, which stands for {column!r}"
    return None


def with_system_message(prompt: str | list[Message], text: str) -> list[Message]:
    """Puts `text` before the prompt's own system text, in one message, as many templates take only one."""
    first, *rest = as_messages(prompt)
    own = first.get("content")
    if first["role"] != "system" or not isinstance(own, str):
        return [{"role": "system", "content": text}, first, *rest]
    return [first | {"content": own if own == text else f"{text}\n\n{own}"}, *rest]


def with_text_at_the_end(prompt: str | list[Message], text: str) -> str | list[Message]:
    if isinstance(prompt, str):
        return f"{prompt}\n{text}"
    *earlier, last = prompt
    own = last["content"]
    content = [*own, {"type": "text", "text": f"\n{text}"}] if isinstance(own, list) else f"{own}\n{text}"
    return [*earlier, last | {"content": content}]


def are_tools(value: Any) -> bool:
    """Whether a cell is meant as tools. A column of that name may also just hold their names."""
    if isinstance(value, str):
        return value.lstrip("[ \n").startswith(("{", '"{'))
    return isinstance(value, dict) or (isinstance(value, list) and any(map(are_tools, value)))


def read_tools(name: str, value: Any) -> list[ToolSchema]:
    tools = []
    for tool in map(decoded, as_list(decoded(value))):
        tool = _without_nulls(tool) if isinstance(tool, dict) else {}
        function = tool.get("function") or {key: item for key, item in tool.items() if key != "type"}
        is_function = isinstance(function, dict) and tool.get("type", "function") == "function"
        if not (is_function and isinstance(function.get("name"), str)):
            raise ValueError(
                f"{name!r} must be a list of tools in OpenAI's form, each a function with a name; "
                'to show the model none, set args.tools_column = ""'
            )
        if "input_schema" in function:  # Anthropic's name for them
            function["parameters"] = function.pop("input_schema")
        if "parameters" in function:
            function["parameters"] = decoded(function["parameters"])
            if not isinstance(function["parameters"], dict):
                raise ValueError(f"the parameters of {function['name']!r} in {name!r} must be a JSON schema")
        tools.append({"type": "function", "function": function})
    return tools


def _without_nulls(value: Any) -> Any:
    """Parquet gives every tool the parameters of all the others, as nulls."""
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if item is not None or key in ("default", "const")}
    return {key: _without_nulls(item) for key, item in kept.items()}
