"""The policy loss: -A * log p for each token, weighted by the capped importance ratio p / mu.

mu is the probability that the sampler reported. The weight carries no gradient, so a token far off-policy
keeps a bounded gradient rather than losing it or blowing up.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.config.schema import LossConfig
from paceline.models.attention import tree_logits
from trainer.packing import Packed

_MAX_LOG_RATIO = 20.0  # float32's exp overflows near 88


class LossSums(NamedTuple):
    """Sums over tokens. The step divides them once, by its count over all ranks and micro-batches."""

    loss: Tensor
    mismatch: Tensor
    capped: Tensor


def token_logprobs(model: Any, packed: Packed) -> Tensor:
    """The logprob of each loss token, at the temperature that it was drawn at."""
    logits = tree_logits(model, packed.token_ids, packed.layout, packed.logit_rows).float()
    return (logits / packed.temperatures[:, None]).log_softmax(-1)[packed.logit_of, packed.targets]


def policy_loss(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, config: LossConfig
) -> LossSums:
    log_ratio = (logprobs.detach() - sampler_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    weights = log_ratio.exp().clamp(max=config.max_ratio)
    return LossSums(
        loss=-(weights * advantages * logprobs).sum(),
        mismatch=(log_ratio.expm1() - log_ratio).sum(),
        capped=(log_ratio > math.log(config.max_ratio)).sum(dtype=torch.float32),
    )
