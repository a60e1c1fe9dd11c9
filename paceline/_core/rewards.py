"""Scores, and arithmetic on rewards that never overflows and does not take rounding for a difference."""

import math
import statistics
import struct
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Score:
    """A reward, with what an env knows besides."""

    reward: float
    parts: dict[str, float] = field(default_factory=dict)
    """Recorded as the episode's metrics. They are not added up."""
    roles: dict[str, float] = field(default_factory=dict)
    """For the chats of each role, the reward that trains them in place of `reward`."""


def mean(values: Iterable[float]) -> float:
    values = list(values)
    try:
        return statistics.fmean(values)
    except OverflowError:
        return statistics.mean(values)  # exact, and far slower


def stdev(values: Sequence[float]) -> float:
    """The sample standard deviation, or the largest float if it is beyond that."""
    try:
        return statistics.stdev(values)
    except OverflowError:
        return sys.float_info.max


def clamped(value: float) -> float:
    """The nearest finite number. JSON has no infinity."""
    return max(-sys.float_info.max, min(value, sys.float_info.max))


def is_tie(a: float, b: float) -> bool:
    """Whether two rewards differ by no more than rounding, as 0.1 + 0.2 and 0.3 do."""
    if math.isclose(a, b, rel_tol=1e-12, abs_tol=1e-13):
        return True
    is_near = abs(a - b) <= 1e-6 and math.isclose(a, b, rel_tol=3e-7)
    return is_near and _is_float32(a) and _is_float32(b)  # as torch gives them


def with_ties_equal(rewards: Sequence[float]) -> list[float]:
    """Replaces each reward by the lowest one that it ties with."""
    lowest, replacements = min(rewards), {}
    for reward in sorted(rewards):
        if not is_tie(reward, lowest):
            lowest = reward
        replacements[reward] = lowest
    return [replacements[reward] for reward in rewards]


def _is_float32(value: float) -> bool:
    return struct.unpack("f", struct.pack("f", value))[0] == value
