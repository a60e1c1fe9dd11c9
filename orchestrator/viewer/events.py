"""What happened to a run between steps: its branching, resumes, changed settings and replaced processes."""

import bisect
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from orchestrator.results.ledger.lines import StepLine
from orchestrator.results.resuming.differences import shown
from orchestrator.results.resuming.record import Changes, Resume
from paceline._core.config.secrets import masked, scrubbed
from paceline._core.config.tree import dotted
from paceline._core.errors import FatalError
from paceline._core.runfolder.faults import recorded_faults
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import read_if_there
from paceline._core.runfolder.parent import parent_of
from paceline._core.runfolder.settings import recorded_changes

_CAUSE_CHARACTERS = 200

Line = TypeVar("Line", bound=Resume)


class Event(msgspec.Struct, frozen=True):
    """A mark on the curves."""

    step: int
    """The last step before it."""
    kind: Literal["branch", "resume", "change", "fault"]
    text: str


def _lines(path: Path, kind: type[Line]) -> Iterator[Line]:
    for text in (read_if_there(path) or b"").splitlines():
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield msgspec.json.decode(text, type=kind)


class EventReader:
    """Reads a run's events, again and again. What is damaged is left out."""

    def __init__(self, folder: RunFolder, created_at: float) -> None:
        self._folder, self._created_at = folder, created_at

    def events(self, steps: list[StepLine]) -> list[Event]:
        branch = list(self._branch())
        origin = branch[0].step if branch else 0
        found = [*branch, *self._resumes(origin), *self._config_changes(), *self._live_changes()]
        found += self._faults(steps, origin)
        return sorted(found, key=lambda event: event.step)

    def _branch(self) -> Iterator[Event]:
        with contextlib.suppress(FatalError):
            if parent := parent_of(self._folder):
                yield Event(parent.step, "branch", f"Branched from {Path(parent.run).name}@{parent.step}")

    def _resumes(self, origin: int) -> Iterator[Event]:
        for line in _lines(self._folder.resumes, Resume):
            if line.first_step - 1 > origin:  # a branch's own start has its mark already
                yield Event(line.first_step - 1, "resume", "Resumed")

    def _config_changes(self) -> Iterator[Event]:
        for line in _lines(self._folder.changes, Changes):
            for key, values in line.changes.items():
                was, now = (shown(masked(values.get(name))) for name in ("was", "now"))
                yield Event(line.first_step - 1, "change", f"Resumed with {key}: {was} → {now}")

    def _live_changes(self) -> Iterator[Event]:
        with contextlib.suppress(FatalError):
            for change in recorded_changes(self._folder):
                value = shown(masked(change.value))
                yield Event(change.after_step, "change", f"Set {dotted(change.key)} to {value}")

    def _faults(self, steps: list[StepLine], origin: int) -> Iterator[Event]:
        for fault in recorded_faults(self._folder):
            done = bisect.bisect(steps, fault.at - self._created_at, key=lambda line: line.elapsed_s)
            cause = scrubbed(fault.cause)[:_CAUSE_CHARACTERS]
            step = steps[done - 1].step if done else origin
            yield Event(step, "fault", f"Replaced the {fault.role}: {cause}")
