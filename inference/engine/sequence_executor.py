"""The slow path: one sequence a forward pass, which goes on from the model's own transformers cache."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from inference.engine.caches.memory import Footprint
from inference.engine.caches.routing_cache import RoutingCache
from inference.engine.scheduler import Batch, Segment

ModelCache = dict[str, Any]
"""The cache that a model returned, under the name by which it takes it back."""


class SequenceExecutor:
    """Runs each segment alone. One of over `longest_step` tokens is computed from its sequence's start."""

    def __init__(self, model: Any, longest_step: float, gives_positions: bool = False) -> None:
        self._model = model
        self._longest_step = longest_step
        self._gives_positions = gives_positions
        self.computed_tokens = 0
        self.routing: RoutingCache | None = None

    def logits(self, batch: Batch, wanted: list[int]) -> Tensor:
        counts = [sum(row in segment.rows for row in wanted) for segment in batch.segments.values()]
        return torch.cat(list(map(self._run, batch.segments.values(), counts)))

    def release(self, state: ModelCache) -> None:
        """Nothing else refers to a cache, so it frees itself."""

    def _forward(
        self, tokens: list[int], first: int, cache: ModelCache, count: int
    ) -> tuple[Tensor, ModelCache]:
        """The last `count` logits of `tokens[first:]`, and the cache after them. May change `cache`."""
        device, inputs = self._model.device, dict(cache)
        if self._gives_positions:
            inputs["position_ids"] = torch.arange(first, len(tokens), device=device)[None]
        token_ids = torch.tensor([tokens[first:]], device=device)
        uses_cache = self._longest_step > 0
        output = self._model(token_ids, use_cache=uses_cache, logits_to_keep=max(count, 1), **inputs)
        self.computed_tokens += len(tokens) - first
        logits = output.logits[0]
        new_cache = {name: output[name] for name in ALL_CACHE_NAMES if uses_cache and name in output}
        return logits[len(logits) - count :], new_cache

    def footprint(self) -> Footprint:
        short, long = (_bytes_in(self._forward([0] * length, 0, {}, 0)[1]) for length in (1, 17))
        per_token = max(long - short, 0) // 16
        return Footprint(state_fixed=max(short - per_token, 0), state_per_token=per_token)

    def _run(self, segment: Segment, count: int) -> Tensor:
        sequence, first, cache = segment.sequence, 0, {}
        if segment.start and len(segment.rows) <= self._longest_step:
            first = segment.first
            cache = segment.state if segment.owns_state else copy.deepcopy(segment.state)
        elif not sequence.logprobs:
            sequence.cached_tokens = 0
        logits, segment.state = self._forward(sequence.tokens[: segment.length], first, cache, count)
        if self.routing:
            self.routing.store(sequence.slots[first : segment.length])
        return logits


def _bytes_in(cache: ModelCache) -> int:
    copied: dict[Any, Any] = {}
    copy.deepcopy(cache, copied)  # which finds every tensor, whatever the cache's class
    return sum(each.nbytes for each in copied.values() if isinstance(each, Tensor))
