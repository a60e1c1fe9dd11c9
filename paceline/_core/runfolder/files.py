"""File operations that leave either the old state or the new one after a crash."""

import fcntl
import functools
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from paceline._core.errors import FatalError
from paceline._core.process.heartbeat import note_progress
from paceline._core.runfolder.lookup import entries_of, is_there, read_if_there

_PARTIAL = ".partial-"
_SYNCS_AT_ONCE = 32  # on a shared disk, an fsync is mostly a wait for the server


def write_atomically(path: Path, data: bytes, *, durable: bool = True, mode: int = 0o666) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    _replace(path, data, durable, mode)
    if durable:
        sync(path.parent)


def write_if_changed(path: Path, data: bytes, *, durable: bool = True, mode: int = 0o666) -> None:
    if read_if_there(path) != data:
        write_atomically(path, data, durable=durable, mode=mode)


def write_all_atomically(contents: Mapping[Path, bytes]) -> None:
    """Writes many files durably, with their fsyncs in parallel. Each file is either whole or absent."""
    folders = {path.parent for path in contents}
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
        list(threads.map(_replace, contents.keys(), contents.values()))
    for folder in folders:
        sync(folder)


def _replace(path: Path, data: bytes, durable: bool = True, mode: int = 0o666) -> None:
    temporary = path.with_name(f"{_PARTIAL}{uuid.uuid4().hex}")
    try:
        with open(temporary, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            file.write(data)
            if durable:
                file.flush()
                _sync_descriptor(file.fileno())
        temporary.rename(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


@contextmanager
def reporting_damage(path: Path, if_deleted: str) -> Iterator[None]:
    """Turns a failure to decode `path` into an error that says what deleting the file would do."""
    try:
        yield
    except (ValueError, msgspec.DecodeError) as error:
        raise FatalError(f"{path} is damaged; delete it to {if_deleted}: {error}") from None


def staging_folder(final: Path) -> Path:
    """The folder in which to build `final`, until `commit_folder` renames it. The same for all ranks."""
    return final.with_name(_PARTIAL + final.name)


def commit_folder(final: Path) -> None:
    staging = staging_folder(final)
    sync_tree(staging)
    staging.rename(final)
    sync(final.parent)


def sync_tree(folder: Path) -> None:
    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
        list(threads.map(sync, [*folder.rglob("*"), folder]))


def remove_folder(folder: Path) -> None:
    """Removes a folder. It is renamed first, so that no reader finds half of it under the old name."""
    doomed = folder.with_name(f"{_PARTIAL}{uuid.uuid4().hex}")
    folder.rename(doomed)
    _delete(doomed)


def remove_partial_folders(parent: Path) -> None:
    for leftover in parent.glob(f"{_PARTIAL}*"):
        _delete(leftover)


def _delete(folder: Path) -> None:
    """Deletes file by file and notes progress, since a large model may take long."""
    with suppress(OSError):
        for path in () if folder.is_symlink() else folder.iterdir():
            path.unlink()
            note_progress()
    shutil.rmtree(folder, ignore_errors=True)


def numbered_folders(parent: Path) -> list[int]:
    return sorted(int(entry.name) for entry in entries_of(parent) if entry.name.isdecimal())


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def _sync_descriptor(descriptor: int) -> None:
    os.fsync(descriptor)
    note_progress()


class Locked(Exception):
    """Another process holds the lock."""


@contextmanager
def exclusive_lock(path: Path, patience_s: float = 2.0) -> Iterator[int]:
    """A file lock, held while its descriptor is open in any process. It waits out `is_locked`'s probes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + patience_s
    with path.open("a") as file:
        while not _try_lock(file.fileno(), fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise Locked(path)
            time.sleep(0.05)
        yield file.fileno()


def is_locked(path: Path) -> bool:
    if not is_there(path):
        return False
    try:
        with path.open() as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
