"""Expert parallelism: each rank of a group computes some of a layer's experts, for the tokens of all."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from paceline._core.config.parallel import dividing_counts
from paceline._core.errors import FatalError
from paceline._core.models.trees.structure import expert_stacks
from trainer.parallel.exchange import exchange
from trainer.parallel.layout import ParallelLayout

Compute = Callable[[Tensor, Tensor, Tensor], Tensor]
"""This rank's experts: from hidden states, chosen experts and their weights, to the weighted sum."""


class Dispatcher:
    """Sends each token to the ranks of its experts, and brings the results back."""

    def __init__(self, count: int, parallel: ParallelLayout) -> None:
        mesh = parallel.expert_mesh["expert"]
        self._count, self._group, self._ranks = count, mesh.get_group(), parallel.experts
        self._own_count = count // self._ranks
        self.own = slice(
            mesh.get_local_rank() * self._own_count, (mesh.get_local_rank() + 1) * self._own_count
        )
        self.stays_local = False

    @torch.compiler.disable
    def run(self, compute: Compute, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if self.stays_local:
            return compute(hidden, chosen % self._own_count, weights)
        experts = chosen.flatten().long()
        order = experts.argsort(stable=True)
        wanted = experts.new_zeros(self._count).index_add_(0, experts, torch.ones_like(experts))
        asked = exchange(wanted, self._group)
        sent, received = self._sizes(wanted, asked, len(experts))
        rows = exchange(hidden.index_select(0, order // chosen.shape[1]), self._group, sent, received)
        own = torch.arange(self._count, device=hidden.device) % self._own_count
        rows = _each_by_its_expert(compute, rows, own.repeat_interleave(asked, output_size=len(rows)))
        rows = exchange(rows, self._group, received, sent).index_select(0, order.argsort())
        return torch.bmm(weights[:, None].to(rows.dtype), rows.unflatten(0, chosen.shape)).sum(1)

    def _sizes(self, wanted: Tensor, asked: Tensor, total: int) -> list[list[int]]:
        """The rows for each rank, and from each. This waits for the GPU, as the exchange needs them."""
        return torch.stack([wanted, asked]).view(2, self._ranks, -1).sum(-1).tolist()


def _each_by_its_expert(compute: Compute, rows: Tensor, experts: Tensor) -> Tensor:
    if len(rows):
        return compute(rows, experts[:, None], rows.new_ones(len(rows), 1))
    # The kernels need a row, and the backward pass must still reach the weights and the exchange.
    filler = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return _each_by_its_expert(compute, filler, experts.new_zeros(1))[:0]


def divide_experts(
    model: Any, parallel: ParallelLayout, kind: type[Dispatcher] = Dispatcher
) -> list[nn.Module]:
    """Divides the stacks of a model that is still on the meta device, and returns them."""
    if parallel.experts == 1:
        return []
    stacks: list[Any] = list(expert_stacks(model).values())
    if not stacks or not all(map(_can_be_divided, stacks)):
        raise FatalError(
            "trainer.expert_parallel needs a model with stacks of experts that run on grouped kernels"
        )
    for stack in stacks:
        if stack.num_experts % parallel.experts:
            counts = dividing_counts(stack.num_experts, parallel.shards)
            raise FatalError(
                f"trainer.expert_parallel must divide the model's {stack.num_experts} experts; {counts}"
            )
        stack.dispatcher = kind(stack.num_experts, parallel)
        for name, weight in list(stack.named_parameters()):
            own = weight.detach()[stack.dispatcher.own].clone()
            divided = DTensor.from_local(own, parallel.expert_mesh["expert"], [Shard(0)])
            stack.register_parameter(name, nn.Parameter(divided, weight.requires_grad))
    return stacks


@contextlib.contextmanager
def without_exchanges(stacks: list[Any]) -> Iterator[None]:
    """For checks that may fail on one rank alone. Each rank's own experts stand in for the others'."""
    for stack in stacks:
        stack.dispatcher.stays_local = True
    try:
        yield
    finally:
        for stack in stacks:
            stack.dispatcher.stays_local = False


def _can_be_divided(stack: Any) -> bool:
    has_only_stacks = all(
        "." not in name and len(each) == stack.num_experts for name, each in stack.named_parameters()
    )
    return has_only_stacks and "grouped_mm" in str(stack.config._experts_implementation)
