"""From the arguments of `paceline run` to its config, and to a branch's folder if they ask for one."""

from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.cli.branch import ensure_branch
from orchestrator.cli.config_checks import ALL_ROLES, checked_config
from orchestrator.cli.targets import own_config, path_assignment, sort_targets
from orchestrator.results.kept import split_reference
from paceline._core.config.schema import Config
from paceline._core.config.tree import ConfigError
from paceline._core.runfolder.layout import RunFolder


def prepare_training(
    arguments: Sequence[str], assignments: Sequence[str], parent: str | None, settings: Mapping[str, Any] = {}
) -> tuple[Config, list[str]]:
    """Returns the config, and the lines to print. `parent` is the value of `--from`."""
    targets = sort_targets(arguments)
    files, implied = targets.configs, []
    if targets.model:
        if not (files or settings):
            raise ConfigError(f"{targets.model} is a model's folder. To train it, name a config before it.")
        implied.append(path_assignment("model.name", targets.model))
    if targets.run and targets.names_a_step:
        if parent:
            raise ConfigError(f"{targets.run} and --from {parent} both name a step to branch from")
        parent = targets.run
    elif targets.run:
        files = [own_config(RunFolder(targets.run)), *files]
        implied.append(path_assignment("run.dir", targets.run))  # it may have been moved
    if parent and not files:
        path = split_reference(parent)[0]
        files = [own_config(RunFolder(path))]
        implied.append(path_assignment("run.dir", path))  # so that a branch without a folder is refused
    if not (files or settings):
        raise ConfigError("name a config, or the folder of a run to resume")
    config = checked_config(
        files, [*implied, *assignments], purpose="train", starts=ALL_ROLES, settings=settings, parent=parent
    )
    return config, ensure_branch(parent, config) if parent else []
