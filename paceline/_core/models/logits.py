"""Float32 logits from a head in bfloat16, as vLLM computes them with `head_dtype` set to float32.

bfloat16 would round a logit of 20 by up to 0.06, which is more than a training step changes it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from paceline._core.models.cpu_linear import cpu_linear

_CPU_BLOCK_ROWS = 2048


def float32_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dtype == torch.float32:
        return cpu_linear(hidden, weight, bias)
    logits = _product(hidden.flatten(0, -2), weight).unflatten(0, hidden.shape[:-1])
    return logits if bias is None else logits + bias


def give_float32_logits(model: Any) -> None:
    """Changes the model's head in place, so that its weights keep their names and ties."""
    head = model.get_output_embeddings()
    if type(head) is nn.Linear:
        head.__class__ = _Float32Head


class _Float32Head(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return float32_logits(hidden, self.weight, self.bias)


# An operator of our own, since torch has no derivative for `mm` with `out_dtype`. The compiler does not look
# inside it, so it traces the same graph on a CPU as on a GPU.
@torch.library.custom_op("paceline::float32_product", mutates_args=())
def _product(hidden: Tensor, weight: Tensor) -> Tensor:
    # `out_dtype` needs a GPU. Converting a block at a time spares a copy of the whole head.
    hidden = hidden.float()
    return torch.cat([linear(hidden, block.float()) for block in weight.split(_CPU_BLOCK_ROWS)], dim=1)


@_product.register_kernel("cuda")
@_product.register_fake
def _on_tensor_cores(hidden: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(hidden, weight.T, out_dtype=torch.float32)


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """In the weights' type, like those of every other layer."""
    hidden, weight = ctx.saved_tensors
    gradient = gradient.to(weight.dtype)
    of_hidden, of_weight = ctx.needs_input_grad
    return gradient @ weight if of_hidden else None, gradient.T @ hidden if of_weight else None


_product.register_autograd(_gradients, setup_context=_keep_inputs)
