"""Tools as plain typed functions: their schemas, and calling them with a model's arguments."""

import functools
import inspect
import json
import re
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from paceline.hooks import call_hook
from paceline.reply import ToolCall, ToolSchema

if TYPE_CHECKING:
    from paceline.episode import Episode

Tool = Callable[..., Any]

_EPISODE_PARAMETER = "episode"
_SECTION = re.compile(r"^(Args|Arguments|Parameters|Returns|Raises):\s*$", re.MULTILINE)
_ARGUMENT = re.compile(r"^(\w+)(?: \(.*?\))?:(.*(?:\n[ \t]+.*)*)", re.MULTILINE)


class ToolError(Exception):
    """Raise this from a tool to show its message to the model. Any other exception fails the episode."""


@dataclass(frozen=True)
class _Signature:
    schema: ToolSchema
    arguments: type[msgspec.Struct]
    takes_episode: bool


def tool_schemas(tools: Sequence[Tool | ToolSchema]) -> list[ToolSchema]:
    return [_signature(tool).schema if callable(tool) else tool for tool in tools]


async def call_tool(tools: Sequence[Tool], call: ToolCall, episode: "Episode") -> str:
    """The text to show the model. Its own mistakes come back as text too, so that it can mend them."""
    by_name = {tool.__name__: tool for tool in tools}
    if call.name not in by_name:
        return f"Error: there is no tool named {call.name!r}. The tools are: {', '.join(by_name)}."
    tool = by_name[call.name]
    signature = _signature(tool)
    try:
        arguments = msgspec.structs.asdict(msgspec.convert(call.arguments, signature.arguments, strict=False))
    except msgspec.ValidationError as error:
        return f"Error: bad arguments for {call.name}: {error}"
    if signature.takes_episode:
        arguments[_EPISODE_PARAMETER] = episode
    try:
        result = await call_hook(tool, **arguments)
    except ToolError as error:
        return f"Error: {error}"
    if isinstance(result, str):
        return result
    return json.dumps(msgspec.to_builtins(result, enc_hook=str), ensure_ascii=False)


@functools.lru_cache(maxsize=1024)
def _signature(tool: Tool) -> _Signature:
    parameters = inspect.signature(tool).parameters
    hints = typing.get_type_hints(tool, localns={"Episode": Any}, include_extras=True)
    fields: list[Any] = []
    for name, parameter in parameters.items():
        if name == _EPISODE_PARAMETER:
            continue
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"tool {tool.__name__}: {parameter} cannot be passed by name")
        if name not in hints:
            raise TypeError(f"tool {tool.__name__}: parameter {name} needs a type annotation")
        default = () if parameter.default is parameter.empty else (parameter.default,)
        fields.append((name, hints[name], *default))
    arguments = msgspec.defstruct("_Arguments", fields, kw_only=True, forbid_unknown_fields=True)
    description, notes = _read_docstring(inspect.getdoc(tool) or "")
    function = {"name": tool.__name__, "description": description, "parameters": _schema(arguments, notes)}
    return _Signature({"type": "function", "function": function}, arguments, _EPISODE_PARAMETER in parameters)


def _schema(arguments: type[msgspec.Struct], notes: dict[str, str]) -> dict[str, Any]:
    definitions = msgspec.json.schema(arguments)["$defs"]
    whole = definitions.pop("_Arguments")
    properties = _self_contained(whole["properties"], definitions, ())
    for name in notes.keys() & properties.keys():
        properties[name].setdefault("description", notes[name])
    return {"type": "object", "properties": properties, "required": whole["required"]}


def _self_contained(schema: Any, definitions: dict[str, Any], inside: tuple[str, ...]) -> Any:
    """Inlines references and gives enums a type, since chat templates print no more than `type`."""
    if isinstance(schema, list):
        return [_self_contained(item, definitions, inside) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name in inside:
            return {"type": "object"}
        merged = {**definitions[name], **schema}
        plain = {key: value for key, value in merged.items() if key not in ("$ref", "title")}
        return _self_contained(plain, definitions, (*inside, name))
    if isinstance(schema.get("enum"), list) and "type" not in schema:
        kinds = {type(value) for value in schema["enum"]}
        if kinds in ({str}, {int}):
            return {"type": "string" if kinds == {str} else "integer", **schema}
    return {key: _self_contained(value, definitions, inside) for key, value in schema.items()}


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The summary, and what a Google-style `Args:` section says of each parameter."""
    summary, *rest = _SECTION.split(docstring)
    notes = {}
    for title, body in zip(rest[::2], rest[1::2], strict=True):
        if title not in ("Returns", "Raises"):
            for name, note in _ARGUMENT.findall(inspect.cleandoc(body)):
                notes[name] = " ".join(note.split())
    return summary.strip(), notes
