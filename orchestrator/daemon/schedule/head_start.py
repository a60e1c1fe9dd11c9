"""Holds an eval back for a moment on a run's only worker, so that it runs while the trainer has work.

The worker would otherwise finish the eval and the training groups together, with the trainer idle until then.
"""

from collections.abc import Callable

_LONGEST_S = 5


class HeadStart:
    """The training groups' head start over each eval."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lease: int | None = None
        self._began_at = 0.0
        self._is_over = False

    def goes_on(self, lease: int, serving: int, training_plays: bool) -> bool:
        """It begins once the worker has the eval's version, before which the eval could not run anyway."""
        if serving != lease:
            return serving < lease
        if lease != self._lease:
            self._lease, self._began_at, self._is_over = lease, self._clock(), False
        if not (training_plays and 0 <= self._clock() - self._began_at < _LONGEST_S):
            self._is_over = True
        return not self._is_over
