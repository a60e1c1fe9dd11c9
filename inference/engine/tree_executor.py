"""The fast path: all sequences in one forward pass, over the KV cache and the recurrent states."""

from typing import Any

import torch
from torch import Tensor

from inference.engine.caches.kv_cache import KVCache
from inference.engine.caches.memory import Budget, Footprint
from inference.engine.caches.routing_cache import RoutingCache
from inference.engine.scheduler import Batch
from inference.engine.state_pool import StatePool
from paceline._core.models.trees.attention import tree_logits
from paceline._core.models.trees.blocks import tree_layout


class TreeExecutor:
    """Runs a batch as one tree, and is the store that the model's attention and mixers call meanwhile."""

    def __init__(self, model: Any, budget: Budget) -> None:
        self._model = model
        self._keys = KVCache(budget.tokens)
        self._states = StatePool(model.config.get_text_config(), budget.states)
        self.exchange = self._keys.exchange
        self.mix = self._states.mix
        self.computed_tokens = 0
        self.routing: RoutingCache | None = None

    def logits(self, batch: Batch, wanted: list[int]) -> Tensor:
        device, slots = self._model.device, [node.slot for node in batch.rows]
        self._keys.begin_pass(torch.tensor(slots, device=device))
        self._states.begin_pass(batch.segments.values(), device)
        layout = tree_layout(batch.runs, device, self)
        self.computed_tokens += len(batch.rows)
        token_ids = torch.tensor([node.token for node in batch.rows], device=device)
        rows = torch.tensor(wanted, dtype=torch.long, device=device)
        logits = tree_logits(self._model, token_ids, layout, rows)
        if self.routing:
            self.routing.store(slots)
        return logits

    def release(self, state: int) -> None:
        self._states.release(state)

    def footprint(self) -> Footprint:
        """Known after the first pass."""
        return Footprint(kv_per_token=self._keys.bytes_per_token, state_fixed=self._states.bytes_per_state)
