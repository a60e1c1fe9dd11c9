"""Packs samples as a prefix tree, so that tokens they share are computed once.

In sorted order, each sample shares the most with the one just before it. So the tree is each sample's
tokens after that shared part, laid end to end.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline._core.arrays import ADVANTAGES, TEACHER_WEIGHTS, count, floats, ints, pack_floats, pack_ints
from paceline._core.models.trees.attention import Run, to_device
from paceline._core.models.trees.blocks import shared_length
from paceline._core.wire import Sample

Scores = tuple[Tensor, Tensor]
"""For each loss token: its logprob at the temperature that it was drawn at, and the entropy there."""

_SHARING_WORTH_KEEPING = 8
"""A cut that is not forced may add one token of repeated prefix for this many in the micro-batch before."""


class Budget(NamedTuple):
    """The sizes of a micro-batch, in packed tokens. With 0, each is a single sequence."""

    preferred: int
    capacity: int
    """What fits in memory. Samples that share a long prefix stay together up to this size."""


class Reads(NamedTuple):
    """What the head must read. These stay on the host, so that cutting them up waits for no GPU."""

    rows: NDArray[np.int64]
    """The only tokens that need logits, ascending. `temperatures` has one entry for each."""
    temperatures: NDArray[np.float32]
    logit_of: NDArray[np.int64]
    """For each score, its place in `rows`. `targets` has one entry per score too."""
    targets: NDArray[np.int64]

    def part(self, start: int, stop: int) -> tuple["Reads", NDArray[np.int64]]:
        """The reads at `rows[start:stop]`, and which of the loss tokens they are for."""
        places = np.flatnonzero((self.logit_of >= start) & (self.logit_of < stop))
        own = slice(start, stop)
        return Reads(
            self.rows[own], self.temperatures[own], self.logit_of[places] - start, self.targets[places]
        ), places


class RowArray(NamedTuple):
    """One of the samples' per-token arrays, for the packed row."""

    values: NDArray[Any]
    is_given: NDArray[np.bool_]


@dataclass(frozen=True)
class Packed:
    """A micro-batch as one row of tokens, with what the loss needs."""

    token_ids: Tensor
    runs: list[Run]
    reads: Reads
    arrays: dict[str, RowArray]
    """A shared token has the entry of the first sample that holds it."""
    sampler_logprobs: Tensor
    """This and the rest have one entry per loss token."""
    advantages: Tensor
    sequences: Tensor
    episode_shares: Tensor
    """1 over the count of its episode's loss tokens."""
    loss_arrays: dict[str, Tensor]
    """Those that any of the samples has, with zeros for the others."""
    untempered: Tensor
    """For a token that has a teacher, which score is its logprob at temperature 1. They follow the others."""


class Piece(NamedTuple):
    """Samples that belong in one micro-batch, and their size when packed."""

    samples: list[Sample]
    tokens: int
    pairs: int
    """Of a query and a key in attention."""


def pack(samples: list[Sample], device: torch.device) -> Packed:
    samples = _sorted(samples)
    shared_lengths = _shared_with_previous(samples)
    path = np.empty(0, dtype=np.int64)
    row, runs, predictors, targets = [], [], [], []
    size = 0
    for sample, shared in zip(samples, shared_lengths, strict=True):
        inputs, positions = _inputs(sample), ints(sample.loss_positions)
        added = len(inputs) - shared
        path = np.concatenate([path[:shared], np.arange(size, size + added)])
        if added:
            row.append(inputs[shared:])
            runs.append(Run(path, np.arange(shared, len(inputs))))
            size += added
        predictors.append(path[positions - 1])
        targets.append(ints(sample.token_ids)[positions])
    temperatures = floats(b"".join(sample.temperatures for sample in samples))
    loss_arrays = _loss_arrays(samples)
    # A teacher scores at temperature 1, so the head reads its tokens at that one too.
    twice = np.flatnonzero((loss_arrays.get(TEACHER_WEIGHTS, 0) != 0) & (temperatures != 1))
    untempered = np.arange(len(temperatures))
    read = np.concatenate([untempered, twice])
    untempered[twice] = np.arange(len(temperatures), len(read))
    pairs = np.stack([np.concatenate(predictors)[read], np.append(temperatures, np.ones(len(twice)))], axis=1)
    distinct, logit_of = np.unique(pairs, axis=0, return_inverse=True)
    sequences = np.repeat(np.arange(len(samples)), [len(each) for each in targets])
    advantages = np.concatenate([_advantages(sample) for sample in samples])
    episode_tokens = np.array([sample.episode_tokens or count(sample.loss_positions) for sample in samples])
    names = {name for sample in samples for name in sample.arrays}
    return Packed(
        token_ids=to_device(np.concatenate(row), device, torch.long),
        runs=runs,
        reads=Reads(
            rows=distinct[:, 0].astype(np.int64),
            temperatures=distinct[:, 1].astype(np.float32),
            logit_of=logit_of.reshape(-1),
            targets=np.concatenate(targets, dtype=np.int64)[read],
        ),
        arrays={name: _row_array(name, samples, shared_lengths, size) for name in names},
        sampler_logprobs=to_device(np.concatenate([floats(each.logprobs) for each in samples]), device),
        advantages=to_device(advantages, device, torch.float32),
        sequences=to_device(sequences, device, torch.long),
        episode_shares=to_device(1 / episode_tokens[sequences], device, torch.float32),
        loss_arrays={name: to_device(values, device) for name, values in loss_arrays.items()},
        untempered=to_device(untempered, device, torch.long),
    )


def _advantages(sample: Sample) -> NDArray[np.floating[Any]]:
    if ADVANTAGES in sample.loss_arrays:
        return floats(sample.loss_arrays[ADVANTAGES])
    return np.full(count(sample.loss_positions), sample.advantage)


def _loss_arrays(samples: list[Sample]) -> dict[str, NDArray[np.float32]]:
    def joined(name: str) -> NDArray[np.float32]:
        parts = [each.loss_arrays.get(name) or bytes(len(each.loss_positions)) for each in samples]
        return np.concatenate([floats(part) for part in parts])

    return {
        name: joined(name) for name in {name for each in samples for name in each.loss_arrays} - {ADVANTAGES}
    }


def _row_array(name: str, samples: list[Sample], shared_lengths: list[int], size: int) -> RowArray:
    given = [sample.arrays[name] for sample in samples if name in sample.arrays]
    dtype = np.result_type(*{each.dtype for each in given})
    array, start = RowArray(np.zeros((size, *given[0].shape[1:]), dtype), np.zeros(size, bool)), 0
    for sample, shared in zip(samples, shared_lengths, strict=True):
        length = len(_inputs(sample))
        if name in sample.arrays:
            own = sample.arrays[name].values[shared:length]
            array.values[start : start + len(own)] = own
            array.is_given[start : start + len(own)] = True
        start += length - shared
    return array


def whole_sequence(token_ids: list[int]) -> Sample:
    """A sample with no advantage, and loss on each token after the first."""
    predicted = len(token_ids) - 1
    return Sample(
        token_ids=pack_ints(token_ids),
        loss_positions=pack_ints(range(1, len(token_ids))),
        logprobs=pack_floats([0.0] * predicted),
        temperatures=pack_floats([1.0] * predicted),
        advantage=0.0,
    )


def split(samples: list[Sample], budget: Budget) -> list[Piece]:
    """Cuts samples up in token order, where little is shared. One that is over the budget stays alone."""
    ordered = _sorted(samples)
    pieces: list[Piece] = []
    for sample, shared in zip(ordered, _shared_with_previous(ordered), strict=True):
        length = len(_inputs(sample))
        if not pieces or _should_cut(pieces[-1].tokens, shared, length, budget):
            pieces.append(Piece([], 0, 0))
            shared = 0
        together, tokens, pairs = pieces[-1]
        together.append(sample)
        pieces[-1] = Piece(together, tokens + length - shared, pairs + (length**2 - shared**2) // 2)
    return pieces


def _should_cut(size: int, shared: int, length: int, budget: Budget) -> bool:
    if length == shared:
        return False
    joint = size + length - shared
    return joint > budget.capacity or (joint > budget.preferred and size >= _SHARING_WORTH_KEEPING * shared)


def _inputs(sample: Sample) -> NDArray[np.int32]:
    """The last token predicts nothing, so it is never computed."""
    return ints(sample.token_ids)[:-1]


def _sorted(samples: list[Sample]) -> list[Sample]:
    return sorted(samples, key=lambda sample: _inputs(sample).tobytes())


def _shared_with_previous(samples: list[Sample]) -> list[int]:
    pairs = itertools.pairwise(map(_inputs, samples))
    return [0, *itertools.starmap(shared_length, pairs)][: len(samples)]
