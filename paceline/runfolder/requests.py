"""An operator's requests. They go through the run folder, so whoever may write there may steer the run."""

import uuid

from paceline.runfolder.files import write_atomically
from paceline.runfolder.layout import RunFolder


def is_paused(folder: RunFolder) -> bool:
    return (folder.path / "paused").exists()


def set_paused(folder: RunFolder, paused: bool) -> None:
    if paused:
        write_atomically(folder.path / "paused", b"")
    else:
        (folder.path / "paused").unlink(missing_ok=True)


def ask_to_stop(folder: RunFolder) -> None:
    write_atomically(folder.live / "stop", uuid.uuid4().hex.encode(), durable=False)


def latest_stop(folder: RunFolder) -> str:
    """A supervisor stops when this changes, so an old request cannot stop a resumed run."""
    return _read(folder, "stop")


def ask_for_checkpoint(folder: RunFolder, step: int) -> None:
    write_atomically(folder.live / "checkpoint", b"%d" % step, durable=False)


def wanted_checkpoint(folder: RunFolder) -> int:
    return int(_read(folder, "checkpoint") or 0)


def _read(folder: RunFolder, name: str) -> str:
    try:
        return (folder.live / name).read_text()
    except FileNotFoundError:
        return ""
