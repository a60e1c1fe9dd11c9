"""Writes config-keys.md from the config's schema. Run `make docs` after a change to that."""

import ast
import inspect
import itertools
from pathlib import Path

import msgspec

from paceline._core.config import schema
from paceline._core.config.typecheck import schema_keys

PAGE = Path(__file__).with_name("config-keys.md")
_OPENING = """# Config keys

<!-- `make docs` writes this page from paceline/_core/config/schema.py. -->

[Config](config.md) says how files are read and merged. `NAME` is your name for an env.
"""


def page() -> str:
    meanings, sections = _docstrings(), {}
    for key, field, table in schema_keys():
        owner = next(each for each in table.__mro__ if field.name in inspect.get_annotations(each))
        meaning, _, default = meanings[owner.__name__, field.name].partition(" Default: ")
        section, name = _place(key)
        sections.setdefault(section, {})[name] = f"| `{name}` | {default or _default(field)} | {meaning} |\n"
    heading = "\n## {}\n\n| Key | Default | Meaning |\n|---|---|---|\n".format
    return _OPENING + "".join(heading(name) + "".join(rows.values()) for name, rows in sections.items())


def _place(key: tuple[str, ...]) -> tuple[str, str]:
    """The section that lists a key, and its name there."""
    if key[1] != "envs":
        return f"[{key[0]}]", ".".join(key)
    if key[3] in schema.EnvConfig.__struct_fields__:
        return "[train.envs.NAME] and [eval.envs.NAME]", ".".join(key[3:])
    return f"[{key[0]}.envs.NAME] only", ".".join(key[3:])


def _default(field: msgspec.structs.FieldInfo) -> str:
    if field.required:
        return "required"
    value = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    return (
        "none" if value is None else f"`{msgspec.json.format(msgspec.json.encode(value), indent=0).decode()}`"
    )


def _docstrings() -> dict[tuple[str, str], str]:
    """By class and field. Python does not keep them, so they are read from the source."""
    found = {}
    for table in ast.parse(inspect.getsource(schema)).body:
        for field, after in itertools.pairwise(table.body if isinstance(table, ast.ClassDef) else ()):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[table.name, field.target.id] = " ".join(after.value.value.split())
    return found


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
