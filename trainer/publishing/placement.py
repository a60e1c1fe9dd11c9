"""Which rank publishes which piece of each of the checkpoint's tensors. Every rank works out the same."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from paceline._core.models.checkpoint.window import Window
from paceline._core.models.loading import weight_tensors
from trainer.model.lora import base_name
from trainer.model.policy import Policy
from trainer.ranks import Ranks


class Piece(NamedTuple):
    """A run of consecutive values of a published tensor, and the rank that has them."""

    rank: int
    start: int
    size: int


@dataclass
class PublishedTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    pieces: list[Piece] = field(default_factory=list)


class Source(NamedTuple):
    """Where this rank's piece is: a window on its rows of a live tensor."""

    live: str
    rows: tuple[int, int]
    window: Window


class Placement:
    """Pieces follow FSDP's shards, so that nothing has to move. Replicas take turns by tensor."""

    def __init__(self, policy: Policy, base: Mapping[str, Tensor], ranks: Ranks) -> None:
        """`base` has the headers of the base model's tensors."""
        self._policy, self._base, self._ranks = policy, base, ranks
        parallel = policy.parallel
        self.tensors: dict[str, PublishedTensor] = {}
        self.sources: dict[str, Source] = {}
        self.gathered: dict[str, int] = {}
        """The few live tensors whose shards are no runs of the checkpoint's values, and the rank of each."""
        self.dtypes: dict[str, torch.dtype] = {}
        """By live tensor. Buffers, such as a router's bias, keep their type in passes too."""
        buffers = {name for name, _ in policy.model.named_buffers()}
        for turn, (name, tensor) in enumerate(weight_tensors(policy.model).items()):
            if plain := base_name(name):
                self.dtypes[plain] = tensor.dtype if name in buffers else policy.dtype
                rows = [] if name in buffers else parallel.rows_by_shard(tensor)
                first_rank = turn % parallel.replicas * parallel.shards
                if not self._place_shards(plain, tensor.shape, rows, first_rank):
                    self._place_gathered(plain, turn % ranks.count)
        for name in policy.carried:
            self._add(name, base[name].dtype, tuple(base[name].shape), [Piece(0, 0, base[name].numel())])

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())

    def _place_shards(self, live: str, shape: torch.Size, rows: list[range], first_rank: int) -> bool:
        layout, lora = self._policy.layout, self._policy.lora
        lacks_base = lora and lora.adapts(live) and live in layout.defaults
        if live in layout.reordered or lacks_base:
            return False
        windows = layout.windows(live)
        cuts = {name: _cut(live, window, shape, rows) for name, window in windows.items()}
        if any(sum(each.window.size for _, _, each in cuts[name]) != windows[name].size for name in windows):
            return False
        for name, window in windows.items():
            pieces = [Piece(first_rank + shard, start, each.window.size) for shard, start, each in cuts[name]]
            self._add(name, self.dtypes[live], window.shape, pieces)
            for shard, _, source in cuts[name]:
                if first_rank + shard == self._ranks.rank:
                    self.sources[name] = source
        return True

    def _place_gathered(self, live: str, rank: int) -> None:
        layout = self._policy.layout
        rank = next(
            (self.gathered[each] for each in layout.converted_with(live) if each in self.gathered), rank
        )
        self.gathered[live] = rank
        windows = layout.windows(live)
        for name in layout.stored_names(live):
            shape = torch.Size(windows[name].shape if name in windows else self._base[name].shape)
            self._add(name, self.dtypes[live], tuple(shape), [Piece(rank, 0, shape.numel())])

    def _add(self, name: str, dtype: torch.dtype, shape: tuple[int, ...], pieces: list[Piece]) -> None:
        nbytes = sum(piece.size for piece in pieces) * dtype.itemsize
        self.tensors[name] = PublishedTensor(dtype, shape, nbytes, pieces)


def _cut(live: str, window: Window, shape: torch.Size, rows: list[range]) -> list[tuple[int, int, Source]]:
    """For each shard that has some of the window's rows: its number, their first value, and their source."""
    if len(rows) <= 1 or not window.size:
        return [(0, 0, Source(live, (0, shape[0] if shape else 1), window))]
    row, found = shape[1:].numel(), []
    first_row, last_row = window.offset // row, (window.end - 1) // row
    for shard, held in enumerate(rows):
        if held and held.start <= last_row and held.stop > first_row:
            first, own = window.rows_within(held.start * row, held.stop * row)
            if own.size:
                source = Source(live, (held.start, held.stop), own)
                found.append((shard, first * (window.size // window.shape[0]), source))
    return sorted(found, key=lambda each: each[1])
