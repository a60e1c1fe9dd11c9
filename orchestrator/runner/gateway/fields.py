"""Reads a request's body. A field is honoured, known to be harmless, or refused by name."""

import json
import math
from collections.abc import Mapping, Set
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from orchestrator.runner.gateway.errors import ApiError, unsupported
from paceline._core.config.schema import AtLeastZero, Share
from paceline._core.config.tree import suggestion
from paceline._core.sizes import check_size

Json = dict[str, Any]
T = TypeVar("T")
StopString = Annotated[str, Meta(max_length=256)]
StopStrings = Annotated[list[StopString], Meta(max_length=16)]

_NEUTRAL_SAMPLING = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0}
_SAMPLING = {"temperature", "top_p", "top_k", "seed", *_NEUTRAL_SAMPLING}
_HINTS = {
    *("user", "metadata", "service_tier", "safety_identifier", "priority", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_salt"),
}


class Body(msgspec.Struct, kw_only=True):
    """The fields that every API takes."""

    model: str | None = None
    stream: bool = False
    session_id: Annotated[str, Meta(max_length=256)] | None = None
    temperature: AtLeastZero | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    seed: int | None = None


def read_fields(
    body: bytes, session_header: str | None, template_args: Mapping[str, Any], *, sampling_is_fixed: bool
) -> Json:
    """Parse the body, and deal with the fields that mean the same in every API."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    try:
        check_size(fields, "The body", math.inf)  # its size has a limit in the config
    except ValueError as error:
        raise ApiError(f"{error}.") from None
    ignored = _HINTS | (_SAMPLING if sampling_is_fixed else set())
    fields = {name: value for name, value in fields.items() if value is not None and name not in ignored}
    if session_header and fields.setdefault("session_id", session_header) != session_header:
        raise ApiError("session_id and the X-Session-ID header differ.", param="session_id")
    if fields.get("temperature") == math.inf:
        raise ApiError("temperature must be finite.", param="temperature")
    _check_template_args(fields.pop("chat_template_kwargs", {}), template_args)
    for name, neutral in _NEUTRAL_SAMPLING.items():
        _require(name, fields.pop(name, neutral), (neutral,))
    return fields


B = TypeVar("B", bound=Body)


def read_body(fields: Json, kind: type[B], hints: Set[str], only: Mapping[str, tuple[Any, ...]]) -> B:
    """`hints` are ignored. A field in `only` may have just the values that are listed for it."""
    for name, value in fields.items():
        if name in only:
            _require(name, value, only[name])
        elif name not in hints and name not in kind.__struct_fields__:
            hint = suggestion(name[:100], kind.__struct_fields__) or "."
            raise unsupported(f"The field {name!r:.100} is not supported{hint}", name)
    return convert(fields, kind)


def convert(value: object, kind: type[T], where: str = "") -> T:
    try:
        return msgspec.convert(value, kind)
    except ValueError as error:
        problem = str(error).replace("`$.", "`")
        raise ApiError(f"{where}: {problem}" if where else problem) from None


def _require(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        remedy = f"leave it out or set it to {json.dumps(allowed[0])}" if allowed else "leave it out"
        raise unsupported(f"{name} = {json.dumps(value)[:100]} cannot be honoured: {remedy}.", name)


def _check_template_args(asked: Any, fixed: Mapping[str, Any]) -> None:
    if not isinstance(asked, dict) or any(name not in fixed or fixed[name] != asked[name] for name in asked):
        message = (
            "chat_template_kwargs cannot differ from the config's renderer.template_args: set them there."
        )
        raise unsupported(message, "chat_template_kwargs")
