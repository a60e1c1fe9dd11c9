"""Reads, writes and indexes a folder of safetensors."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from paceline._core.model_description import BadCheckpoint, read_object, write_object
from paceline._core.process.heartbeat import note_progress

FILE_BYTES = 2 << 30  # about the most that a writer holds at once
_ONLY_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def mapped_tensors(folder: Path) -> dict[str, Tensor]:
    """The folder's tensors, memory-mapped. Only the headers are read now."""
    tensors: dict[str, Tensor] = {}
    for file_name in _file_names(folder):
        try:
            with safe_open(folder / file_name, "pt") as file:
                found = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise BadCheckpoint(f"{folder / file_name} is damaged or cut short: {error}") from error
        if repeated := found.keys() & tensors.keys():
            raise BadCheckpoint(f"{folder} has {min(repeated)} in two of its files")
        tensors |= found
    return tensors


def write_weights(folder: Path, sizes: Mapping[str, int], read: Callable[[str], Tensor]) -> None:
    """Writes tensors of these sizes in bytes, a file at a time."""
    files = split_into_files(sizes)
    for file_name, names in files.items():
        save_file({name: read(name) for name in names}, folder / file_name, metadata={"format": "pt"})
        note_progress()
    write_index(folder, {name: file_name for file_name, names in files.items() for name in names})


def file_contents(
    headers: Mapping[str, tuple[torch.dtype, tuple[int, ...]]],
    chunks: Callable[[str], Iterable[NDArray[np.uint8]]],
) -> Iterator[bytes | memoryview]:
    """A file's bytes, from each tensor's bytes in chunks. The safetensors library needs whole tensors."""
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in headers.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        table[name] = {"dtype": _type_name(dtype), "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for name in headers:
        for chunk in chunks(name):
            yield chunk.data


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    ((_, described),) = deserialize(save({"": torch.zeros(1, dtype=dtype)}))
    return described["dtype"]


def split_into_files(*groups: Mapping[str, int], keep_apart: bool = False) -> dict[str, list[str]]:
    """Which tensors go into which file, from the bytes of each. Groups share a file only if it holds all."""
    if not keep_apart and sum(size for sizes in groups for size in sizes.values()) <= FILE_BYTES:
        return {_ONLY_FILE: [name for sizes in groups for name in sizes]}
    shards: list[list[str]] = []
    for sizes in groups:
        filled = FILE_BYTES
        for name, size in sizes.items():
            if filled >= FILE_BYTES:
                shards.append([])
                filled = 0
            shards[-1].append(name)
            filled += size
    if len(shards) == 1:
        return {_ONLY_FILE: shards[0]}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": names for n, names in enumerate(shards, 1)}


def write_index(folder: Path, weight_map: dict[str, str]) -> None:
    """`weight_map` gives each tensor's file. A single file needs no index."""
    if set(weight_map.values()) != {_ONLY_FILE}:
        write_object(folder / _INDEX, {"metadata": {}, "weight_map": weight_map})


def _file_names(folder: Path) -> list[str]:
    listed = sorted(set(read_object(folder / _INDEX).get("weight_map", {}).values())) or [_ONLY_FILE]
    if listed != [_ONLY_FILE] and (folder / _ONLY_FILE).exists():
        # transformers would load the one, and vLLM the other.
        raise BadCheckpoint(
            f"{folder} has both {_ONLY_FILE} and an index of other files; delete the stale one"
        )
    return listed
