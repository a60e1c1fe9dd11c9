"""Shows the supervisor that a role's main loop still turns, by touching a file that it watches."""

import contextlib
import os
import time
from pathlib import Path

FILE_VARIABLE = "PACELINE_HEARTBEAT_FILE"
_EVERY_S = 0.5


class Heartbeat:
    def __init__(self) -> None:
        self._path, self._due = os.environ.get(FILE_VARIABLE), 0.0

    def beat(self) -> None:
        if self._path and time.monotonic() > self._due:
            self._due = time.monotonic() + _EVERY_S
            with contextlib.suppress(OSError):
                Path(self._path).touch()
