"""The files that hold the per-token arrays of training groups: large, and only for the trainer."""

import logging
from pathlib import Path

import msgspec

from orchestrator.results.ledger.ledger import Ledger
from paceline._core.errors import FatalError
from paceline._core.records import GroupArrays
from paceline._core.runfolder.files import numbered_folders
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import entries_of

log = logging.getLogger(__name__)


def read_arrays(folder: RunFolder, group_id: int) -> GroupArrays | None:
    """None if the file is gone, as when a torn checkpoint makes the trainer go back further than planned."""
    path = folder.group_arrays(group_id)
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=GroupArrays)
    except FileNotFoundError:
        log.warning("%s is gone, so group %d is trained without router replay", path, group_id)
        return None
    except msgspec.DecodeError as error:
        raise FatalError(f"{path} is damaged; delete it to train on the group without it: {error}") from None


def obsolete_array_files(folder: RunFolder, ledger: Ledger, keep_checkpoints: int) -> list[Path]:
    """Those that no replay from a kept checkpoint would read. Call it on the thread that writes them."""
    if not (files := [Path(entry.path) for entry in entries_of(folder.arrays)]):
        return []
    oldest = min(numbered_folders(folder.checkpoints)[-keep_checkpoints:], default=0)
    groups = ledger.open_groups("train") + ledger.groups_after_step(oldest)
    needed = {folder.group_arrays(group.id) for group in groups}
    return [path for path in files if path not in needed]


def remove_files(paths: list[Path]) -> None:
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:  # it is tried again after the next step
            log.warning("cannot remove %s: %s", path, error)
