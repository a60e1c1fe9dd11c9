"""The parallel layout: which ranks share a copy of the model, a micro-batch and a layer's experts.

Ranks that exchange activations, for a micro-batch or for experts, have consecutive numbers. So they are on
one node whenever they fit there.
"""

import functools
from collections.abc import Iterable
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from paceline._core.config.schema import TrainerConfig
from trainer.ranks import Ranks

T = TypeVar("T", bound=Tensor)


class ParallelLayout:
    """One rank's view of the layout. Every rank must ask for the same meshes in the same order."""

    def __init__(self, config: TrainerConfig, ranks: Ranks) -> None:
        self._ranks = ranks
        self.replicas, self.context, self.experts = (
            config.replicas,
            config.context_parallel,
            config.expert_parallel,
        )
        self.shards = ranks.count // self.replicas
        self.groups = ranks.count // self.context
        """The count of context groups. Each takes one micro-batch of a round."""
        self.group, self.place_in_group = divmod(ranks.rank, self.context)

    @property
    def is_first_of_group(self) -> bool:
        return self.place_in_group == 0

    @functools.cached_property
    def shard_mesh(self) -> DeviceMesh:
        """The ranks that share one copy of the weights."""
        return self._mesh(replica=self.replicas, shard=self.shards)["shard"]

    @functools.cached_property
    def expert_mesh(self) -> DeviceMesh:
        """The same ranks: "expert" divides a stack of experts, and "shard" divides each of those parts."""
        sizes = {"replica": self.replicas, "shard": self.shards // self.experts, "expert": self.experts}
        return self._mesh(**sizes)["shard", "expert"]

    @functools.cached_property
    def context_group(self) -> dist.ProcessGroup:
        return self._mesh(group=self.groups, context=self.context).get_group("context")

    def rows_by_shard(self, weight: Tensor) -> list[range]:
        """The rows of a weight that each rank of a replica holds."""
        parts = self.experts if _is_divided_by_expert(weight) else 1
        part_rows = (len(weight) if weight.ndim else 1) // parts
        chunk = -(-part_rows * parts // self.shards)
        found = []
        for rank in range(self.shards):
            shard, part = divmod(rank, parts)
            start, stop = (part * part_rows + min(each * chunk, part_rows) for each in (shard, shard + 1))
            found.append(range(start, stop))
        return found

    def own_rows(self, weight: Tensor) -> range:
        return self.rows_by_shard(weight)[self._ranks.rank % self.shards]

    def reduced_over(self, gradient: Tensor) -> int:
        """The count of ranks over which FSDP averages this gradient."""
        return self.shards // self.experts if _is_divided_by_expert(gradient) else self.shards

    def sum_over_replicas(self, gradients: list[Tensor]) -> None:
        """Once a step. FSDP's own HSDP would do it after every micro-batch."""
        if self.replicas == 1:
            return
        group = self._mesh(replica=self.replicas, shard=self.shards).get_group("replica")
        for gradient in gradients:
            on_device = gradient.to(self._ranks.device)
            dist.all_reduce(on_device, group=group)
            if on_device is not gradient:
                gradient.copy_(on_device)

    def _mesh(self, **sizes: int) -> DeviceMesh:
        return _mesh(self._ranks, tuple(sizes), tuple(sizes.values()))


@functools.cache
def _mesh(ranks: Ranks, names: tuple[str, ...], sizes: tuple[int, ...]) -> DeviceMesh:
    """Cached, since each group costs GPU memory and a trainer may build several models."""
    return init_device_mesh(ranks.device.type, sizes, mesh_dim_names=names)


def by_mesh(tensors: Iterable[T]) -> list[list[T]]:
    """The tensors in lists that an operation can take together."""
    lists: dict[bool, list[T]] = {}
    for tensor in tensors:
        lists.setdefault(_is_divided_by_expert(tensor), []).append(tensor)
    return list(lists.values())


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _is_divided_by_expert(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh.ndim == 2
