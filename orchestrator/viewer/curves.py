"""The curves that every page gets: training reward, eval score, and each plain number of a step's line."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from orchestrator.results.estimates import interval
from orchestrator.results.ledger.lines import EvalLine, StepLine
from orchestrator.viewer.watcher import Row
from paceline._core.rewards import mean

MAX_POINTS = 250
_CHARTED_ELSEWHERE = {"step", "reward"}


class Point(msgspec.Struct):
    """A point on a curve, for the steps from `first` to `last`."""

    first: int
    last: int
    value: float
    interval: tuple[float, float] | None = None
    note: str = ""


def spans_of(steps: list[StepLine]) -> list[list[StepLine]]:
    """The steps that each point stands for."""
    width = math.ceil(len(steps) / MAX_POINTS) or 1
    return [steps[start : start + width] for start in range(0, len(steps), width)]


def reward_curves(spans: list[list[StepLine]], rows: Iterable[Row]) -> dict[str, list[Point]]:
    """Each env's reward curve. Intervals are over groups, since a task's episodes are not independent."""
    group_means: dict[tuple[str, int | None], list[float]] = defaultdict(list)
    seen: dict[str, set[float | None]] = defaultdict(set)
    for row in rows:
        if row.group.split == "train" and row.group.summary and row.reward is not None:
            group_means[row.group.env, row.step].append(row.reward)
            seen[row.group.env].update(row.group.summary.rewards)
    limits = {env: _extremes(rewards) for env, rewards in seen.items()}
    curves = defaultdict(list)
    for span in spans:
        for env in sorted({env for line in span for env in line.reward_by_env}):
            if point := mean_point(span, [line.reward_by_env.get(env) for line in span]):
                means = [mean for line in span for mean in group_means[env, line.step]]
                if len(means) > 1:
                    (low, high), (least, most) = interval(means), limits[env]
                    point.interval = max(low, least), min(high, most)
                point.note = f"{len(means)} group{'' if len(means) == 1 else 's'}"
                curves[env].append(point)
    return curves


def _extremes(rewards: set[float | None]) -> tuple[float, float]:
    """Where an interval is cut off, so that it does not pass 1 for an env whose rewards never do."""
    known = [reward for reward in rewards if reward is not None]
    return min(0.0, *known), max(1.0, *known)


def eval_curves(evals: list[EvalLine]) -> dict[str, list[Point]]:
    curves = defaultdict(list)
    for line in sorted(evals, key=lambda line: line.version):
        counts = {
            "episodes": line.episodes,
            "failed": line.errors - line.unjudged,
            "left out unjudged": line.unjudged,
            "truncated": line.truncated,
        }
        note = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        if line.score is not None:
            curves[line.env].append(Point(line.version, line.version, line.score, line.ci95, note))
    return curves


def metric_curves(spans: list[list[StepLine]]) -> dict[str, list[Point]]:
    curves = defaultdict(list)
    for span in spans:
        lines = [dict(_fields(line)) for line in span]
        for name in {name for line in lines for name in line} - _CHARTED_ELSEWHERE:
            if point := mean_point(span, [line.get(name) for line in lines]):
                curves[name].append(point)
    return curves


def _fields(line: msgspec.Struct, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in msgspec.structs.asdict(line).items():
        if isinstance(value, msgspec.Struct):
            yield from _fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def mean_point(span: list[StepLine], values: list[Any]) -> Point | None:
    numbers = [value for value in values if type(value) in (int, float)]
    return Point(span[0].step, span[-1].step, mean(numbers)) if numbers else None
