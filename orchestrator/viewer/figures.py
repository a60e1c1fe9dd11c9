"""The curves by env. An env may have a hundred metrics, so the page gets their names and asks for one.

A figure is named `SPLIT/FIELD`, as in `train/turns` and `eval/metrics.format`, or `held_out_loss`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from orchestrator.results.ledger.lines import EnvFigures, EpisodeFigures
from orchestrator.results.ledger.tallies import task_outcomes
from orchestrator.viewer.curves import Point, spans_of
from orchestrator.viewer.failures import cause_name
from orchestrator.viewer.watcher import Snapshot
from paceline._core.records import GroupSummary
from paceline._core.rewards import mean

_HELD_OUT = "held_out_loss"
_METRIC = "metrics."
_MEANS = ("reply_tokens", "turns")
_COUNTED = ("stops", "tasks", "failures")

_Parts = Mapping[str, float | None]
"""A figure's value for each role, stop reason, outcome or cause. Most figures have the one part ""."""


class Curve(msgspec.Struct):
    env: str
    part: str
    points: list[Point]


class _Sample(msgspec.Struct):
    """One env's values in the steps of one point."""

    first: int
    last: int
    env: str
    values: list[_Parts]


def figure_names(snapshot: Snapshot) -> list[str]:
    trained = [figures for line in snapshot.steps for figures in line.envs.values()]
    names = {f"train/{field}" for field in _fields_in(trained)}
    names |= {f"eval/{field}" for field in _fields_in(snapshot.evals)}
    if any(any(figures.tasks.values()) for figures in trained):
        names.add("train/tasks")
    if snapshot.evals:
        names.add("eval/tasks")
    if any(line.held_out_loss for line in snapshot.steps):
        names.add(_HELD_OUT)
    return sorted(names)


def figure_curves(snapshot: Snapshot, name: str) -> list[Curve]:
    split, _, field = name.partition("/")
    samples = _eval_samples(snapshot, field) if split == "eval" else _step_samples(snapshot, name)
    parts_by_env: dict[str, set[str]] = defaultdict(set)
    for sample in samples:
        parts_by_env[sample.env].update(*sample.values)
    missing = 0 if field in _COUNTED else None  # what was never counted did not happen
    curves = defaultdict(list)
    for sample in samples:
        for part in parts_by_env[sample.env]:
            values = [each.get(part, missing) for each in sample.values]
            if known := [value for value in values if value is not None]:
                curves[sample.env, part].append(Point(sample.first, sample.last, mean(known)))
    return [Curve(env, part, curves[env, part]) for env, part in sorted(curves)]


def _fields_in(lines: Sequence[EpisodeFigures]) -> set[str]:
    fields = {name for name in _MEANS if any(getattr(line, name) is not None for line in lines)}
    fields |= {name for name in ("roles", "stops", "failures") if any(getattr(line, name) for line in lines)}
    return fields | {_METRIC + name for name in set[str]().union(*(line.metrics for line in lines))}


def _step_samples(snapshot: Snapshot, name: str) -> list[_Sample]:
    samples = []
    for span in spans_of(snapshot.steps):
        by_env: dict[str, list[_Parts]] = defaultdict(list)
        for line in span:
            if name == _HELD_OUT:
                for env, loss in line.held_out_loss.items():
                    by_env[env].append({"": loss})
            else:
                for env, figures in line.envs.items():
                    if (parts := _parts(figures, name.removeprefix("train/"))) is not None:
                        by_env[env].append(parts)
        samples += [_Sample(span[0].step, span[-1].step, env, values) for env, values in by_env.items()]
    return samples


def _eval_samples(snapshot: Snapshot, field: str) -> list[_Sample]:
    summaries: dict[tuple[str, int | None], list[GroupSummary]] = defaultdict(list)
    if field == "tasks":  # an eval's line does not have these
        for row in snapshot.rows.values():
            if row.group.status == "evaluated" and row.group.summary:
                summaries[row.group.env, row.step].append(row.group.summary)
    samples = []
    for line in sorted(snapshot.evals, key=lambda line: line.version):
        groups = summaries.get((line.env, line.version))
        if (parts := _shares(task_outcomes(groups)) if groups else _parts(line, field)) is not None:
            samples.append(_Sample(line.version, line.version, line.env, [parts]))
    return samples


def _parts(figures: EpisodeFigures, field: str) -> _Parts | None:
    """None if the line does not say."""
    if field.startswith(_METRIC):
        return {"": figures.metrics.get(field.removeprefix(_METRIC))}
    if field in _MEANS:
        return {"": getattr(figures, field)}
    if field == "roles":
        return figures.roles
    if field == "stops":
        return _shares(figures.stops)
    if field == "tasks" and isinstance(figures, EnvFigures):
        return _shares(figures.tasks)
    if field == "failures" and figures.stops:  # a line of an earlier release has neither
        return {cause_name(failure): failure.count for failure in figures.failures}
    return None


def _shares(counts: dict[str, int]) -> _Parts | None:
    total = sum(counts.values())
    return {name: count / total for name, count in counts.items()} if total else None
