"""Context parallelism: each rank of a group has one stretch of a micro-batch's row.

For attention, the ranks trade their stretch of all heads for the whole row of some heads. So the tree's
layout and kernels stay as they are, and each rank has the same work.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map

from paceline._core.config.parallel import dividing_counts
from paceline._core.errors import FatalError
from paceline._core.models.trees.attention import Scoring, TreeLayout, to_device
from paceline._core.models.trees.mixer_call import has_tokens
from paceline._core.models.trees.survey import AttentionKind
from trainer.packing import Reads, Scores
from trainer.parallel.exchange import exchange
from trainer.parallel.layout import ParallelLayout


def require_divisible_heads(kinds: Iterable[AttentionKind], parallel: ParallelLayout) -> None:
    heads = math.gcd(*(kind.heads for kind in kinds))
    if heads % parallel.context:
        counts = dividing_counts(heads, parallel.groups * parallel.context)
        raise FatalError(f"trainer.context_parallel must divide the model's {heads} heads; {counts}")


class SplitLayout(TreeLayout):
    """This rank's stretch of a row. The last stretches are padded, with tokens that nothing sees."""

    def __init__(self, whole: TreeLayout, parallel: ParallelLayout) -> None:
        # Not the base's __init__, which would work out the positions and copy them to the device again.
        self.runs, self.store, self.calls = whole.runs, whole.store, whole.calls
        self._whole, self._group = whole, parallel.context_group
        self._ranks, self._place = parallel.context, parallel.place_in_group
        self._size = len(whole.positions)
        self._length = -(-self._size // self._ranks)
        self._start = self._place * self._length
        self.positions = self.own(whole.positions)

    def own(self, per_token: Tensor) -> Tensor:
        return _padded(per_token[self._start : self._start + self._length], self._length)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        copies = self._ranks // math.gcd(self._ranks, keys.shape[1])
        if copies > 1:  # too few key heads to go round
            keys, values = keys.repeat_interleave(copies, 1), values.repeat_interleave(copies, 1)
        if scoring.sinks is not None:
            scoring = replace(scoring, sinks=scoring.sinks.chunk(self._ranks)[self._place])
        query = self._by_head(query[0].transpose(0, 1)).transpose(0, 1)[None]
        output = self._whole.attend(query, self._by_head(keys), self._by_head(values), scoring)[0]
        stretches = _padded(output, self._ranks * self._length).unflatten(0, (self._ranks, -1))
        return exchange(stretches, self._group).transpose(0, 1).flatten(1, 2)[None]

    def on_whole_row(self, function: Callable[[Any, int], Any], inputs: Any) -> Any:
        """Every rank computes the whole row of a recurrent mixer, which cannot be divided from outside."""

        def gathered(value: Any) -> Any:
            if not has_tokens(value, (1, self._length)):
                return value
            copies = value.expand(self._ranks, *value.shape[1:])
            return exchange(copies, self._group).flatten(0, 1)[None, : self._size]

        outputs = function(tree_map(gathered, inputs), self._size)
        return tree_map(lambda x: self.own(x[0])[None] if has_tokens(x, (1, self._size)) else x, outputs)

    def scores(self, score: Callable[[Reads], Scores], reads: Reads) -> Scores:
        """Has this rank score the reads in its stretch, and returns those of all ranks."""
        own, places = reads.part(*reads.rows.searchsorted([self._start, self._start + self._length]))
        own = own._replace(rows=own.rows - self._start)
        if not len(own.rows):  # the backward pass must still reach every weight and every exchange
            own = own._replace(rows=np.zeros(1, np.int64), temperatures=np.ones(1, np.float32))
        found = torch.stack(score(own))
        mine = found.new_zeros(2, len(reads.targets)).index_copy(1, to_device(places, found.device), found)
        everyone = mine.detach().clone()
        dist.all_reduce(everyone, group=self._group)
        # Each rank works out the whole loss, and passes on the gradients of its own tokens.
        return everyone[0] + (mine[0] - mine[0].detach()), everyone[1]

    def _by_head(self, per_token: Tensor) -> Tensor:
        """From [stretch, heads, size] to [row, own heads, size]."""
        for_each_rank = per_token.unflatten(1, (self._ranks, -1)).transpose(0, 1)
        return exchange(for_each_rank, self._group).flatten(0, 1)[: self._size]


def _padded(per_token: Tensor, length: int) -> Tensor:
    """Always a copy, so that the graph is the same on every rank."""
    return torch.cat([per_token, per_token.new_zeros(length - len(per_token), *per_token.shape[1:])])
