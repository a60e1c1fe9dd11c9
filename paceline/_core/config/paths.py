"""Makes every path in a tree absolute, from the folder of the file that set it."""

import errno
import os
from dataclasses import replace
from pathlib import Path

from paceline._core.config.tree import ConfigError, Key, Node, dotted

CODE_ARGS = ("agent", "sandbox", "scorer")
"""In any env, the arguments that may name code, as "file.py:name" or "package.module:name"."""


def anchor_paths(node: Node, key: Key = ()) -> Node:
    if node.is_table:
        anchored = {name: anchor_paths(child, (*key, name)) for name, child in node.value.items()}
        return replace(node, value=anchored)
    folder = node.source.folder
    try:
        if isinstance(node.value, str) and node.value:
            return replace(node, value=_anchored(key, node.value, folder))
        if isinstance(node.value, list):
            items = [_anchored(key, each, folder) if isinstance(each, str) else each for each in node.value]
            return replace(node, value=items)
        return node
    except UnicodeError:
        problem = "the whole path and the locale must be UTF-8; try LC_ALL=C.UTF-8"
    except OSError as error:
        problem = error.strerror or str(error)
    except (RuntimeError, ValueError) as error:  # an unknown user after a ~, or a null character
        problem = str(error)
    raise ConfigError(f"{node.source.name}: {dotted(key)}: cannot be used as a path: {problem}")


def _anchored(key: Key, text: str, folder: Path) -> str:
    match key:
        case ("run", "dir"):
            return _absolute(text, folder)
        case ("model", "name") | ("train", "envs", _, "teacher", "model"):
            cannot_be_hub_name = text.startswith((".", "~", "/")) or text.count("/") > 1
            return _absolute(text, folder) if cannot_be_hub_name or (folder / text).is_dir() else text
        case ("inference", "vllm", "command") if "/" in text:
            return _absolute(text, folder)
        case (
            (_, "envs", _, "env" | "curriculum")
            | ("renderer", "dialect")
            | ("trainer", "loss", "name")
            | ("train", "advantage", "function")
        ):
            return _absolute_reference(text, folder)
        case (_, "envs", _, "args", name) if name in CODE_ARGS:
            return _absolute_reference(text, folder)
        case (_, "envs", _, "args", *_, name) if name == "path" or name.endswith("_path"):
            return text if "://" in text else _absolute(text, folder)
    return text


def _absolute_reference(text: str, folder: Path) -> str:
    file, _, name = text.rpartition(":")
    return f"{_absolute(file, folder)}:{name}" if file.endswith(".py") else text


def _absolute(text: str, folder: Path) -> str:
    path = os.path.normpath(folder.resolve() / Path(text).expanduser())
    path.encode()  # it must fit in a TOML file
    try:
        Path(path).lstat()
    except OSError as error:  # a missing file is reported by whatever reads it
        if error.errno == errno.ENAMETOOLONG:
            raise
    return path
