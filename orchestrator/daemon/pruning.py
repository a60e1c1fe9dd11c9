"""Deletes the versions that nothing needs, and the steps that were held for an eval and are not the best."""

from collections.abc import Callable, Collection

from orchestrator.results.evals.reuse import announce
from orchestrator.results.kept import best_line, missing_part, own_lines, versions_on_disk
from orchestrator.results.ledger.journal import JournalReader
from orchestrator.results.ledger.lines import EvalLine
from paceline._core.config.best import Criterion, criterion_of
from paceline._core.config.schema import Config
from paceline._core.runfolder import kept_steps
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import remove_old_versions

_LONGEST_DELAY_S = 1


class PruningDelay:
    """Holds pruning back after a new version, until the next groups have started or for a second.

    While a large file is deleted, syncs wait for the file system's journal, and groups start only after one.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._deadline: float | None = None

    def is_over(self, has_moved_on: bool, groups_started: bool) -> bool:
        """Ask after each plan. It is true once for all the moves since the last time."""
        if has_moved_on and self._deadline is None:
            self._deadline = self._clock() + _LONGEST_DELAY_S
        if self._deadline is None or not (groups_started or self._clock() >= self._deadline):
            return False
        self._deadline = None
        return True


class Pruner:
    """It goes by what is on disk, so a kill at any point loses nothing. Its methods block."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._settings, self._folder = config.trainer, folder
        self._criterion = criterion_of(config)
        self._journal = JournalReader(folder.evals, EvalLine)
        self._lines: dict[int, EvalLine] = {}
        self._has_warned = False

    def prune(
        self, newest: int, leases: Collection[int], in_use: Collection[int], held: Collection[int]
    ) -> None:
        """`in_use` are the versions that workers may yet load, and `held` those that they have."""
        if self._criterion:
            self._keep_only_best(self._criterion, newest, leases)
        spared = kept_steps.marked_steps(self._folder)
        remove_old_versions(self._folder, newest, {*leases, *in_use, *spared}, held)

    def _keep_only_best(self, criterion: Criterion, newest: int, leases: Collection[int]) -> None:
        folder, name = self._folder, self._settings.keep.best or ""
        best, candidates = self._best_on_disk(criterion), kept_steps.candidates(folder, name)
        if best and best not in candidates:  # as the last step is, or the one that a branch began from
            kept_steps.mark(folder, best, "best", name)
        losers = [step for step in candidates if step <= newest and step not in leases and step != best]
        for step in losers:
            kept_steps.unmark(folder, step, "best")
        if losers:
            kept_steps.remove_old_checkpoints(folder, self._settings.keep_checkpoints, among=losers)

    def _best_on_disk(self, criterion: Criterion) -> int | None:
        new = (line for line in self._journal.new_lines() if line.env == criterion.env)
        self._lines |= {line.version: line for line in own_lines(self._folder, new)}
        there = (self._lines[step] for step in versions_on_disk(self._folder) if step in self._lines)
        if not (best := best_line(there, criterion)):
            return None
        if criterion.part and best.metrics.get(criterion.part) is None and not self._has_warned:
            self._has_warned = True
            problem = missing_part(best, criterion.part)
            announce(
                self._folder, [f"Warning: {problem}\nUntil it does, the step with the best score is kept."]
            )
        return best.version
