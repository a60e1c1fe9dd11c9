"""An all-to-all that gradients pass through."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Sizes = list[int] | None


def exchange(rows: Tensor, group: dist.ProcessGroup, sent: Sizes = None, received: Sizes = None) -> Tensor:
    """Sends each rank of the group its stretch of the rows. Without sizes, the stretches are equal."""
    return _Exchange.apply(rows, group, sent, received)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup, sent: Sizes, received: Sizes) -> Tensor:
        ctx.way_back = group, received, sent
        output = rows.new_empty(sum(received) if received else len(rows), *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return exchange(gradient, *ctx.way_back), None, None, None
