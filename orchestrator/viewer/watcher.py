"""Keeps the ledger's rows and the journals in memory, so that no click reaches a live orchestrator.

It reads only while a page is open, and only from the oldest group that can still change.
"""

import threading
import time
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from orchestrator.results.ledger.aggregate import mean_reward
from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.journal import JournalReader
from orchestrator.results.ledger.lines import EvalLine, StepLine
from orchestrator.results.ledger.reading import all_groups
from orchestrator.results.status import ENDED, recorded_status
from orchestrator.viewer.events import Event, EventReader
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import registered

_REST_S = 1.0
_REST_PER_WORK = 10
_FIRST_READ_S = 5.0


class Row(msgspec.Struct, frozen=True):
    """A group as the page lists it."""

    group: Group
    env: str
    """As `split/name`, since an eval env may have a training env's name."""
    step: int | None
    """For an eval, its version."""
    reward: float | None
    """The mean over episodes that did not fail."""

    @classmethod
    def of(cls, group: Group) -> "Row":
        step = group.version if group.split == "eval" else group.step
        return cls(group, f"{group.split}/{group.env}", step, mean_reward([group]))


@dataclass(frozen=True)
class Snapshot:
    """The run as it was last read. It never changes once published, so any thread may read it."""

    run_id: str = ""
    model: str = ""
    revision: str = ""
    rows: dict[int, Row] = field(default_factory=dict)
    """By id, oldest first."""
    steps: list[StepLine] = field(default_factory=list)
    evals: list[EvalLine] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    problem: str | None = None


class Watcher:
    """A thread that reads the run and publishes snapshots."""

    _snapshot: Snapshot

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._wanted, self._stopped, self._has_read = (threading.Event() for _ in range(3))
        self._reset("", "", 0.0)

    def start(self) -> None:
        # A daemon, since a frozen orchestrator holds up a read for half a minute.
        threading.Thread(target=self._watch, name="watcher", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._wanted.set()

    def snapshot(self) -> Snapshot:
        """Returns the last snapshot, and asks for a new one."""
        self._wanted.set()
        if not self._has_read.wait(_FIRST_READ_S):
            return replace(self._snapshot, problem="Still reading the ledger.")
        return self._snapshot

    def refresh(self) -> None:
        try:
            self._read()
            problem = self._steps.problem or self._evals.problem
        except Exception as error:  # whatever it is, the page must not go stale in silence
            problem = f"The groups may be out of date: {error}"
        self._snapshot = replace(self._snapshot, problem=problem)
        self._has_read.set()

    def _watch(self) -> None:
        while not self._stopped.is_set():
            self._wanted.clear()
            started, was_first = time.monotonic(), not self._has_read.is_set()
            self.refresh()
            work_s = 0 if was_first else time.monotonic() - started
            self._stopped.wait(min(30, max(_REST_S, work_s * _REST_PER_WORK)))
            self._wanted.wait()

    def _reset(self, run_id: str, model: str, created_at: float) -> None:
        self._snapshot = Snapshot(run_id, model)
        self._settled_up_to = 0
        self._steps = JournalReader(self._folder.metrics, StepLine)
        self._evals = JournalReader(self._folder.evals, EvalLine)
        self._events = EventReader(self._folder, created_at)
        self._phase: object = None

    def _read(self) -> None:
        identity = self._folder.identity()
        if identity.id != self._snapshot.run_id:  # also when the folder was removed and run again
            self._reset(identity.id, identity.model, identity.created_at)
        if (phase := self._current_phase()) != self._phase:
            self._phase, self._settled_up_to = phase, 0
        # The journals come first, so that the groups of every step in them are final.
        self._evals = JournalReader(self._folder.evals, EvalLine)  # afresh, since a line may be taken out
        steps, evals = self._steps.new_lines(), self._evals.new_lines()
        if steps or evals != self._snapshot.evals:
            by_step = {line.step: line for line in self._snapshot.steps + steps}  # a restored one comes late
            self._publish(steps=[by_step[step] for step in sorted(by_step)], evals=evals)
        if (events := self._events.events(self._snapshot.steps)) != self._snapshot.events:
            self._publish(events=events)
        rows = self._snapshot.rows
        groups = list(all_groups(self._folder, self._settled_up_to))
        if changed := [group for group in groups if group.id not in rows or rows[group.id].group != group]:
            self._publish(rows=rows | {group.id: Row.of(group) for group in changed})
        for group in groups:
            if not self._is_settled(group):
                break
            self._settled_up_to = group.id

    def _current_phase(self) -> object:
        """A value that changes when an orchestrator starts, and so may set old eval groups aside."""
        state = recorded_status(self._folder).state
        ended_at = self._folder.status.stat().st_mtime_ns if state in ENDED else None
        return state, ended_at, registered(self._folder, "orchestrator")

    def _is_settled(self, group: Group) -> bool:
        """Whether the group is final. A dropped one still loses its step if the run ends before it."""
        if group.status == "dropped" and group.split == "train" and group.step is not None:
            return bool(self._snapshot.steps) and group.step <= self._snapshot.steps[-1].step
        return group.status in ("trained", "evaluated", "dropped")

    def _publish(self, **changes: Any) -> None:
        self._snapshot = replace(self._snapshot, revision=uuid.uuid4().hex, **changes)
