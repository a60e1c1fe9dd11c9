"""Shares samples out in rounds. Ranks move in lockstep, so a round lasts as long as its dearest micro-batch.

Attention makes a long sample dearer than its tokens say. So micro-batches are filled by cost, and those of
like cost go in one round.
"""

import math
from typing import NamedTuple

import numpy as np

from paceline._core.wire import Sample
from trainer.packing import Budget, Piece, split

MicroBatches = list[list[Sample]]

_PIECES_PER_BATCH = 16
_EVEN_ENOUGH = 0.96
_FULL_ENOUGH = 0.7
_ROUND_OVERHEAD = 0.1
"""What one more round costs, for gathering the weights again, as a share of a full micro-batch."""


class Costs(NamedTuple):
    """FLOPs for a token, and for a pair of a query and a key."""

    per_token: float
    per_pair: float

    def of(self, piece: Piece) -> float:
        return self.per_token * piece.tokens + self.per_pair * piece.pairs


class Balancer:
    """Makes rounds of one micro-batch for each of `groups` context groups."""

    def __init__(self, groups: int, budget: Budget, costs: Costs) -> None:
        self._groups, self._budget, self._costs = groups, budget, costs

    def ready_rounds(self, samples: list[Sample]) -> tuple[list[MicroBatches], list[Sample]]:
        """The rounds that need not wait for more samples, and the samples that are left."""
        if self._groups == 1:
            pieces = split(samples, self._budget)
            return [[each.samples] for each in pieces[:-1]], pieces[-1].samples if pieces else []
        ready, left = [], []
        for batches in self._plan(samples):
            costs = [self._costs.of(each) for each in batches]
            is_full = np.mean([each.tokens for each in batches]) >= _FULL_ENOUGH * self._budget.preferred
            if is_full and np.mean(costs) >= _EVEN_ENOUGH * max(costs):
                ready.append([each.samples for each in batches])
            else:
                left += [sample for each in batches for sample in each.samples]
        return ready, left

    def last_rounds(self, samples: list[Sample]) -> list[MicroBatches]:
        """Rounds for all that is left of a step."""
        if self._groups == 1:
            return [[each.samples] for each in split(samples, self._budget)]
        return [[each.samples for each in batches] for batches in self._plan(samples)]

    def _plan(self, samples: list[Sample]) -> list[list[Piece]]:
        if not samples:
            return []
        preferred, capacity = self._budget
        tokens = sum(each.tokens for each in split(samples, self._budget))
        small = min(preferred, tokens // self._groups) // _PIECES_PER_BATCH
        pieces = sorted(split(samples, Budget(small, capacity)), key=self._costs.of, reverse=True)
        room = max(1, preferred)
        rounds = math.ceil(sum(min(each.tokens, room) for each in pieces) / (room * self._groups))
        while not (tightest := self._fill(pieces, rounds)):
            rounds += 1 + rounds // 16
        return min(tightest, self._fill(pieces, rounds + 1) or tightest, key=self._duration)

    def _fill(self, pieces: list[Piece], rounds: int) -> list[list[Piece]] | None:
        """Gives each piece, dearest first, to the cheapest micro-batch that has room. None if none has."""
        count = rounds * self._groups
        tokens, pairs, costs = np.zeros(count, int), np.zeros(count, int), np.zeros(count)
        contents: MicroBatches = [[] for _ in range(count)]
        for piece in pieces:
            has_room = (tokens == 0) | (tokens + piece.tokens <= self._budget.preferred)
            chosen = np.where(has_room, costs, np.inf).argmin()
            if not has_room[chosen]:
                return None
            contents[chosen] += piece.samples
            tokens[chosen] += piece.tokens
            pairs[chosen] += piece.pairs
            costs[chosen] += self._costs.of(piece)
        batches = [Piece(contents[each], int(tokens[each]), int(pairs[each])) for each in np.argsort(-costs)]
        planned = [batches[start : start + self._groups] for start in range(0, count, self._groups)]
        return [each for each in planned if each[0].samples]

    def _duration(self, rounds: list[list[Piece]]) -> float:
        overhead = _ROUND_OVERHEAD * self._budget.preferred * self._costs.per_token
        return sum(self._costs.of(batches[0]) + overhead for batches in rounds)
