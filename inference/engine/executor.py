"""What the engine asks of either way to run a model."""

from typing import Any, Protocol

from torch import Tensor

from inference.engine.caches.memory import Footprint
from inference.engine.caches.routing_cache import RoutingCache
from inference.engine.scheduler import Batch


class Executor(Protocol):
    computed_tokens: int
    routing: RoutingCache | None
    """If set, it gets the routing of every token that is computed."""

    def logits(self, batch: Batch, wanted: list[int]) -> Tensor:
        """Computes the batch, gives each segment its new state, and returns the logits of some rows."""

    def release(self, state: Any) -> None:
        """Takes back a state that is no longer needed."""

    def footprint(self) -> Footprint: ...
