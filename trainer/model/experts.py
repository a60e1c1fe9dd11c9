"""Runs stacks of experts with grouped kernels, and gives one that got no tokens a gradient of exactly zero.

On a B200, `grouped_mm` leaves whatever was in memory there (https://github.com/pytorch/pytorch/issues/172439).
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from trainer.parallel.layout import local

_NAME = "paceline_grouped_mm"


def guard_idle_experts(model: Any) -> None:
    """Does nothing to a model without experts, or to one that runs them in a loop of its own."""
    if {"auto", "grouped_mm"} & set(model.get_experts_implementation().values()):
        ExpertsInterface.register(_NAME, _forward)
        model.set_experts_implementation(_NAME)


def own_experts(stack: nn.Module) -> slice:
    """Those of a stack that this rank computes."""
    dispatcher = getattr(stack, "dispatcher", None)
    return dispatcher.own if dispatcher else slice(None)


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    compute = functools.partial(_guarded_forward, experts)
    if dispatcher := getattr(experts, "dispatcher", None):
        return dispatcher.run(compute, hidden_states, top_k_index, top_k_weights)
    return compute(hidden_states, top_k_index, top_k_weights)


def _guarded_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    count = len(range(experts.num_experts)[own_experts(experts)])
    # Some routers have indices past the last expert, for tokens that skip the layer.
    chosen = top_k_index.flatten().long().clamp(max=count)
    has_tokens = chosen.new_zeros(count + 1, dtype=torch.bool).index_fill_(0, chosen, True)
    # A shallow copy, so the module keeps the parameters that FSDP gave it. FSDP's classes refuse `copy`.
    guarded = object.__new__(type(experts))
    vars(guarded).update(vars(experts))
    guarded.num_experts = count
    weights = {name: local(each) for name, each in experts._parameters.items()}
    guarded._parameters = {
        name: _ZeroIdleGradients.apply(each, has_tokens) if each is not None and each.ndim == 3 else each
        for name, each in weights.items()
    }
    return ALL_EXPERTS_FUNCTIONS["grouped_mm"](guarded, hidden_states, top_k_index, top_k_weights)


class _ZeroIdleGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, has_tokens: Tensor) -> Tensor:
        ctx.save_for_backward(has_tokens)
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (has_tokens,) = ctx.saved_tensors
        return gradient.where(has_tokens[: len(gradient), None, None], 0), None
