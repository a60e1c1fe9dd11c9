"""Reads config files and `--set` arguments into trees."""

import datetime
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from paceline._core.config.limits import PastLimit, parse_toml, read_limited
from paceline._core.config.tree import ConfigError, Key, Node, Source, suggestion

_PACKAGE = Path(__file__).parents[2]
# A wheel has the shipped configs inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def read_file(name: str) -> Node:
    try:
        path = _locate(name)
        table = parse_toml(read_limited(path))
    except PastLimit as error:
        raise ConfigError(f"{name}: {error}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name}: line {line} is not UTF-8; save the file as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"{name}: {error.strerror}") from None
    except tomli.TOMLDecodeError as error:
        raise ConfigError(f"{name}: not valid TOML: {error}") from None
    return Node.of(table, Source(name, path.absolute().parent))


def is_config(name: str) -> bool:
    """Whether this is a file, or a shipped config's name. The latter wins over a folder of that name."""
    try:
        return bool(_locate(name))
    except (ConfigError, OSError):
        return False


def read_settings(settings: Mapping[str, Any]) -> Node:
    """Reads Python's values: tables as dicts, or under dotted keys. Paths are from the current folder."""
    source = Source("settings", Path.cwd())
    tree = Node.of({}, source)
    for text, value in settings.items():
        if not (isinstance(text, str) and (key := parse_key(text))):
            raise ConfigError(f"settings: {text!r} is not a key, such as trainer.lr")
        try:
            value = parse_toml(tomli_w.dumps({"value": _as_builtins(value)}))["value"]
        except (TypeError, ValueError, RecursionError, PastLimit) as error:
            raise ConfigError(f"settings: {text}: a config cannot hold this value: {error}") from None
        for name in reversed(key):
            value = {name: value}
        tree = tree.under(Node.of(value, source))
    return tree


def _as_builtins(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_builtins(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_builtins(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value  # a sweep's numbers often come from NumPy


def read_assignment(assignment: str) -> Node:
    """Parses `key=value`. A value that is not TOML is a string, so that shells need no quotes."""
    key_text, equals, value_text = _as_typed(assignment).partition("=")
    key = parse_key(key_text)
    if not equals or not key:
        raise ConfigError(f"--set {assignment}: expected key=value, such as trainer.lr=1e-5")
    value: Any
    try:
        (value,) = parse_toml(f"value = {value_text}").values()
    except PastLimit as error:
        raise ConfigError(f"--set {key_text}: {error}") from None
    except ValueError as error:
        if value_text.lstrip().startswith(("[", "{")):
            raise ConfigError(f"--set {assignment}: not valid TOML (strings need quotes): {error}") from None
        value = {"True": True, "False": False}.get(value_text.strip(), value_text.strip())
    if isinstance(value, datetime.time) and key == ("slurm", "time"):  # 12:00:00 is a length of time there
        value = value_text.strip()
    for name in reversed(key):
        value = {name: value}
    return Node.of(value, Source("--set", Path.cwd()))


def parse_key(text: str) -> Key | None:
    """A dotted key as TOML spells it, quotes included."""
    try:
        table: Any = parse_toml(f"{text} = 0")
    except (tomli.TOMLDecodeError, PastLimit):
        return None
    key: list[str] = []
    while isinstance(table, dict) and len(table) == 1:
        ((name, table),) = table.items()
        key.append(name)
    return tuple(key) if table == 0 else None


def _as_typed(assignment: str) -> str:
    """Decodes an argument as UTF-8. Under an ASCII locale, Python leaves its bytes as surrogates."""
    try:
        return assignment.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise ConfigError(f"--set {assignment!a}: this is not UTF-8") from None


def _folder_hint(folder: Path) -> str:
    if (folder / "resolved.toml").is_file():
        return f"; that run's config is {folder / 'resolved.toml'}"
    return "" if (folder / "config.json").is_file() else ", and has neither a run nor a model in it"


def _locate(name: str) -> Path:
    path = Path(os.path.expanduser(name))  # noqa: PTH111, as pathlib's raises for an unknown user
    if path.exists() and not path.is_dir():
        return path
    shipped = {file.stem: file for file in _SHIPPED.glob("*.toml")}
    if name in shipped:
        return shipped[name]
    if path.is_dir():
        raise ConfigError(f"{name}: is a folder, not a config file{_folder_hint(path)}")
    if path.stem in shipped and path.parent.name == "configs":
        raise ConfigError(f"{name}: no such file; to use the shipped config, name it as just {path.stem}")
    neighbours = [str(file) for file in path.parent.glob("*.toml")]
    raise ConfigError(f"{name}: no such file{suggestion(name, [*neighbours, *shipped])}")
