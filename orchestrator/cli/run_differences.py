"""How the runs that `paceline compare` is given differ: in their settings, and in where they began."""

from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.cli.columns import aligned_in_blocks, in_one_line
from orchestrator.results.resuming.differences import differences, shown
from paceline._core.config.resolved import as_plain
from paceline._core.config.schema import Config
from paceline._core.config.secrets import masked
from paceline._core.config.tree import Key, dotted
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.parent import parent_of
from paceline._core.runfolder.settings import recorded_changes, recorded_config, with_changes


def differing_settings(folders: Sequence[RunFolder]) -> list[dict[str, Any]]:
    """For each run, its value of every key in which any two differ. Empty if it has no config on record."""
    configs = [_last_config(folder) for folder in folders]
    known = [config for config in configs if config]
    keys: dict[Key, None] = {}
    for index, config in enumerate(known):
        # With all that came before: two runs may differ within a table that the first one lacks.
        keys |= dict.fromkeys(each.key for earlier in known[:index] for each in differences(earlier, config))
    tables = [config and masked(as_plain(config)) for config in configs]
    return [{dotted(key): _value(table, key) for key in keys} if table else {} for table in tables]


def difference_sections(runs: Sequence[tuple[str, RunFolder]]) -> Iterator[list[str]]:
    """Tables and lines of text about runs, each of which comes with its label."""
    settings = differing_settings([folder for _, folder in runs])
    if keys := next(filter(None, settings), {}):
        table = [["", *keys]]
        for (label, _), values in zip(runs, settings, strict=True):
            table.append([label, *(_cell(values[key]) if values else "?" for key in keys)])
        yield ["Settings that differ:", *aligned_in_blocks(table)]
    branches = [
        in_one_line(f"{label} is a branch of {parent.run}, from its step {parent.step}.")
        for label, folder in runs
        if (parent := parent_of(folder))
    ]
    if branches:
        yield branches


def _last_config(folder: RunFolder) -> Config | None:
    """With what `paceline set` has changed."""
    config = recorded_config(folder)
    return config and with_changes(config, recorded_changes(folder))


def _value(table: Any, key: Key) -> Any:
    for name in key:
        table = table.get(name) if isinstance(table, dict) else None
    return table


def _cell(value: Any) -> str:
    return "set" if isinstance(value, dict) else shown(value)
