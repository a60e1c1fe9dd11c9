"""Adds up the summaries of one env's groups."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from paceline._core.records import Failure, GroupSummary, Tally
from paceline._core.rewards import clamped, is_tie

MAX_NAMES = 100
"""Of an env's metrics, and of its roles, in one line. An env might put a task's id in their names."""
_MAX_CAUSES = 20


def episode_figures(summaries: list[GroupSummary]) -> dict[str, Any]:
    """The fields of `EpisodeFigures`."""
    stops: Counter[str] = Counter()
    for each in summaries:
        stops.update(each.stops)
    return {
        "reply_tokens": _mean([each.reply_tokens for each in summaries if each.reply_tokens]),
        "turns": _mean([each.turns for each in summaries if each.turns]),
        "metrics": _means(each.metrics for each in summaries),
        "roles": _means(each.roles for each in summaries),
        "stops": dict(stops),
        "failures": merged_failures(failure for each in summaries for failure in each.failures),
    }


def task_outcomes(summaries: list[GroupSummary]) -> dict[str, int]:
    """How many groups had mixed rewards, and how many had all equal: above 0, or not."""
    outcomes = dict.fromkeys(("unsolved", "mixed", "solved"), 0)
    for each in summaries:
        if rewards := [reward for reward in each.rewards if reward is not None]:
            alike = "solved" if rewards[0] > 0 else "unsolved"
            outcomes[alike if is_tie(min(rewards), max(rewards)) else "mixed"] += 1
    return outcomes


def merged_failures(failures: Iterable[Failure]) -> list[Failure]:
    """One entry for each of the most common causes, the most common first."""
    by_cause: dict[object, Failure] = {}
    for failure in failures:
        earlier = by_cause.get(failure.cause)
        by_cause[failure.cause] = (
            replace(earlier, count=earlier.count + failure.count) if earlier else failure
        )
    return sorted(by_cause.values(), key=lambda failure: -failure.count)[:_MAX_CAUSES]


def _mean(tallies: list[Tally]) -> float | None:
    if not (total := sum(each.count for each in tallies)):
        return None
    plain = sum(each.mean * each.count for each in tallies) / total
    return plain if math.isfinite(plain) else clamped(sum(each.count / total * each.mean for each in tallies))


def _means(tables: Iterable[Mapping[str, Tally]]) -> dict[str, float | None]:
    by_name = defaultdict(list)
    for table in tables:
        for name, tally in table.items():
            by_name[name].append(tally)
    most_common = sorted(by_name, key=lambda name: -len(by_name[name]))[:MAX_NAMES]
    return {name: _mean(by_name[name]) for name in sorted(most_common)}
