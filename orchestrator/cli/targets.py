"""Sorts the arguments of `run`, `eval` and `serve` into configs, and folders of runs and models."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tomli_w

from orchestrator.results.kept import split_reference
from paceline._core.adapter_folder import is_adapter
from paceline._core.config.sources import is_config
from paceline._core.config.tree import ConfigError
from paceline._core.runfolder.layout import RunFolder


@dataclass
class Targets:
    """What a command's arguments name. At most one is not a config."""

    configs: list[str] = field(default_factory=list)
    run: str | None = None
    """RUN_DIR, RUN_DIR@N or RUN_DIR@best."""
    model: str | None = None

    @property
    def names_a_step(self) -> bool:
        return self.run is not None and split_reference(self.run)[1] is not None


def sort_targets(arguments: Sequence[str], on: str | None = None) -> Targets:
    """`on` is the value of `--on`. An argument that is none of the three is reported as a missing config."""
    targets = Targets()
    for text in arguments:
        if is_config(text) or not _take_folder(targets, text):
            targets.configs.append(text)
    if on is not None and not _take_folder(targets, on):
        raise ConfigError(
            f"--on {on}: expected a run's folder, as RUN_DIR, RUN_DIR@N or RUN_DIR@best, or a model's"
        )
    return targets


def _take_folder(targets: Targets, text: str) -> bool:
    text = os.path.expanduser(text)  # noqa: PTH111, as pathlib's raises for an unknown user
    try:
        is_run = RunFolder(split_reference(text)[0]).identity_file.is_file()
        is_model = Path(text, "config.json").is_file() or is_adapter(Path(text))
    except OSError:  # such as a name that is too long
        return False
    if not (is_run or is_model):
        return False
    if earlier := targets.run or targets.model:
        raise ConfigError(f"{earlier} and {text} both say which weights to use; name only one")
    if is_run:
        targets.run = text
    else:
        targets.model = text
    return True


def own_config(folder: RunFolder) -> str:
    """The file of a run's config on record."""
    if not folder.resolved_config.is_file():
        raise ConfigError(f"{folder.path} has no resolved.toml, so name a config")
    return str(folder.resolved_config)


def path_assignment(key: str, path: str | Path) -> str:
    """What `--set` takes for a path, whatever its name holds."""
    try:
        text = str(Path(path).absolute()).encode().decode()
    except UnicodeError:
        raise ConfigError(f"{str(path)!a}: the whole path and the locale must be UTF-8") from None
    return f"{key}={tomli_w.dumps({'value': text}).partition('=')[2].strip()}"
