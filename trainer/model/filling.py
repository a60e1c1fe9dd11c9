"""Gives a sharded model on the meta device its tensors. Each rank reads only its own rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paceline._core.models.loading import weight_tensors
from paceline._core.process.heartbeat import note_progress
from trainer.model.base_weights import BaseWeights
from trainer.model.lora import Lora, base_name
from trainer.parallel.layout import ParallelLayout, local


def replace_parameters(model: nn.Module, change: Callable[[nn.Parameter], Tensor]) -> None:
    """Tied weights stay tied. FSDP takes up the new parameters at its first pass."""
    changed = {id(each): nn.Parameter(change(each), each.requires_grad) for each in model.parameters()}
    for module in model.modules():
        for name, old in module._parameters.items():
            module._parameters[name] = changed.get(id(old), old)


@torch.no_grad()
def fill(
    model: Any, weights: BaseWeights, lora: Lora | None, parallel: ParallelLayout, skips_trained: bool
) -> None:
    """With `skips_trained`, a checkpoint is to fill the parameters that have gradients."""
    parameters = dict(model.named_parameters())
    for name, tensor in weight_tensors(model).items():
        if name not in parameters:
            tensor.copy_(weights.read(base_name(name) or name, tensor))
        elif not (skips_trained and parameters[name].requires_grad):
            rows, own = parallel.own_rows(tensor), local(tensor)
            if plain := base_name(name):
                source = lora.base_weights if lora and lora.adapts(plain) else weights
                source.read_rows(plain, tensor, rows, own)
            elif lora:
                own.copy_(lora.initial_value(name, tensor.shape)[rows.start : rows.stop])
        note_progress()
