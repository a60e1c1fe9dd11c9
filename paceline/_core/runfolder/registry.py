"""How roles find each other: each process notes its id and addresses in the run folder."""

import contextlib
import functools
import os
import socket
import threading
import time
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from paceline._core.runfolder.files import write_atomically
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import entries_of

Role = Literal["orchestrator", "runner", "worker", "trainer", "sender", "teacher"]

_RENEW_EVERY_S = 30
_READ_AGAIN_S = 30
_LAPSE_S = 120
"""A process on another host counts as ended once its file has not been renewed for this long."""


class Registration(msgspec.Struct, frozen=True, kw_only=True):
    """One running process: its role, where it runs, and its addresses."""

    role: Role
    host: str
    pid: int
    started_at: float
    url: str | None = None
    samples_address: str | None = None
    index: int | None = None
    pid_space: int | None = None
    """Containers on a host's network share its name, but cannot see each other's processes."""

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname() and self.pid_space in (None, _own_pid_space())


def register(
    folder: RunFolder,
    role: Role,
    *,
    url: str | None = None,
    samples_address: str | None = None,
    index: int | None = None,
) -> None:
    entry = Registration(
        role=role,
        host=socket.gethostname(),
        pid=os.getpid(),
        started_at=psutil.Process().create_time(),
        url=url,
        samples_address=samples_address,
        index=index,
        pid_space=_own_pid_space(),
    )
    path, data = _file(folder, entry), msgspec.json.encode(entry)
    write_atomically(path, data, durable=False)
    _read.cache_clear()  # an earlier entry of this process may have had the same name and inode
    forget_ended(folder)
    threading.Thread(target=_keep_renewing, args=(path, data), name="registration", daemon=True).start()


def registered(folder: RunFolder, role: Role | None = None) -> list[Registration]:
    """The running processes, oldest first."""
    return [entry for entry, has_ended in _entries(folder) if role in (None, entry.role) and not has_ended]


def count_registered(folder: RunFolder) -> int:
    """A cheap count of the processes. It reads no file, so it includes those that have just ended."""
    return len(_listing(folder))


def forget_ended(folder: RunFolder) -> None:
    for entry, has_ended in _entries(folder):
        if has_ended:
            _file(folder, entry).unlink(missing_ok=True)


def _keep_renewing(path: Path, data: bytes) -> None:
    while True:
        time.sleep(_RENEW_EVERY_S)
        with contextlib.suppress(OSError):
            try:
                os.utime(path)
            except FileNotFoundError:  # we were cut off for so long that another host took us for ended
                if path.parent.exists():
                    write_atomically(path, data, durable=False)


def _file(folder: RunFolder, entry: Registration) -> Path:
    space = f"-{entry.pid_space}" if entry.pid_space else ""
    return folder.live / "processes" / f"{entry.role}-{entry.host}-{entry.pid}{space}.json"


@functools.cache
def _own_pid_space() -> int | None:
    with contextlib.suppress(OSError):
        return Path("/proc/self/ns/pid").stat().st_ino
    return None


def _entries(folder: RunFolder) -> list[tuple[Registration, bool]]:
    """Each entry, and whether its process has ended. Clocks differ, so the freshest file sets the time."""
    renewed_at, period = {}, time.monotonic() // _READ_AGAIN_S
    for file in _listing(folder):
        with contextlib.suppress(OSError, msgspec.DecodeError):  # just removed, or torn by a power cut
            entry, modified_at = _read(file.path, file.inode(), period)
            renewed_at[entry] = modified_at
    now = max(renewed_at.values(), default=0)
    return [
        (entry, _has_ended(entry) if entry.is_here else now - renewed_at[entry] > _LAPSE_S)
        for entry in sorted(renewed_at, key=lambda entry: (entry.started_at, entry.pid))
    ]


def _listing(folder: RunFolder) -> list[os.DirEntry[str]]:
    return [file for file in entries_of(folder.live / "processes") if file.name.endswith(".json")]


@functools.lru_cache(maxsize=4096)
def _read(path: str, inode: int, period: float) -> tuple[Registration, float]:
    """Cached by file and period, so that most looks at a hundred processes cost only the listing."""
    with Path(path).open("rb") as file:  # NFS tells an open file's time afresh, but a path's from its cache
        return msgspec.json.decode(file.read(), type=Registration), os.fstat(file.fileno()).st_mtime


def _has_ended(entry: Registration) -> bool:
    try:
        process = psutil.Process(entry.pid)
        # Start times shift when the clock is set, so only a large gap means that the id was reused.
        return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - entry.started_at) > 60
    except psutil.Error:
        return True
