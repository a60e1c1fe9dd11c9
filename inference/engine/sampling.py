"""Draws tokens. A logprob is that of the distribution drawn from; for a greedy token it is the raw one."""

from collections import defaultdict

import torch
from torch import Tensor

from inference.engine.sequence import Sequence

_COLDEST = 1e-5  # as in vLLM, anything colder is greedy
_CPU_BLOCK_ROWS = 4  # so that a block stays in the cache from its softmax to its draw


def sample(logits: Tensor, drawing: list[tuple[Sequence, int]]) -> list[tuple[Sequence, int, float]]:
    """A token and its logprob for each sequence, from its row of `logits`."""
    blocks, block_rows = defaultdict(list), _CPU_BLOCK_ROWS if logits.is_cpu else len(logits)
    for sequence, row in drawing:
        params = sequence.params
        blocks[params.temperature, params.top_k, params.top_p, row // block_rows].append((sequence, row))
    drawn: list[tuple[Sequence, int, float]] = []
    for (temperature, top_k, top_p, _), members in blocks.items():
        sequences = [sequence for sequence, _ in members]
        wanted = torch.tensor([row for _, row in members], device=logits.device)
        rows, which = wanted.unique(return_inverse=True)
        distinct = logits[rows].float()
        if temperature < _COLDEST:
            tokens = distinct.argmax(-1)[which]
        else:
            distinct = _truncated(distinct.div_(temperature), top_k, top_p)
            tokens = _inverse_cdf(distinct, which, [sequence.random.random() for sequence in sequences])
        logprobs = distinct.log_softmax(-1)[which, tokens]
        drawn += zip(sequences, tokens.tolist(), logprobs.tolist(), strict=True)
    return drawn


def _truncated(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        ordered, order = logits.softmax(-1).sort(descending=True)
        beyond = ordered.cumsum(-1) - ordered >= top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits


def _inverse_cdf(logits: Tensor, which: Tensor, uniforms: list[float]) -> Tensor:
    # In float32 the running sum would stop growing, and the rarest tokens could never be drawn.
    cumulative = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
    targets = torch.tensor(uniforms, dtype=torch.float64, device=logits.device) * cumulative[which, -1]
    tokens = torch.searchsorted(cumulative, targets.expand(len(cumulative), -1).contiguous(), right=True)
    return tokens.gather(0, which[None])[0].clamp_(max=logits.shape[-1] - 1)
