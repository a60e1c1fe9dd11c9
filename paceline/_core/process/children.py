"""Starts Python children, and ends them with all that they started.

A child's environment gets a unique mark, which its descendants inherit even if they leave its session.
"""

import contextlib
import os
import resource
import signal
import sys
import time
import uuid

import psutil

LAUNCH_VARIABLE = "PACELINE_LAUNCH"
"""The same for all the children of one supervisor."""
RESTART_VARIABLE = "PACELINE_IS_RESTART"
"""Set for a child that replaces one which failed."""
CORES_VARIABLE = "PACELINE_SHARED_CORES"
"""The cores that the run may use. Without it, a process keeps to its own threads."""
DUMP_SIGNAL = signal.SIGUSR2
"""Makes a role write its Python stacks to its log."""

_MARKS = "PACELINE_MARKS"
_PATIENCE_S = 10
_DESCRIPTORS = 65_536
_DUMP_S = 0.2


def python_command(module: str, *arguments: object) -> list[str]:
    """The command to run a module. `-P` keeps a user's trainer.py from shadowing our packages."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def raise_descriptor_limit() -> None:
    """Raises the limit on open files, for children too. Each turn in flight holds a connection."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_DESCRIPTORS, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def is_frozen(pid: int, *, or_its_children: bool = False) -> bool:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        family = process.children(recursive=True) if or_its_children else []
        return any(each.status() == psutil.STATUS_STOPPED for each in (process, *family))
    return False


def is_restart() -> bool:
    return RESTART_VARIABLE in os.environ


def request_stack_dump(pid: int) -> None:
    """Makes a role that is about to be killed write to its log where each of its threads is."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, DUMP_SIGNAL)
        time.sleep(_DUMP_S)


def new_mark() -> str:
    return uuid.uuid4().hex


def marked_environment(*marks: str) -> dict[str, str]:
    return {**os.environ, _MARKS: " ".join([*os.environ.get(_MARKS, "").split(), *marks])}


def kill_family(mark: str, leader: int | None = None) -> None:
    """Kills every process with this mark, and the process group of `leader`, where some may lack it."""
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        family = _family(mark)
        if leader:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(leader, signal.SIGKILL)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if not family or time.monotonic() > deadline:
            return
        time.sleep(0.02)


def _family(mark: str) -> set[psutil.Process]:
    family = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process not in family and mark in process.environ().get(_MARKS, ""):
                family.add(process)
                family.update(process.children(recursive=True))
    return family


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    hint = " (out of memory?)" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code}, {signal.strsignal(-code)}{hint}"
