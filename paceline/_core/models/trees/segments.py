"""Cuts a prefix tree into segments for a recurrent mixer, and batches them.

A segment starts at the root, or from the states at the end of its parent. A fork that shares too little to
be worth a call is not cut, and each of its branches computes the shared tokens again. With no cuts at all,
each segment is a whole path.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline._core.models.trees.attention import to_device
from paceline._core.models.trees.blocks import shared_length

# A mixer takes a single token with its kernel for decoding, which has no backward pass.
_MIN_LENGTH = 2
# The most activations that a plan holds at once, in tokens for each token of the row.
_MAX_KEPT_PER_TOKEN = 2


class Costs(NamedTuple):
    """What a plan weighs when it cuts and batches segments, in tokens."""

    call: int
    """The time of one more call."""
    shortest: int = _MIN_LENGTH
    """The memory of the shortest segment, which a mixer may pad to a whole chunk."""


@dataclass(eq=False)
class Segment:
    rows: NDArray[np.int64]
    parent: "Segment | None"
    is_leaf: bool


@dataclass
class Batch:
    """Segments for one call. All or none have a parent, and all or none are leaves."""

    segments: list[Segment]
    rows: Tensor
    """[segments, length]. Leaves are padded at the end, which no earlier token sees."""
    wanted: Tensor
    """The places in the flattened rows that are neither padding nor computed before."""


class Plan:
    """The calls that compute a tree, parents first."""

    def __init__(
        self, paths: list[NDArray[np.int64]], device: torch.device, costs: Costs, cuts: bool
    ) -> None:
        size = 1 + max(int(path.max()) for path in paths)
        limit = _MAX_KEPT_PER_TOKEN * size
        self.batches: list[Batch] = []
        is_done, done, load = np.zeros(size, dtype=bool), [], 0
        for segments in _batches(_cut(paths, costs.call if cuts else np.inf), costs, limit):
            length = max(_MIN_LENGTH, *(len(each.rows) for each in segments))
            rows = np.stack([np.pad(each.rows, (0, length - len(each.rows)), "edge") for each in segments])
            tokens, first_places = np.unique(rows, return_index=True)
            is_new = ~is_done[tokens]
            tensors = (to_device(each, device) for each in (rows, first_places[is_new]))
            self.batches.append(Batch(segments, *tensors))
            is_done[tokens] = True
            done.append(tokens[is_new])
            load += len(segments) * max(length, costs.shortest)
        self.order = to_device(np.concatenate(done).argsort(), device)
        """For each token of the row, its place among the wanted tokens of all batches."""
        self.recomputes_leaves = load > limit


def _cut(paths: list[NDArray[np.int64]], least_saving: float) -> Iterator[list[Segment]]:
    """Yields the segments of each depth. Paths that share a prefix should be adjacent."""
    paths = [
        path
        for path, following in itertools.pairwise([*paths, np.empty(0, dtype=np.int64)])
        if shared_length(path, following) < len(path)
    ]
    shared = np.array([shared_length(*pair) for pair in itertools.pairwise(paths)])
    # A subtree is a range of paths, with the position and the segment that it starts from.
    subtrees: list[tuple[int, int, int, Segment | None]] = [(0, len(paths), 0, None)]
    while subtrees:
        segments, deeper = [], []
        while subtrees:
            first, stop, start, parent = subtrees.pop()
            if stop - first == 1:
                segments.append(Segment(paths[first][start:], parent, is_leaf=True))
                continue
            between = shared[first : stop - 1]
            fork = int(between.min())
            edges = [first, *(first + 1 + np.flatnonzero(between == fork)).tolist(), stop]
            if fork - start >= _MIN_LENGTH and (fork - start) * len(between) >= least_saving:
                segments.append(Segment(paths[first][start:fork], parent, is_leaf=False))
                deeper += [(*branch, fork, segments[-1]) for branch in itertools.pairwise(edges)]
            else:
                subtrees += [(*branch, start, parent) for branch in itertools.pairwise(edges)]
        yield segments
        subtrees = list(deeper)


def _batches(depths: Iterator[list[Segment]], costs: Costs, limit: int) -> Iterator[list[Segment]]:
    leaves = defaultdict(list)
    for segments in depths:
        # Padding would change the states that they end with.
        of_one_length = defaultdict(list)
        for each in segments:
            if each.is_leaf:
                leaves[each.parent is None].append(each)
            else:
                of_one_length[len(each.rows)].append(each)
        yield from of_one_length.values()
    for segments in leaves.values():
        yield from _of_like_length(segments, costs, limit)


def _of_like_length(leaves: list[Segment], costs: Costs, limit: int) -> Iterator[list[Segment]]:
    batch: list[Segment] = []
    padding = 0
    for leaf in sorted(leaves, key=lambda each: -len(each.rows)):
        if batch:
            longest = len(batch[0].rows)
            padding += longest - len(leaf.rows)
            if padding > costs.call or max(longest, costs.shortest) * (len(batch) + 1) > limit:
                yield batch
                batch, padding = [], 0
        batch.append(leaf)
    yield batch
