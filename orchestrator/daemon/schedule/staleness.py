"""Holds groups back so that none is trained more than `max_staleness` steps late. None is discarded.

A group from version v is due by step v + max_staleness + 1. `can_admit` holds a new group back from starting,
and `can_commit` holds a finished group back from a batch whose slots an older, nearly stale group needs.
Invariant: for every step d, the outstanding groups that are due by d fit in the free slots up to d.
"""

from collections import Counter


class StalenessBound:
    """The slots of the coming steps, and how many outstanding groups are due by each."""

    def __init__(self, per_step: int, max_staleness: int, lookahead: int, last_step: int) -> None:
        self._per_step, self._last_step = per_step, last_step
        self._max_staleness, self._lookahead = max_staleness, lookahead
        self._due: Counter[int] = Counter()
        self.open_step = 1
        self.filled = 0

    @property
    def step_is_full(self) -> bool:
        return self.filled >= self._per_step

    @property
    def outstanding(self) -> int:
        return self._due.total()

    @property
    def next_step(self) -> int:
        """The step that one more group would enter, if all finished in order."""
        return self.open_step + (self.filled + self.outstanding) // self._per_step

    @property
    def finished_step(self) -> int:
        """The last step that is sure to be finished when one more group is admitted, whatever the timing."""
        return max(0, self.next_step - self._lookahead - 1)

    def can_admit(self, version: int) -> bool:
        return self._due.total() < self._free_through(min(version + self._lookahead + 1, self._last_step))

    def can_requeue(self, version: int) -> bool:
        """Whether one more group from `version` keeps the invariant. Call it for the oldest groups first."""
        return self._due.total() < self._free_through(self._due_step(version))

    def reserve(self, version: int) -> None:
        self._due[self._due_step(version)] += 1

    def release(self, version: int) -> None:
        self._due -= Counter([self._due_step(version)])

    def can_commit(self, version: int) -> bool:
        """Whether the groups that are due sooner than this one can spare a slot."""
        if self.open_step > self._last_step:
            return False
        owed = 0
        for step in sorted(step for step in self._due if step < self._due_step(version)):
            owed += self._due[step]
            if owed >= self._free_through(step):
                return False
        return True

    def commit(self, version: int) -> None:
        self.release(version)
        self.filled += 1

    def open_next_step(self) -> None:
        self.open_step, self.filled = self.open_step + 1, 0

    def _due_step(self, version: int) -> int:
        return version + self._max_staleness + 1

    def _free_through(self, step: int) -> int:
        return (step - self.open_step + 1) * self._per_step - self.filled
