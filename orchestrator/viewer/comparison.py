"""What tells several runs apart: their names, and the keys in which their configs differ."""

import os
from collections.abc import Sequence
from typing import Any

from orchestrator.results.resuming.differences import shown
from orchestrator.results.run_settings import differing_settings, last_config
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.runfolder.layout import RunFolder

_UNKNOWN = "not recorded"


def run_names(folders: Sequence[RunFolder]) -> list[str]:
    """The folders' names, or where two share one, their paths below the folder that holds them all."""
    paths = [folder.path.resolve() for folder in folders]
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    common = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]


def newest_config(folder: RunFolder) -> Config | None:
    """The config on record with the changes of `paceline set`. None if it is missing or damaged."""
    try:
        return last_config(folder)
    except FatalError:
        return None


def differing_keys(configs: Sequence[Config | None]) -> list[dict[str, Any]]:
    """Each key in which some of the configs differ, with every config's value, without secrets."""
    settings = differing_settings(configs)
    return [
        {"key": key, "values": [shown(each[key]) if each else _UNKNOWN for each in settings]}
        for key in sorted({key for each in settings for key in each})
    ]
