"""Notices a child that is frozen or silent. It runs in the supervisor, outside any role's own loop."""

import math
import time
from pathlib import Path

from paceline._core.config.schema import OrchestratorConfig
from paceline._core.process.children import is_frozen
from paceline._core.runfolder.registry import Role

_SCANS_PER_PATIENCE = 20


class Watchdog:
    def __init__(
        self, role: Role, pid: int, heartbeat: Path, beat_patience_s: float | None, config: OrchestratorConfig
    ) -> None:
        self._role, self._pid, self._heartbeat = role, pid, heartbeat
        self._frozen_patience_s = config.silence_s
        self._beat_patience_s = beat_patience_s or config.silence_s
        self._start_patience_s = config.give_up_s if beat_patience_s else math.inf
        self._last_beat = heartbeat.stat().st_mtime_ns
        now = time.monotonic()
        self._beaten_at, self._moving_at, self._looked_at = now, now, now
        self._was_frozen, self._next_scan = False, now

    def stall_reason(self) -> str | None:
        """Why the child must be killed, or None if it is healthy."""
        now, found = time.monotonic(), self._heartbeat.stat()
        beat, has_started = found.st_mtime_ns, found.st_size > 0
        # If we were suspended ourselves, as a scheduler does to a whole job, the child is not to blame.
        was_away = now - self._looked_at > self._frozen_patience_s / 2
        self._looked_at = now
        frozen = self._is_frozen(now)
        if was_away or not frozen:
            self._moving_at = now
        if was_away or frozen or beat != self._last_beat:
            self._beaten_at, self._last_beat = now, beat
        if now - self._moving_at > self._frozen_patience_s:
            return f"it was frozen for {self._frozen_patience_s:g} s"
        if not has_started and now - self._beaten_at > self._start_patience_s:
            return f"it did not start within {self._start_patience_s:g} s"
        if has_started and now - self._beaten_at > self._beat_patience_s:
            return f"it was silent for {self._beat_patience_s:g} s"
        return None

    def _is_frozen(self, now: float) -> bool:
        """Finding the children reads every process of the machine, so an answer of no is kept for a while."""
        if self._was_frozen or now >= self._next_scan:
            # The orchestrator watches its runners itself, and what envs start is their own affair.
            self._was_frozen = is_frozen(self._pid, or_its_children=self._role != "orchestrator")
            self._next_scan = now + self._frozen_patience_s / _SCANS_PER_PATIENCE
        return self._was_frozen
