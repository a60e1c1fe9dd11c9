"""The losses, per token. docs/algorithms.md has their formulas.

There is one optimizer step per batch, so the only ratio is r: the trainer's probability over the sampler's.
A new built-in loss is an entry in `_BUILT_IN`, with its defaults in `paceline/_core/config/losses.py`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paceline._core.arrays import SUPERVISED
from paceline._core.config.losses import resolved_loss
from paceline._core.config.schema import LossConfig
from paceline._core.errors import FatalError
from paceline._core.process.user_code import load_named

_MAX_LOG_RATIO = 20.0  # float32's exp overflows near 88, and masking afterwards would give 0 * inf


@dataclass(frozen=True)
class Tokens:
    """What a loss is given, with one entry per loss token. It is public: fields are added, never changed."""

    logprobs: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    sequences: Tensor
    """Which sequence of the micro-batch it is in, counting from 0."""
    arrays: dict[str, Tensor] = field(default_factory=dict)
    """By name: "supervised", "teacher_logprobs" and "teacher_weights". Each is 0 where it does not apply."""

    @property
    def log_ratio(self) -> Tensor:
        return _bounded(self.logprobs - self.sampler_logprobs)


TokenLoss = Callable[[Tokens], tuple[Tensor, Tensor]]
"""Gives each token's loss, and whether a clip or mask touched it."""


def token_loss(config: LossConfig) -> TokenLoss:
    """A built-in loss is for sampled tokens, and gives a demonstration's their cross-entropy."""
    if config.name not in _BUILT_IN:
        return _users_loss(config)
    settings = resolved_loss(config)

    def loss(tokens: Tokens) -> tuple[Tensor, Tensor]:
        losses, clipped = _BUILT_IN[config.name](tokens, settings)
        if SUPERVISED not in tokens.arrays:
            return losses, clipped
        is_sampled = tokens.arrays[SUPERVISED] == 0
        return losses.where(is_sampled, -tokens.logprobs), clipped & is_sampled

    return loss


def divergence(log_ratio: Tensor) -> Tensor:
    """x - 1 - log x: an estimate of KL that is never negative."""
    log_ratio = _bounded(log_ratio)
    return log_ratio.expm1() - log_ratio


def _cispo(tokens: Tokens, settings: Any) -> tuple[Tensor, Tensor]:
    ratio = tokens.log_ratio.detach().exp()
    weight = ratio.clamp(settings.min_ratio, settings.max_ratio)
    return -weight * tokens.advantages * tokens.logprobs, weight != ratio


def _truncated(tokens: Tokens, settings: Any) -> tuple[Tensor, Tensor]:
    ratio = _importance(tokens, settings)
    return _weighted(tokens, ratio.clamp(max=settings.max_ratio)), ratio > settings.max_ratio


def _masked(tokens: Tokens, settings: Any) -> tuple[Tensor, Tensor]:
    ratio = _importance(tokens, settings)
    outside = (ratio < settings.min_ratio) | (ratio > settings.max_ratio)
    return _weighted(tokens, ratio.masked_fill(outside, 0)), outside


def _ppo(tokens: Tokens, settings: Any) -> tuple[Tensor, Tensor]:
    return _clipped(tokens.log_ratio.exp(), tokens.advantages, settings)


def _gspo(tokens: Tokens, settings: Any) -> tuple[Tensor, Tensor]:
    lengths = _over_sequence(torch.ones_like(tokens.logprobs), tokens)
    return _clipped((_over_sequence(tokens.log_ratio, tokens) / lengths).exp(), tokens.advantages, settings)


def _dppo(tokens: Tokens, settings: Any) -> tuple[Tensor, Tensor]:
    shift, log_ratio = tokens.logprobs.detach().exp() - tokens.sampler_logprobs.exp(), tokens.log_ratio
    too_far = torch.where(tokens.advantages > 0, shift, -shift) > settings.max_shift
    gain = (tokens.advantages * log_ratio.exp()).masked_fill(too_far, 0)
    return settings.drift_penalty * log_ratio.square() - gain, too_far


_BUILT_IN = {
    "cispo": _cispo,
    "truncated_is": _truncated,
    "masked_is": _masked,
    "grpo": _ppo,
    "dapo": _ppo,
    "dr_grpo": _ppo,
    "gspo": _gspo,
    "dppo": _dppo,
}


def _clipped(ratio: Tensor, advantages: Tensor, settings: Any) -> tuple[Tensor, Tensor]:
    plain = -ratio * advantages
    loss = plain.maximum(-ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantages)
    if settings.dual_clip:
        loss = loss.minimum(torch.where(advantages < 0, -settings.dual_clip * advantages, math.inf))
    return loss, loss != plain


def _importance(tokens: Tokens, settings: Any) -> Tensor:
    log_ratio = tokens.log_ratio.detach()
    if settings.ratio_of == "sequence":
        log_ratio = _bounded(_over_sequence(log_ratio, tokens))
    return log_ratio.exp()


def _weighted(tokens: Tokens, weight: Tensor) -> Tensor:
    """PPO's surrogate around the trainer's own probability, where its ratio is 1 and no clip can fire."""
    return -weight * tokens.advantages * (tokens.logprobs - tokens.logprobs.detach()).exp()


def _over_sequence(values: Tensor, tokens: Tokens) -> Tensor:
    """For each token, the sum over its sequence."""
    return torch.zeros_like(values).index_add(0, tokens.sequences, values)[tokens.sequences]


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def _users_loss(config: LossConfig) -> TokenLoss:
    function, where = load_named(config.name), f"trainer.loss.name: {config.name}"

    def loss(tokens: Tokens) -> tuple[Tensor, Tensor]:
        try:
            losses = function(tokens, **config.args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise FatalError(f"{where} raised {type(error).__name__}: {error}") from error
        is_per_token = isinstance(losses, Tensor) and losses.shape == tokens.logprobs.shape
        if not (is_per_token and losses.requires_grad):
            raise FatalError(f"{where} must give one loss per token, from tokens.logprobs")
        return losses, torch.zeros_like(losses, dtype=torch.bool)

    return loss
