"""Joins rewards, teachers and demonstrations into the `Tokens` that one loss takes."""

from torch import Tensor

from paceline._core.arrays import SUPERVISED, TEACHER_LOGPROBS, TEACHER_WEIGHTS
from trainer.loss import Tokens
from trainer.packing import Packed

_LARGEST_GAP = 20.0  # a teacher may give a token the logprob minus infinity


def tokens_of(packed: Packed, scores: Tensor) -> tuple[Tokens, Tensor]:
    """Also returns log p - log q for each token that has a teacher, and 0 for the others."""
    logprobs = scores[: len(packed.sequences)]
    zeros = logprobs.new_zeros(len(logprobs))
    arrays = {
        name: packed.loss_arrays.get(name, zeros) for name in (SUPERVISED, TEACHER_LOGPROBS, TEACHER_WEIGHTS)
    }
    gap = (scores.detach()[packed.untempered] - arrays[TEACHER_LOGPROBS]).clamp(-_LARGEST_GAP, _LARGEST_GAP)
    gap = gap.where(arrays[TEACHER_WEIGHTS] != 0, 0)
    # A demonstration counts as sampled by these very weights, with the advantage 1. Any policy gradient
    # is then the gradient of its cross-entropy.
    sampler_logprobs = packed.sampler_logprobs.where(arrays[SUPERVISED] == 0, logprobs.detach())
    advantages = packed.advantages - arrays[TEACHER_WEIGHTS] * gap
    return Tokens(logprobs, sampler_logprobs, advantages, packed.sequences, arrays), gap
