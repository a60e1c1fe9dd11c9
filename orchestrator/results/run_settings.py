"""The settings in which several runs differ, for `paceline compare` and the viewer."""

from collections.abc import Sequence
from typing import Any

from orchestrator.results.resuming.differences import differences
from paceline._core.config.resolved import as_plain
from paceline._core.config.schema import Config
from paceline._core.config.secrets import masked
from paceline._core.config.tree import Key, dotted
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.settings import recorded_changes, recorded_config, with_changes


def last_config(folder: RunFolder) -> Config | None:
    """The config on record, with what `paceline set` has changed."""
    config = recorded_config(folder)
    return config and with_changes(config, recorded_changes(folder))


def differing_settings(configs: Sequence[Config | None]) -> list[dict[str, Any]]:
    """For each config, its value of every key in which any two differ, without secrets. Empty for None."""
    known = [config for config in configs if config]
    keys: dict[Key, None] = {}
    for index, config in enumerate(known):
        # With all that came before: two runs may differ within a table that the first one lacks.
        keys |= dict.fromkeys(each.key for earlier in known[:index] for each in differences(earlier, config))
    tables = [config and masked(as_plain(config)) for config in configs]
    return [{dotted(key): _value(table, key) for key in keys} if table else {} for table in tables]


def _value(table: Any, key: Key) -> Any:
    for name in key:
        table = table.get(name) if isinstance(table, dict) else None
    return table
