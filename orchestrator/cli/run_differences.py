"""How the runs that `paceline compare` is given differ: in their settings, and in where they began."""

from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.cli.columns import aligned_in_blocks, in_one_line
from orchestrator.results.resuming.differences import shown
from orchestrator.results.run_settings import differing_settings, last_config
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.parent import evaluated_in, parent_of


def difference_sections(runs: Sequence[tuple[str, RunFolder]]) -> Iterator[list[str]]:
    """Tables and lines of text about runs, each of which comes with its label."""
    settings = differing_settings([last_config(folder) for _, folder in runs])
    if keys := next(filter(None, settings), {}):
        table = [["", *keys]]
        for (label, _), values in zip(runs, settings, strict=True):
            table.append([label, *(_cell(values[key]) if values else "?" for key in keys)])
        yield ["Settings that differ:", *aligned_in_blocks(table)]
    if origins := [in_one_line(line) for label, folder in runs for line in _origin_lines(label, folder)]:
        yield origins


def _origin_lines(label: str, folder: RunFolder) -> Iterator[str]:
    if parent := parent_of(folder):
        yield f"{label} is a branch of {parent.run}, from its step {parent.step}."
    if evaluated := evaluated_in(folder):
        yield f"{label} scores step {evaluated.step} of {evaluated.run}."


def _cell(value: Any) -> str:
    return "set" if isinstance(value, dict) else shown(value)
