"""What a runner that joins must have in common with the run: settings, users' code and the tokenizer.

It is read from the config and from files, with nothing imported, so the daemon can work out its own.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from paceline._core.config.limits import shortened
from paceline._core.config.losses import divides_by_std
from paceline._core.config.paths import CODE_ARGS
from paceline._core.config.schema import Config
from paceline._core.config.secrets import masked
from paceline._core.hub import cached_files
from paceline._core.process.user_sources import read_sources, source_file
from paceline._core.tokenizer_files import vocabulary_file

_MAY_DIFFER = ("weight", "weight_schedule", "curriculum", "every", "api_key_env")
_TEMPLATE_FILES = ("tokenizer_config.json", "chat_template.jinja")

Definition = dict[str, str]
"""A value or a digest, by a name that a user would know it by."""


def definition_of(config: Config) -> Definition:
    return dict([*_settings(config), *_code(config), *_tokenizer(config)])


def differences(ours: Definition, theirs: Definition) -> list[str]:
    """A line for each way in which a runner's definition is not the run's."""
    return [
        shortened(f"{name}: {ours.get(name, 'none')} on the runner, {theirs.get(name, 'none')} in the run")
        for name in sorted(ours | theirs)
        if ours.get(name) != theirs.get(name)
    ]


def _settings(config: Config) -> Iterator[tuple[str, str]]:
    train: dict[str, Any] = {"envs": config.train.envs, "sampling": config.train.sampling}
    tree = {
        "model": {"max_length": config.model.max_length},
        "renderer": config.renderer,
        "train": train,
        "eval": {"envs": config.eval.envs},
    }
    if config.train.envs:
        train["advantage"] = msgspec.structs.replace(
            config.train.advantage, divide_by_std=divides_by_std(config)
        )
        tree["trainer"] = {"router_replay": config.trainer.router_replay}
    return _flattened(masked(msgspec.to_builtins(tree)), ())


def _flattened(value: Any, key: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            if name not in _MAY_DIFFER or "args" in key:
                yield from _flattened(item, (*key, name))
    elif value is not None:
        yield ".".join(key), json.dumps(_without_folders(value, key[-1]), sort_keys=True)


def _without_folders(value: Any, name: str) -> Any:
    """Machines may keep the same files in other places."""
    if isinstance(value, list):
        return [_without_folders(item, name) for item in value]
    is_path = name in ("path", "env", "dialect", "function", "model", *CODE_ARGS) or name.endswith("_path")
    return Path(value).name if is_path and isinstance(value, str) and value.startswith("/") else value


def _code(config: Config) -> Iterator[tuple[str, str]]:
    references: dict[str, list[Any]] = {"renderer.dialect": [config.renderer.dialect]}
    if config.train.envs:
        references["train.advantage"] = [config.train.advantage.function]
    for (split, name), env in config.envs().items():
        references[f"{split}.envs.{name}"] = [env.env, *map(env.args.get, CODE_ARGS)]
    for owner, named in references.items():
        files = [source_file(each) for each in named if isinstance(each, str) and ":" in each]
        by_name: dict[str, list[str]] = {}
        for file, source in read_sources(filter(None, files)).items():
            by_name.setdefault(file.name, []).append(source)
        for name, sources in by_name.items():
            yield f"the code of {owner}, in {name}", _digest(ascii(sorted(sources)).encode())


def _tokenizer(config: Config) -> Iterator[tuple[str, str]]:
    if config.samples_for_itself and (model := cached_files(config.model.name)):
        for file in (vocabulary_file(model), *(model / name for name in _TEMPLATE_FILES)):
            if file.is_file():
                yield f"the model's {file.name}", _digest(file.read_bytes())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
