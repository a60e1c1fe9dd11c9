"""Copies from a run that may be live. It deletes old folders, but files that are open stay readable."""

import contextlib
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import StoredVersions

OpenFiles = dict[str, BinaryIO]
"""A folder's files, by their paths within it."""


def open_all(top: Path, stack: ExitStack) -> OpenFiles:
    """Opens every file of a folder. Raises `FileNotFoundError` if the folder went before all were open."""
    paths = (path for path in top.rglob("*") if not path.is_dir())
    opened: OpenFiles = {str(path.relative_to(top)): stack.enter_context(path.open("rb")) for path in paths}
    top.stat()  # a folder is renamed before its first file is deleted
    return opened


def open_version(folder: RunFolder, version: int, stack: ExitStack) -> list[OpenFiles]:
    """The files of the last whole version up to this one, then of each patch since. Empty if it is gone."""
    while chain := StoredVersions(folder).chain(version):
        tops = [folder.version(chain.whole or 0), *map(folder.patch, chain.patches)]
        try:
            return [open_all(top, stack) for top in tops]
        except FileNotFoundError:
            if StoredVersions(folder).chain(version) == chain:
                raise
    return []


def copy_file(source: BinaryIO, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as copy:
        shutil.copyfileobj(source, copy, 16 << 20)


def link_or_copy(source: BinaryIO, target: Path) -> None:
    """For a file that neither side will ever change."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # another file system, one without links, or a file that is gone
        os.link(os.path.realpath(source.name), target)
        return
    copy_file(source, target)
