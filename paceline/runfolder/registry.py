"""How roles find each other: each process notes its id and addresses in the run folder."""

import os
import socket
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from paceline.runfolder.files import write_atomically
from paceline.runfolder.layout import RunFolder

Role = Literal["orchestrator", "runner", "worker", "trainer", "sender"]


class Registration(msgspec.Struct, frozen=True, kw_only=True):
    role: Role
    host: str
    pid: int
    started_at: float
    url: str | None = None
    samples_address: str | None = None
    index: int | None = None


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
    )
    write_atomically(_file(folder, entry), msgspec.json.encode(entry), durable=False)


def registered(folder: RunFolder, role: Role | None = None) -> list[Registration]:
    """Oldest first, without those known to have ended. Processes on other hosts cannot be checked."""
    return [entry for entry in _entries(folder, role) if not _has_ended(entry)]


def forget_ended(folder: RunFolder) -> None:
    for entry in filter(_has_ended, _entries(folder, None)):
        _file(folder, entry).unlink(missing_ok=True)


def _file(folder: RunFolder, entry: Registration) -> Path:
    return folder.live / "processes" / f"{entry.role}-{entry.host}-{entry.pid}.json"


def _entries(folder: RunFolder, role: Role | None) -> list[Registration]:
    entries = []
    for path in (folder.live / "processes").glob(f"{role or '*'}-*.json"):
        try:
            entries.append(msgspec.json.decode(path.read_bytes(), type=Registration))
        except (OSError, msgspec.DecodeError):  # just removed, or torn by a power cut
            continue
    return sorted(entries, key=lambda entry: (entry.started_at, entry.pid))


def _has_ended(entry: Registration) -> bool:
    if entry.host != socket.gethostname():
        return False
    try:
        process = psutil.Process(entry.pid)
        # Start times shift when the clock is set, so only a large gap means that the id was reused.
        return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - entry.started_at) > 60
    except psutil.Error:
        return True
