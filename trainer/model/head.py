"""The output head, in chunks: whole logits for a long batch would be larger than all else together."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from paceline._core.models.logits import float32_logits
from paceline._core.models.trees.attention import to_device
from trainer.packing import Reads, Scores

_CHUNK_LOGITS = 1 << 27
BLOCK_LOGITS = {"cpu": 1 << 17, "cuda": 1 << 25}  # on a CPU, a block stays in the cache


def logprobs_from_logits(logits: Tensor, temperatures: Tensor, rows: Tensor, targets: Tensor) -> Scores:
    if not torch.compiler.is_compiling():
        return _Logprobs.apply(logits.float(), temperatures, rows, targets)
    scaled = logits.float() / temperatures[:, None]
    total = scaled.logsumexp(-1)
    fixed, fixed_total = scaled.detach(), total.detach()
    entropy = fixed_total - ((fixed - fixed_total[:, None]).exp() * fixed).sum(-1)
    return scaled[rows, targets] - total[rows], entropy[rows]


class _Logprobs(torch.autograd.Function):
    """The same without a compiler, in one more tensor of the logits' size where autograd would make eight."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, temperatures: Tensor, rows: Tensor, targets: Tensor) -> Scores:
        odds, step = torch.empty_like(logits), max(1, BLOCK_LOGITS[logits.device.type] // logits.shape[1])
        found = []
        for block, own_odds, divisor in zip(
            logits.split(step), odds.split(step), temperatures.split(step), strict=True
        ):
            scaled = block / divisor[:, None]
            largest = scaled.amax(-1)
            torch.exp(scaled.sub_(largest[:, None]), out=own_odds)
            found.append(torch.stack([largest, own_odds.sum(-1), scaled.mul_(own_odds).sum(-1)]))
        largest, total, weighted = torch.cat(found, 1)
        ctx.save_for_backward(odds, total, temperatures, rows, targets)
        entropy = (total.log() - weighted / total)[rows]
        ctx.mark_non_differentiable(entropy)
        return logits[rows, targets] / temperatures[rows] - largest[rows] - total.log()[rows], entropy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        odds, total, temperatures, rows, targets = ctx.saved_tensors
        gradient = gradient / temperatures[rows]
        of_rows = torch.zeros_like(total).index_add_(0, rows, gradient)
        of_logits = odds.mul_((-of_rows / total)[:, None]).index_put_(
            (rows, targets), gradient, accumulate=True
        )
        return of_logits, None, None, None


def logprobs_from_hidden(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Tensor) -> Scores:
    return logprobs_from_logits(float32_logits(hidden, weight, bias), *rest)


def arguments(reads: Reads, device: torch.device) -> list[Tensor]:
    """What `logprobs_from_logits` takes after the logits."""
    return [to_device(each, device) for each in (reads.temperatures, reads.logit_of, reads.targets)]


def in_chunks(read: Callable[..., Scores], hidden: Tensor, head: torch.nn.Linear, reads: Reads) -> Scores:
    """`hidden` has one row for each of `reads.rows`. The backward pass computes each chunk again."""
    count = -(-len(hidden) * head.out_features // _CHUNK_LOGITS)
    if count == 1:
        return read(hidden, head.weight, head.bias, *arguments(reads, hidden.device))
    starts = [len(hidden) * index // count for index in range(count + 1)]
    results, places = [], []
    for piece, ends in zip(hidden.tensor_split(starts[1:-1]), itertools.pairwise(starts), strict=True):
        own, own_places = reads.part(*ends)
        # Copies, since a compiled `read` would be compiled again for views.
        inputs = piece.clone(), head.weight, head.bias, *arguments(own, hidden.device)
        results.append(checkpoint(read, *inputs, use_reentrant=False))
        places.append(own_places)
    back = to_device(np.concatenate(places).argsort(), hidden.device)
    logprobs, entropy = (torch.cat(parts)[back] for parts in zip(*results, strict=True))
    return logprobs, entropy
