"""Chooses the path of a sharded model. All ranks make the same collective calls, even if only one fails."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from paceline._core.models.trees.fast_path import FastPath, choose_path
from trainer.parallel.sharding import release_gathered
from trainer.ranks import Ranks


@torch.no_grad()
def choose_path_together(root: Any, model: nn.Module, ranks: Ranks) -> FastPath | None:
    """`root` is the outermost sharded module, which holds `model`."""
    order: list[Any] = []
    gathered: list[Any] = []

    def forward(**inputs: Any) -> None:
        gathered.clear()
        try:
            model(**inputs)
            order[:] = gathered
        finally:
            for layer in order[len(gathered) :]:  # other ranks may be waiting for this one's shards
                layer.unshard()
                layer.reshard()
            release_gathered(model)

    def on_any_rank(flag: bool) -> bool:
        return any(ranks.all_reduce(torch.tensor([int(flag)])))

    # To FSDP this is one forward pass of the root, which no failed attempt breaks off.
    root.choose_path = lambda: choose_path(model, ranks.device, forward, on_any_rank)
    register_fsdp_forward_method(root, "choose_path")
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                hooks.enter_context(module.register_forward_pre_hook(lambda layer, _: gathered.append(layer)))
        path: FastPath | None = root.choose_path()
    del root.choose_path
    release_gathered(root)
    return path
