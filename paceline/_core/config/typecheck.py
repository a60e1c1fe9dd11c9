"""Checks a tree against the schema. msgspec alone stops at the first problem and cannot name the file."""

import math
import re
import types
import typing
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec.structs import FieldInfo

from paceline._core.config.schema import Config, EnvConfig, EvalEnvConfig, Table, TrainEnvConfig
from paceline._core.config.tree import MAX_PROBLEMS, ConfigError, Key, Node, dotted, suggestion

_ENV_KEYS = {*TrainEnvConfig.__struct_fields__, *EvalEnvConfig.__struct_fields__}
_INT64 = range(-(2**63), 2**63)


def typed_config(root: Node) -> Config:
    checker = _Checker(root)
    plain = checker.value(root, Config, ())
    if checker.problems:
        raise ConfigError("\n".join(checker.problems))
    return msgspec.convert(plain, Config)


def schema_keys(table: type[Table] = Config, key: Key = ()) -> Iterator[tuple[Key, FieldInfo, type[Table]]]:
    """Every key of the schema that is not itself a table, with `*` for the names of envs; and its table."""
    for field in msgspec.structs.fields(table):
        if _is_table(inner := _without_none(field.type)):
            yield from schema_keys(inner, (*key, field.name))
        elif entry := _named_tables(field.type):
            yield from schema_keys(entry, (*key, field.name, "*"))
        else:
            yield (*key, field.name), field, table


class _Checker:
    def __init__(self, root: Node) -> None:
        self._root = root
        self.problems: list[str] = []

    def value(self, node: Node, kind: Any, key: Key) -> Any:
        entry, table = _named_tables(kind), _without_none(kind)
        if not (entry or _is_table(table)):
            return self._leaf(node, kind, key)
        if not node.is_table:
            return self._report(key, f"expected a table, got {node.value!r}")
        if entry:
            return {name: self.value(child, entry, (*key, name)) for name, child in node.value.items()}
        return self._table(node, table, key)

    def _table(self, node: Node, table: type[Table], key: Key) -> dict[str, Any]:
        fields = {field.name: field for field in msgspec.structs.fields(table)}
        plain = {}
        for name, child in node.value.items():
            if name in fields:
                plain[name] = self.value(child, fields[name].type, (*key, name))
            elif name == "copy":
                self._report((*key, name), f"expected a table's name, got {child.plain()!r}")
            # A copy between splits brings `weight` or `repeats` along, which mean nothing on the other side.
            elif not (child.copied and issubclass(table, EnvConfig) and name in _ENV_KEYS):
                self._report((*key, name), "unknown key" + _hint(name, fields))
        for name, field in fields.items():
            if field.required and name not in plain:
                self._report((*key, name), "is required")
        return plain

    def _leaf(self, node: Node, kind: Any, key: Key) -> Any:
        value = node.plain()
        if isinstance(value, float) and not math.isfinite(value):
            return self._report(key, f"expected a finite number, got {value}")
        if isinstance(value, int) and value not in _INT64 and key != ("run", "seed"):
            return self._report(key, f"expected a number that fits in 64 bits, got {value}")
        try:
            msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            if typing.get_origin(kind) is Literal:
                choices = typing.get_args(kind)
                text = f"expected one of {', '.join(choices)}; got {value!r}{suggestion(str(value), choices)}"
            else:
                wanted = re.sub(r", got `.*?`| \| null|`", "", str(error)).replace("object", "table")
                text = f"{wanted[0].lower()}{wanted[1:]}, got {value!r}"
            self._report(key, text)
        return value

    def _report(self, key: Key, text: str) -> None:
        self.problems.append(self._root.problem(key, text))
        if len(self.problems) > MAX_PROBLEMS:
            raise ConfigError("\n".join(self.problems))


def _hint(name: str, siblings: dict[str, Any]) -> str:
    if near := suggestion(name, siblings):
        return near
    if elsewhere := [dotted(key) for key, *_ in schema_keys() if key[-1] == name]:
        return f"; did you mean {' or '.join(elsewhere)}?"
    return f"; the keys here are {', '.join(siblings)}"


def _is_table(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Table)


def _without_none(kind: Any) -> Any:
    """`T`, if `kind` is `T | None`."""
    return typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind


def _named_tables(kind: Any) -> type[Table] | None:
    """`T`, if `kind` is `dict[str, T]` and `T` is a table."""
    if typing.get_origin(kind) is dict and _is_table(entry := typing.get_args(kind)[1]):
        return entry
    return None
