"""Writes checkpoints and versions without filling the page cache, and without a long fsync at the end.

Taking fresh pages can cost more than the write itself. In a virtual machine that hands free memory back to
its host, it costs several times as much.
"""

import contextlib
import io
import os
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from paceline._core.process.background import BackgroundJob
from paceline._core.runfolder.files import sync

_STRETCH_BYTES = 32 << 20


def write_durably(path: Path, chunks: Iterable[bytes | memoryview], outdated: Path | None = None) -> None:
    """Writes a new file and syncs it. The disk takes the earlier chunks while the later ones are made.

    The `outdated` file gives up its cached pages bit by bit, so that the new one takes the same memory.
    """
    with path.open("xb") as file, ThreadPoolExecutor(1) as thread:
        syncing: Future[None] = Future()
        syncing.set_result(None)
        written = stretch_end = 0
        for chunk in chunks:
            if written >= stretch_end:
                stretch_end = written + _STRETCH_BYTES
                if outdated:
                    _drop_cached_pages(outdated, stretch_end)
                if written and syncing.done():
                    syncing.result()  # the kernel reports a failed write only once
                    syncing = thread.submit(os.fsync, file.fileno())
            written += file.write(chunk)
        syncing.result()
    sync(path)


def _drop_cached_pages(path: Path, end: int) -> None:
    """Pages that a reader has mapped stay. The file may be gone."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, end, os.POSIX_FADV_DONTNEED)


def uncached_writer(folder: Path, **options: Any) -> dcp.FileSystemWriter:
    """For a checkpoint, which is seldom read again, and would push out the versions that workers need."""
    writer = dcp.FileSystemWriter(folder, **options)
    if hasattr(os, "posix_fadvise"):
        writer.fs = _UncachedFileSystem()
    return writer


class _UncachedFileSystem(FileSystem):
    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[io.IOBase, None, None]:
        with io.BufferedWriter(_UncachedFile(path, mode)) if "w" in mode else Path(path).open(mode) as stream:
            yield stream  # type: ignore[misc]


class _UncachedFile(io.FileIO):
    """The disk takes one stretch while the next is written, so at most two are in the cache."""

    def __init__(self, path: str | os.PathLike[str], mode: str) -> None:
        super().__init__(path, mode)
        self._syncing, self._stretch_end = BackgroundJob(), _STRETCH_BYTES

    def write(self, data: Any) -> int:
        written = super().write(memoryview(data).cast("B")[:_STRETCH_BYTES])
        if (end := self.tell()) >= self._stretch_end:
            self._stretch_end = end + _STRETCH_BYTES
            self._syncing.wait()
            self._syncing.start(self._sync_and_drop, end)
        return written

    def close(self) -> None:
        try:
            if not self.closed:
                self._syncing.wait()
        finally:
            super().close()

    def _sync_and_drop(self, end: int) -> None:
        os.fsync(self.fileno())  # only pages that are on the disk can be dropped
        os.posix_fadvise(self.fileno(), 0, end, os.POSIX_FADV_DONTNEED)
