"""Applies FSDP2 to an unchanged transformers model."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from trainer.ranks import Ranks


def shard(model: Any, ranks: Ranks, dtype: torch.dtype) -> None:
    """Weights and gradients stay in float32; passes run in `dtype`. Gradients are averaged over ranks."""
    if ranks.count == 1 and dtype == torch.float32:
        model.to(ranks.device)  # with nothing to shard or cast, FSDP would only copy
        return
    mesh = init_device_mesh(ranks.device.type, (ranks.count,))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    layers = [
        module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())
    ]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)


def release_gathered(model: torch.nn.Module) -> None:
    """Needed after a forward pass that no backward pass follows."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
