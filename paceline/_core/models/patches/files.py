"""A patch's files: one from each trainer rank, and with LoRA the adapter. Each has a CRC in the manifest.

A rank's file is a row of MessagePack records, each after its length in eight bytes.
"""

import mmap
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import torch
from safetensors import safe_open
from torch import Tensor

from paceline._core.models.checkpoint.adapters import Update
from paceline._core.models.checkpoint.quantization import PlainTensors
from paceline._core.models.patches.changes import Changes
from paceline._core.models.patches.low_rank import AdaptedWeight, LowRank

Record = Changes | AdaptedWeight

_RECORDS = ".changes"
_LENGTH_BYTES = 8
_READERS = 8


class DamagedPatch(Exception):
    """A patch's file is missing, or not as it was written."""


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}{_RECORDS}"


def framed(record: Record) -> bytes:
    data = msgspec.msgpack.encode(record)
    return len(data).to_bytes(_LENGTH_BYTES, "little") + data


def crc_of(path: Path) -> int:
    return zlib.crc32(_mapped(path))


class Patches:
    """Patches of consecutive versions, read as one. The files are memory-mapped."""

    def __init__(self) -> None:
        self.changes: dict[str, list[Changes]] = defaultdict(list)
        self.adapted: dict[str, AdaptedWeight] = {}
        """By the name of each tensor in its windows. Only the last adapter counts."""
        self._adapter: dict[str, Tensor] = {}
        self._low_ranks: dict[Update, LowRank] = {}
        self._base: Mapping[str, Tensor] = {}

    def read(self, version: int, folder: Path, crcs: Mapping[str, int]) -> None:
        """Adds the next patch."""
        paths = [folder / name for name in crcs]
        try:
            with ThreadPoolExecutor(_READERS) as threads:
                contents = list(threads.map(_checked, paths, crcs.values()))
        except DamagedPatch as error:
            raise DamagedPatch(f"in the patch of version {version}, {error}") from None
        for path, data in zip(paths, contents, strict=True):
            self._add_file(path, data)

    def _add_file(self, path: Path, data: memoryview) -> None:
        if path.suffix != _RECORDS:
            with safe_open(path, "pt") as file:
                self._adapter = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return
        for record in _records(data):
            if isinstance(record, Changes):
                self.changes[record.name].append(record)
            else:
                self.adapted |= dict.fromkeys(record.windows, record)

    def use_base(self, folder: Path, dtype: torch.dtype) -> None:
        """Names the model that the adapter is added to."""
        self._base = PlainTensors(folder, dtype)

    def merged(self, name: str, dtype: torch.dtype) -> Tensor:
        """The value of one of the `adapted` tensors."""
        weight = self.adapted[name]
        return self._low_rank(weight.update, weight.is_stack).merged(
            self._base[name], weight.windows[name], dtype
        )

    def _low_rank(self, update: Update, is_stack: bool) -> LowRank:
        if update not in self._low_ranks:  # once for all the experts of a stack
            down, up = (self._adapter[each] for each in update.names)
            self._low_ranks[update] = LowRank.of(update, down, up, is_stack)
        return self._low_ranks[update]


def _checked(path: Path, crc: int) -> memoryview:
    try:
        data = _mapped(path)
    except FileNotFoundError:
        raise DamagedPatch(f"{path.name} is missing") from None
    if zlib.crc32(data) != crc:
        raise DamagedPatch(f"{path.name} is damaged or cut short")
    return data


def _records(data: memoryview) -> Iterator[Record]:
    decoder = msgspec.msgpack.Decoder(Record)
    while data:
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        yield decoder.decode(data[_LENGTH_BYTES:end])
        data = data[end:]


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
