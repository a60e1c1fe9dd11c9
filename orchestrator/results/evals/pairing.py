"""Compares two evals task by task, for `paceline compare`."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from orchestrator.results.estimates import paired_interval
from orchestrator.results.evals.report import warnings_about
from orchestrator.results.evals.results import Result
from orchestrator.results.ledger.aggregate import rewards_of
from orchestrator.results.ledger.group import Group
from paceline._core.rewards import clamped, is_tie, mean


class Unpaired(Exception):
    """Two evals that have no scored task in common."""


class Side(msgspec.Struct, kw_only=True):
    env: str
    version: int
    score: float
    """Over the paired tasks."""


class Comparison(msgspec.Struct, kw_only=True):
    """The paired difference between two evals, as `paceline compare --json` prints it."""

    a: Side
    b: Side
    difference: float
    """B minus A."""
    ci95: tuple[float, float] | None
    tasks: int
    better: int
    worse: int
    differs_in: list[str]
    warnings: list[str]

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.ci95 is not None and not self.ci95[0] <= 0 <= self.ci95[1]


def compare(a: Result, b: Result) -> Comparison:
    for name, result in (("A", a), ("B", b)):
        if result.line.score is None:
            raise Unpaired(f"{name} has no score, as its judge failed on every task")
    firsts, seconds = _by_task(a), _by_task(b)
    groups = [(group, seconds[task]) for task, group in firsts.items() if task in seconds]
    if not groups:
        raise Unpaired("they have no task id in common, so nothing can be paired")
    pairs = _scores(a, b, groups)
    first, second = (mean(scores) for scores in zip(*pairs, strict=True))
    return Comparison(
        a=Side(env=a.line.env, version=a.line.version, score=first),
        b=Side(env=b.line.env, version=b.line.version, score=second),
        difference=clamped(second - first),
        ci95=paired_interval(pairs),
        tasks=len(pairs),
        better=sum(after > before and not is_tie(before, after) for before, after in pairs),
        worse=sum(after < before and not is_tie(before, after) for before, after in pairs),
        differs_in=b.definition.changes_from(a.definition) if a.definition and b.definition else [],
        warnings=list(_warnings(a, b, groups)),
    )


def _by_task(result: Result) -> dict[tuple[str | int, int], Group]:
    """The groups by task id and occurrence, so that equal ids pair up in order. Without an id, by index."""
    seen: Counter[str | int] = Counter()
    found = {}
    for group in result.groups:
        name = group.task_index if group.task_id is None else group.task_id
        seen[name] += 1
        found[name, seen[name]] = group
    return found


def _scores(a: Result, b: Result, groups: list[tuple[Group, Group]]) -> list[tuple[float, float]]:
    """A's and B's score for each task, with its repeats merged. An earlier release recorded no repeats."""
    side, repeats = (0, a.repeats) if a.repeats else (1, b.repeats)
    tasks: dict[int, tuple[list[float], list[float]]] = {}
    for pair in groups:
        index = pair[side].task_index
        before, after = tasks.setdefault(repeats.get(index, index), ([], []))
        before += rewards_of(pair[0])
        after += rewards_of(pair[1])
    return [(mean(before), mean(after)) for before, after in tasks.values()]


def _warnings(a: Result, b: Result, groups: list[tuple[Group, Group]]) -> Iterator[str]:
    if len(groups) < max(len(a.groups), len(b.groups)):
        yield f"A has {len(a.groups)} tasks and B has {len(b.groups)}; only the {len(groups)} in both count."
    if a.definition and b.definition and not a.definition.fingerprint.begins_like(b.definition.fingerprint):
        yield "the tasks have the same ids, but differ in content or order."
    for name, result in (("A", a), ("B", b)):
        yield from (f"in {name}, {text}" for text in warnings_about(result.line))
    completed = [pair for pair in groups if not any(None in group.rewards for group in pair)]
    if 0 < len(completed) < len(groups):
        whole = _scores(a, b, completed)
        difference = mean(clamped(second - first) for first, second in whole)
        yield f"over the {len(whole)} tasks where no episode failed, the difference is {difference:+z.3f}."
