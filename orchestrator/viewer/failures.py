"""A run's failed episodes, counted by env and cause."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.tallies import merged_failures
from orchestrator.viewer.watcher import Row
from paceline._core.records import Failure

_KIND_CHARACTERS = 100


def failures_of(group: Group) -> list[Failure]:
    """Earlier releases kept only a group's first error, so that stands for all of its failures."""
    if not (summary := group.summary):
        return []
    if summary.failures or not summary.first_error:
        return summary.failures
    return [Failure(summary.rewards.count(None), None, summary.first_error)]


def cause_name(failure: Failure) -> str:
    kind, place = failure.cause
    return kind[:_KIND_CHARACTERS] + (f" at {place}" if place else "")


def counted_failures(rows: Iterable[Row]) -> list[dict[str, Any]]:
    """The most common first."""
    by_env: dict[str, list[Failure]] = defaultdict(list)
    for row in rows:
        by_env[row.env] += failures_of(row.group)
    found = [(env, failure) for env, failures in by_env.items() for failure in merged_failures(failures)]
    return [
        {"env": env, "cause": cause_name(each), "count": each.count, "example": each.example}
        for env, each in sorted(found, key=lambda pair: -pair[1].count)
    ]
