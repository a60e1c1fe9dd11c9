"""FSDP2, within each replica."""

import itertools
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from paceline._core.config.schema import TrainerConfig
from trainer.parallel.layout import ParallelLayout
from trainer.ranks import Ranks


class Sharder:
    """Applies FSDP, which averages gradients over a replica's ranks. Passes run in `dtype`."""

    def __init__(
        self, config: TrainerConfig, ranks: Ranks, parallel: ParallelLayout, dtype: torch.dtype
    ) -> None:
        self._parallel = parallel
        # With nothing to shard, cast or offload, FSDP would only copy.
        self.uses_fsdp = ranks.count > 1 or dtype != torch.float32 or config.cpu_offload
        self.state_device = torch.device("cpu") if config.cpu_offload else ranks.device
        is_pinned = ranks.device.type == "cuda"
        self._options: dict[str, Any] = {
            "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(pin_memory=is_pinned)
            if config.cpu_offload
            else OffloadPolicy(),
        }

    def shard(self, root: nn.Module, layers: list[nn.Module], divided_experts: list[nn.Module]) -> None:
        if not self.uses_fsdp:
            return
        for stack in divided_experts:
            fully_shard(stack, mesh=self._parallel.expert_mesh["shard"], **self._options)
        for module in (*layers, root):
            fully_shard(module, mesh=self._parallel.shard_mesh, **self._options)


def prefetch_with_experts(layers: list[Any]) -> None:
    """FSDP counts on the host running ahead to gather the next layer, but an exchange of experts stops it."""
    units = [[each for each in layer.modules() if isinstance(each, FSDPModule)] for layer in layers]
    for earlier, later in itertools.pairwise(units):
        earlier[0].set_modules_to_forward_prefetch(later)
        later[0].set_modules_to_backward_prefetch(earlier)


def release_gathered(model: nn.Module) -> None:
    """Frees the weights that FSDP gathered for a forward pass that no backward pass follows."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
