"""Step and eval lines as named numbers, in one order that is the same live and afterwards."""

import heapq
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

import msgspec

from orchestrator.results.ledger.journal import JournalReader
from orchestrator.results.ledger.lines import EvalLine, StepLine
from orchestrator.results.ledger.tallies import MAX_NAMES
from paceline._core.records import Stop
from paceline._core.runfolder.layout import RunFolder


@dataclass(frozen=True)
class Row:
    step: int
    """For an eval, its version."""
    elapsed_s: float
    numbers: dict[str, float]
    eval_env: str | None = None

    @property
    def key(self) -> str:
        """Identifies the row. An eval that was played again gets a new key."""
        return json.dumps([self.step, self.eval_env, self.elapsed_s])


class Rows:
    def __init__(self, folder: RunFolder) -> None:
        self._steps = JournalReader(folder.metrics, StepLine)
        self._evals = JournalReader(folder.evals, EvalLine)
        self._names: defaultdict[tuple[str, str, str], set[str]] = defaultdict(set)

    def new(self) -> list[Row]:
        steps, evals = self._steps.new_lines(), self._evals.new_lines()
        while later := self._steps.new_lines():  # or an eval could get ahead of a step that came before it
            steps += later
            evals += self._evals.new_lines()
        step_rows, eval_rows = map(self._step_row, steps), map(self._eval_row, evals)
        return list(heapq.merge(step_rows, eval_rows, key=lambda row: row.elapsed_s))

    def _step_row(self, line: StepLine) -> Row:
        fields = msgspec.to_builtins(line)
        # A count that is left out would be drawn as a line from one of its peaks to the next.
        fields["groups"] = dict.fromkeys(("trained", "no_signal", "errors"), 0) | line.groups
        for env, figures in fields["envs"].items():
            self._tidy(figures, "train", env)
        del fields["step"]
        numbers = {name if "/" in name else f"train/{name}": value for name, value in _numbers(fields)}
        return Row(line.step, line.elapsed_s, numbers)

    def _eval_row(self, line: EvalLine) -> Row:
        low, high = line.ci95 or (None, None)
        fields = msgspec.to_builtins(line) | {"ci95_low": low, "ci95_high": high}
        self._tidy(fields, "eval", line.env)
        del fields["version"]
        return Row(line.version, line.elapsed_s, dict(_numbers(fields, f"eval/{line.env}/")), line.env)

    def _tidy(self, figures: dict[str, Any], split: str, env: str) -> None:
        """Counts every kind of stop, and keeps to an env's first names, since each name is a chart."""
        if figures["stops"]:
            figures["stops"] = dict.fromkeys(get_args(Stop), 0) | figures["stops"]
        for kind in ("metrics", "roles"):
            names = self._names[split, env, kind]
            new = [name for name in figures[kind] if name not in names]
            names.update(new[: MAX_NAMES - len(names)])
            figures[kind] = {name: value for name, value in figures[kind].items() if name in names}


def _numbers(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            yield prefix + name, float(value)
