"""Notices a child that is alive but does nothing. It runs in the supervisor, outside any role's own loop."""

import contextlib
import time
from pathlib import Path

import psutil

from paceline.config.schema import OrchestratorConfig
from paceline.runfolder.registry import Role


class Watchdog:
    def __init__(self, role: Role, pid: int, heartbeat: Path, config: OrchestratorConfig) -> None:
        self._role, self._pid, self._heartbeat = role, pid, heartbeat
        self._frozen_patience_s = config.silence_s
        # The trainer beats between passes, and a pass or a save can be long.
        self._beat_patience_s = config.stall_s if role == "trainer" else config.silence_s
        self._last_beat: int | None = None
        self._beaten_at = self._moving_at = self._looked_at = time.monotonic()

    def complaint(self) -> str | None:
        now, beat = time.monotonic(), self._read_beat()
        # If we were suspended ourselves, as a scheduler does to a whole job, the child is not to blame.
        was_away, self._looked_at = now - self._looked_at > self._frozen_patience_s / 2, now
        if was_away or not self._is_frozen():
            self._moving_at = now
        if was_away or beat is None or beat != self._last_beat:
            self._beaten_at, self._last_beat = now, beat
        if now - self._moving_at > self._frozen_patience_s:
            return f"it was frozen for {self._frozen_patience_s:g} s"
        if now - self._beaten_at > self._beat_patience_s:
            return f"it was silent for {self._beat_patience_s:g} s"
        return None

    def _read_beat(self) -> int | None:
        """None for a role that has no heartbeat, or is still starting."""
        try:
            return self._heartbeat.stat().st_mtime_ns
        except OSError:
            return None

    def _is_frozen(self) -> bool:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            # The orchestrator watches its runners itself, and what envs start is their own affair.
            family = [] if self._role == "orchestrator" else process.children(recursive=True)
            return any(each.status() == psutil.STATUS_STOPPED for each in (process, *family))
        return False
