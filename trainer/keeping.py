"""Decides which steps `trainer.keep` holds. The orchestrator lets go of those that an eval finds worse."""

from paceline._core.config.best import criterion_of
from paceline._core.config.schema import Config
from paceline._core.runfolder import kept_steps
from paceline._core.runfolder.layout import RunFolder
from trainer.ranks import Ranks


class Keeper:
    """Every rank must make the same calls. The first decides, since only it knows the live settings."""

    def __init__(self, folder: RunFolder, ranks: Ranks, replay_until: int) -> None:
        self._folder, self._ranks, self._replay_until = folder, ranks, replay_until
        for step, reasons in kept_steps.marked_steps(folder).items() if ranks.is_first else ():
            for reason in reasons if step > replay_until else ():  # marked, but never published
                kept_steps.unmark(folder, step, reason)

    def keeps(self, step: int, live: Config) -> bool:
        """Whether the step needs a checkpoint. Call it before the step is published."""
        is_kept = self._ranks.is_first and self._mark(step, live)
        return bool(int(self._ranks.broadcast(b"%d" % is_kept)))

    def _mark(self, step: int, live: Config) -> bool:
        if step <= self._replay_until:  # the kill may have come between its version and its checkpoint
            return step in kept_steps.marked_steps(self._folder)
        keep, criterion = live.trainer.keep, criterion_of(live)
        is_multiple = keep.every > 0 and step % keep.every == 0
        may_be_best = criterion is not None and criterion.env in live.eval.due_at(step)
        if is_multiple:
            kept_steps.mark(self._folder, step, "every")
        if may_be_best:
            kept_steps.mark(self._folder, step, "best", keep.best or "")
        return is_multiple or may_be_best
