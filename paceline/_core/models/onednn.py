"""A float32 matrix product by oneDNN, with gradients. torch's own goes to MKL."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_KEPT_KERNELS = 32  # a training pass needs about 15
_BLOCK_OUTPUTS = 8192


def keep_few_kernels() -> None:
    """Limits the two caches of kernels, torch's and oneDNN's. Call it before the first product.

    Each number of rows has its own kernels. The default of 1,024 fragments the heap by gigabytes.
    """
    for variable in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_KEPT_KERNELS))


def product(flat: Tensor, weight: Tensor) -> Tensor:
    """`flat @ weight.T`."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(flat, weight, None, "none", [], "")
    return result


class ProductWithGradients(torch.autograd.Function):
    """`product`, for which torch has no derivative."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, weight: Tensor) -> Tensor:
        flat = flat.contiguous()  # with gaps, it would make the weight's gradient hundreds of times slower
        # The input of a frozen layer need not stay in memory.
        ctx.save_for_backward(flat if weight.requires_grad else None, weight)
        return product(flat, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        flat, weight = ctx.saved_tensors
        of_flat, of_weight = ctx.needs_input_grad
        return (
            product(gradient, weight.T) if of_flat else None,
            _weight_gradient(gradient, flat) if of_weight else None,
        )


def _weight_gradient(gradient: Tensor, flat: Tensor) -> Tensor:
    outputs, inputs = gradient.shape[1], flat.shape[1]
    if outputs <= _BLOCK_OUTPUTS:
        return product(gradient.T, flat.T)
    # The product copies its first operand, which for a head is as large as the logits.
    whole = flat.new_empty(outputs, inputs)
    for block, columns in zip(whole.split(_BLOCK_OUTPUTS), gradient.split(_BLOCK_OUTPUTS, 1), strict=True):
        block.copy_(product(columns.T, flat.T))
    return whole
