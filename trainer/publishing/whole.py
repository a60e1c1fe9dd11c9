"""Writes a whole version from all ranks at once.

Each file has one writer, since NFS does not promise to keep two machines' writes to one file apart. A tensor
that is cut across ranks flows to its writer in chunks, so no rank holds it.
"""

import contextlib
import os
from collections.abc import Callable, Container, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import torch
import torch.distributed as dist

from paceline._core.models.checkpoint import files
from trainer.page_cache import write_durably
from trainer.publishing.placement import Placement
from trainer.publishing.shard import Bytes, Shard
from trainer.ranks import Ranks

_WRITERS_PER_FILE_SIZE = 128
"""A writer gets at least this share of a full file, so that a tiny model stays in one."""

OwnChunks = Callable[[str], Iterator[Bytes]]


class WholeWriter:
    """Every rank must make the same calls."""

    def __init__(self, shard: Shard, ranks: Ranks, own_chunks: OwnChunks) -> None:
        self._shard, self._rank, self._own_chunks = shard, ranks.rank, own_chunks
        self._tensors = shard.placement.tensors
        self._writers = _writers(shard.placement, ranks.count)
        self._files = self._split_into_files()
        self._threads = ThreadPoolExecutor(2)

    @property
    def weight_map(self) -> dict[str, str]:
        return {name: file for file, names in self._files.items() for name in names}

    def write(self, folder: Path, previous: Path | None) -> None:
        """`previous` is the last version that this wrote, whose carried tensors need no writing again."""
        jobs = self._threads.submit(self._send), self._threads.submit(self._write_files, folder, previous)
        for job in wait(jobs, return_when=FIRST_EXCEPTION).done:
            job.result()

    def _send(self) -> None:
        # Senders and writers all go by one order of the tensors, so none can wait in a circle.
        for name in self._in_order(self._shard.pieces):
            if (writer := self._writers[name]) != self._rank:
                for chunk in self._checked_chunks(name):
                    dist.send(torch.from_numpy(chunk), writer, self._shard.group)

    def _write_files(self, folder: Path, previous: Path | None) -> None:
        for file, names in self._files.items():
            if self._writers[names[0]] != self._rank:
                continue
            if previous and self._shard.carried.issuperset(names):
                with contextlib.suppress(OSError):  # not every file system has hard links
                    os.link(previous / file, folder / file)
                    continue
            headers = {name: (self._tensors[name].dtype, self._tensors[name].shape) for name in names}
            contents = files.file_contents(headers, self._arrivals)
            write_durably(folder / file, contents, outdated=previous and previous / file)

    def _arrivals(self, name: str) -> Iterator[Bytes]:
        tensor, step = self._tensors[name], self._shard.chunk_values
        for rank, _, size in tensor.pieces:
            if rank == self._rank:
                yield from self._checked_chunks(name)
                continue
            for start in range(0, size, step):
                chunk = torch.empty(min(step, size - start) * tensor.dtype.itemsize, dtype=torch.uint8)
                dist.recv(chunk, rank, self._shard.group)
                yield chunk.numpy()

    def _checked_chunks(self, name: str) -> Iterator[Bytes]:
        for chunk in self._own_chunks(name):
            self._shard.require_finite(name, chunk)
            yield chunk

    def _in_order(self, among: Container[str]) -> list[str]:
        """Wider types come first, which keeps each tensor aligned in its file."""
        names = [name for name in self._tensors if name in among]
        return sorted(names, key=lambda name: -self._tensors[name].dtype.itemsize)

    def _split_into_files(self) -> dict[str, list[str]]:
        groups: dict[tuple[bool, int], dict[str, int]] = {}
        for name in self._in_order(self._tensors):
            key = name in self._shard.carried, self._writers[name]
            groups.setdefault(key, {})[name] = self._tensors[name].nbytes
        is_shared = len(set(self._writers.values())) > 1
        split = files.split_into_files(*(groups[key] for key in sorted(groups)), keep_apart=is_shared)
        return {file: self._in_order(set(names)) for file, names in split.items()}


def _writers(placement: Placement, ranks: int) -> dict[str, int]:
    """A tensor stays on the rank that has all of it. The others go to whichever has the least so far."""
    count = min(ranks, 1 + placement.nbytes * _WRITERS_PER_FILE_SIZE // files.FILE_BYTES)
    loads, writers = [0] * count, {}
    for name, tensor in placement.tensors.items():
        if len(tensor.pieces) == 1 and tensor.pieces[0].rank < count:
            writers[name] = tensor.pieces[0].rank
            loads[writers[name]] += tensor.nbytes
    for name, tensor in placement.tensors.items():
        if name not in writers:
            writers[name] = loads.index(min(loads))
            loads[writers[name]] += tensor.nbytes
    return writers
