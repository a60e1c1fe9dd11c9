"""What tells several runs apart: their names, and the keys in which their configs differ."""

import os
from collections.abc import Sequence
from typing import Any

from orchestrator.results.resuming.differences import differences, shown
from paceline._core.config.resolved import as_plain
from paceline._core.config.schema import Config
from paceline._core.config.secrets import masked
from paceline._core.config.tree import Key, dotted
from paceline._core.errors import FatalError
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.settings import recorded_changes, recorded_config, with_changes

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
        config = recorded_config(folder)
        return config and with_changes(config, recorded_changes(folder))
    except FatalError:
        return None


def differing_keys(configs: Sequence[Config | None]) -> list[dict[str, Any]]:
    """Each key in which some of the configs differ, with every config's value, without secrets."""
    known = [config for config in configs if config]
    keys = {each.key for config in known[1:] for each in differences(known[0], config)}
    tables = [config and masked(as_plain(config)) for config in configs]
    return [
        {"key": dotted(key), "values": [shown(_value(table, key)) if table else _UNKNOWN for table in tables]}
        for key in sorted(keys)
    ]


def _value(table: Any, key: Key) -> Any:
    for name in key:
        table = table.get(name) if isinstance(table, dict) else None
    return table
