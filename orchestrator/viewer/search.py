"""Filters, sorts and pages the groups. Only the filter by stop reason may have to open their files."""

import math
import time
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec

from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.ledger import SET_ASIDE
from orchestrator.results.ledger.payloads import read_record
from orchestrator.viewer.failures import cause_name, failures_of
from orchestrator.viewer.watcher import Row, Snapshot
from paceline._core.errors import FatalError
from paceline._core.records import Stop
from paceline._core.runfolder.layout import RunFolder

PAGE_SIZE = 50
_READING_S = 0.25

Order = Literal["newest", "oldest", "lowest", "highest", "longest"]

_SORT_KEYS: dict[Order, Callable[[Row], float]] = {
    "newest": lambda row: row.group.summary is None,  # or those in flight would fill the first pages
    "oldest": lambda row: row.group.id,
    "lowest": lambda row: math.inf if row.reward is None else row.reward,
    "highest": lambda row: math.inf if row.reward is None else -row.reward,
    "longest": lambda row: -row.group.summary.tokens if row.group.summary else 0,
}


class Query(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The page's filters, order and page number."""

    env: str | None = None
    step_min: int | None = None
    step_max: int | None = None
    reward_min: float | None = None
    reward_max: float | None = None
    stop: Stop | None = None
    fate: str | None = None
    """A status, or the reason for a drop."""
    task: str | None = None
    """A part of the id."""
    task_id: str | None = None
    """The whole id."""
    cause: str | None = None
    """Of a failure, as `cause_name` gives it."""
    order: Order = "newest"
    page: Annotated[int, msgspec.Meta(ge=0)] = 0
    held: Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,18}(,[0-9]{1,18})*\Z", max_length=2000)] | None = (
        None
    )
    """The ids of the rows that the page still shows, to be sent too, wherever they now belong."""


class Search:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._stops: dict[tuple[str, int], frozenset[Stop]] = {}

    def page(self, snapshot: Snapshot, query: Query) -> dict[str, Any]:
        rows = _filtered(list(reversed(snapshot.rows.values())), query)
        rows.sort(key=_SORT_KEYS[query.order])
        unread = 0
        if query.stop:
            rows, unread = self._stopped_by(query.stop, snapshot.run_id, rows)
        pages = math.ceil(len(rows) / PAGE_SIZE) or 1
        page = min(query.page, pages - 1)
        shown = [row_fields(row) for row in rows[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]]
        held = map(int, query.held.split(",")) if query.held else ()
        return {
            "groups": shown,
            "held": [row_fields(snapshot.rows[each]) for each in held if each in snapshot.rows],
            "total": len(rows),
            "finished": sum(row.group.summary is not None for row in rows),
            "page": page,
            "pages": pages,
            "unread": unread,
        }

    def _stopped_by(self, stop: Stop, run_id: str, rows: list[Row]) -> tuple[list[Row], int]:
        """The rows with this stop reason, and how many are still unread: a call reads files only briefly."""
        found, unread, deadline = [], 0, None
        for row in rows:
            key, matches = (run_id, row.group.id), _has_stop(row.group, stop)
            if matches is None and key not in self._stops:
                if deadline and time.monotonic() > deadline:
                    unread += 1
                    continue
                deadline = deadline or time.monotonic() + _READING_S
                self._stops[key] = self._read_stops(row.group)
            if matches or (matches is None and stop in self._stops[key]):
                found.append(row)
        return found, unread

    def _read_stops(self, group: Group) -> frozenset[Stop]:
        try:
            return frozenset(episode.stop for episode in read_record(self._folder, group.id).episodes)
        except FatalError:  # the group's own page says what is wrong with its file
            return frozenset()


def visits(snapshot: Snapshot, query: Query) -> list[dict[str, Any]]:
    """The groups that have a step and a reward, by step: one task's history, given its env and id."""
    rows = _filtered(list(snapshot.rows.values()), query)
    known = [row for row in rows if row.reward is not None and row.group.reason not in SET_ASIDE]
    return [
        {"group": row.group.id, "step": row.step, "reward": row.reward, "episodes": row.group.size}
        for row in sorted(known, key=lambda row: row.step or 0)
        if row.step is not None
    ]


def row_fields(row: Row) -> dict[str, Any]:
    group, summary = row.group, row.group.summary
    return {
        **{name: getattr(group, name) for name in ("id", "split", "env", "task_id", "status", "reason")},
        "step": row.step,
        "reward": row.reward,
        "rewards": summary.rewards if summary else [],
        "unscored": summary.unscored if summary else 0,
        "truncated": summary.truncated if summary else 0,
        "malformed": summary.malformed if summary else 0,
    }


def _filtered(rows: list[Row], query: Query) -> list[Row]:
    if query.env:
        rows = [row for row in rows if row.env == query.env]
    if steps := _bounds(query.step_min, query.step_max):
        rows = [row for row in rows if row.step is not None and steps[0] <= row.step <= steps[1]]
    if rewards := _bounds(query.reward_min, query.reward_max):
        low, high = rewards[0] - 1e-9, rewards[1] + 1e-9  # the mean of 0.1 and 0.2 is not quite 0.15
        rows = [row for row in rows if row.reward is not None and low <= row.reward <= high]
    if query.fate:
        rows = [row for row in rows if query.fate in (row.group.status, row.group.reason)]
    if text := (query.task or "").strip().casefold():
        rows = [row for row in rows if text in (row.group.task_id or "").casefold()]
    if query.task_id:
        rows = [row for row in rows if row.group.task_id == query.task_id]
    if query.cause:
        rows = [row for row in rows if query.cause in map(cause_name, failures_of(row.group))]
    return rows


def _bounds(low: float | None, high: float | None) -> tuple[float, float] | None:
    if low is None and high is None:
        return None
    return -math.inf if low is None else low, math.inf if high is None else high


def _has_stop(group: Group, stop: Stop) -> bool | None:
    """Whether an episode of the group stopped so. None if only its file can tell."""
    if not (group.summary and group.has_record):
        return group.summary is not None and stop == "error"
    if group.summary.stops:  # earlier releases did not count them
        return stop in group.summary.stops
    unscored, truncated = group.summary.rewards.count(None), group.summary.truncated
    if stop == "done" and len(group.summary.rewards) > unscored + truncated:
        return True
    candidates = unscored if stop in ("done", "error") else truncated
    return None if candidates else False
