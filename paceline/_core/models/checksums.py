"""Checksums of weights, computed where the tensors are and at the speed of memory."""

import hashlib
import json

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_WORD_BYTES = 8
_ROW_WORDS = 4096
_ROW_BYTES = _WORD_BYTES * _ROW_WORDS


def checksum(tensor: Tensor) -> str:
    return hash_summaries([summarize(tensor)])[0]


def summarize(tensor: Tensor) -> Tensor:
    """Bytes that stand for the tensor: its tail, and the sum of each 32 KiB.

    That catches faults, not forgeries. They stay on the tensor's device, so this never waits for a GPU.
    """
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    in_rows = len(data) - len(data) % _ROW_BYTES
    if not in_rows:
        return data.clone()
    if data.storage_offset() % _WORD_BYTES:
        data = data.clone()
    sums = data[:in_rows].view(torch.int64).view(-1, _ROW_WORDS).sum(1)
    return torch.cat([data[in_rows:], sums.view(torch.uint8)])


def hash_summaries(summaries: list[Tensor]) -> list[str]:
    """Turns summaries into checksums, with one copy from their device for all."""
    return [_hash(each) for each in on_host(summaries)]


def on_host(summaries: list[Tensor]) -> list[NDArray[np.uint8]]:
    if not summaries:
        return []
    return [each.numpy() for each in torch.cat(summaries).cpu().split([len(each) for each in summaries])]


def _hash(summary: NDArray[np.uint8]) -> str:
    return hashlib.sha256(summary.data).hexdigest()[:16]


class Summary:
    """What `summarize` gives, in a form that adds up: over a tensor's pieces, and over its changes."""

    def __init__(self, nbytes: int, words: NDArray[np.uint64] | None = None) -> None:
        """Of a tensor of zeros, unless `words` says otherwise."""
        self._nbytes, self._rows, self._tail_bytes = nbytes, *divmod(nbytes, _ROW_BYTES)
        self.words = np.zeros(self.word_count(nbytes), np.uint64) if words is None else words
        """The sum of each row, and then the tail."""

    @staticmethod
    def word_count(nbytes: int) -> int:
        return nbytes // _ROW_BYTES + -(-(nbytes % _ROW_BYTES) // _WORD_BYTES)

    @classmethod
    def of(cls, nbytes: int, summarized: NDArray[np.uint8]) -> "Summary":
        summary = cls(nbytes)
        summary._tail[:] = summarized[: summary._tail_bytes]
        summary._sums.view(np.uint8)[:] = summarized[summary._tail_bytes :]
        return summary

    def copy(self) -> "Summary":
        return Summary(self._nbytes, self.words.copy())

    def checksum(self) -> str:
        return _hash(np.concatenate([self._tail, self._sums.view(np.uint8)]))

    def add_bytes(self, start: int, data: NDArray[np.uint8]) -> None:
        """Adds a piece of the tensor, which begins at the byte `start`."""
        while len(data):
            row, offset = divmod(start, _ROW_BYTES)
            taken = min(len(data), _ROW_BYTES - offset)
            if row == self._rows:
                self._tail[offset : offset + taken] = data
            elif taken < _ROW_BYTES:
                padded = np.zeros(_ROW_BYTES, np.uint8)
                padded[offset : offset + taken] = data[:taken]
                self._sums[row : row + 1] += padded.view(np.uint64).sum()
            else:
                taken = len(data) - len(data) % _ROW_BYTES
                sums = data[:taken].view(np.uint64).reshape(-1, _ROW_WORDS).sum(1)
                self._sums[row : row + len(sums)] += sums
            start, data = start + taken, data[taken:]

    def add_changes(self, positions: NDArray[np.int64], differences: NDArray[np.int64], size: int) -> None:
        """Follows a change of values of `size` bytes. The positions ascend."""
        per_word, per_row = _WORD_BYTES // size, _ROW_BYTES // size
        words = self.words.view(np.int64)
        added = positions & (per_word - 1)
        added *= 8 * size
        np.left_shift(differences, added, out=added)
        in_rows = positions.searchsorted(self._rows * per_row)
        if in_rows:
            rows = np.arange(positions[0] // per_row, positions[in_rows - 1] // per_row + 1)
            firsts = positions.searchsorted(rows * per_row)
            has_changes = positions[firsts] < (rows + 1) * per_row
            words[rows[has_changes]] += np.add.reduceat(added[:in_rows], firsts[has_changes])
        if in_rows < len(positions):
            in_tail = positions[in_rows:] - self._rows * per_row
            np.add.at(words, self._rows + in_tail // per_word, added[in_rows:])

    @property
    def _sums(self) -> NDArray[np.uint64]:
        return self.words[: self._rows]

    @property
    def _tail(self) -> NDArray[np.uint8]:
        return self.words[self._rows :].view(np.uint8)[: self._tail_bytes]


def weights_digest(checksums: dict[str, str]) -> str:
    """One digest for a model, from a checksum of each tensor by name."""
    return hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()[:32]
