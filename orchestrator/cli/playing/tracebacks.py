"""Tracebacks that show an env's own code, without the frames that only call it."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
import traceback
from pathlib import Path

import paceline
from orchestrator.cli.columns import printable
from paceline._core.config.secrets import scrubbed

_ROOT = Path(paceline.__file__).parents[1]
_PLUMBING = [
    *(_ROOT / package for package in ("paceline", "orchestrator", "renderer", "inference")),
    *(Path(str(package.__file__)).parent for package in (asyncio, concurrent.futures)),
    *(Path(str(module.__file__)) for module in (contextlib, threading)),
]
_BUILT_IN_ENVS = _ROOT / "paceline" / "envs"


def own_traceback(error: BaseException) -> str:
    described = traceback.TracebackException.from_exception(error)
    pending = [described]
    while pending:
        each = pending.pop()
        each.stack[:] = [frame for frame in each.stack if _is_shown(Path(frame.filename))]
        pending += filter(None, [each.__cause__, each.__context__, *(each.exceptions or ())])
    return printable(scrubbed("".join(described.format()).rstrip()))


class TracebackPrinter(logging.Handler):
    """Prints the runner's warnings among the turns. The runner logs each failure of a hook as it happens."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"\n{printable(scrubbed(record.getMessage()))}", flush=True)
        if record.exc_info and (error := record.exc_info[1]):
            print(own_traceback(error), flush=True)


def _is_shown(file: Path) -> bool:
    return file.is_relative_to(_BUILT_IN_ENVS) or not any(map(file.is_relative_to, _PLUMBING))
