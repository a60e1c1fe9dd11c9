"""The plain order of envs and tasks. It is a pure function of counts, so a resume needs only those."""

import bisect
import itertools
import math
from collections.abc import Mapping

from paceline._core.config.objectives import scheduled_share
from paceline._core.config.schema import Config
from paceline._core.seeds import derive_seed

_GOLDEN = (5**0.5 - 1) / 2
_ROUNDS = 4


def env_for(count: int, weights: dict[str, float]) -> str:
    """Multiples of the golden ratio spread evenly, so every stretch of groups is close to the weights."""
    bounds = list(itertools.accumulate(weights.values()))
    return list(weights)[bisect.bisect_right(bounds, (count * _GOLDEN + 0.5) % 1 * bounds[-1])]


def weights_at(step: int, config: Config) -> dict[str, float]:
    """The envs that have a share of this step. Schedules are set aside if `paceline set` has left none."""
    envs = {name: env for name, env in config.train.envs.items() if env.weight}
    scheduled = {name: env.weight * scheduled_share(env.weight_schedule, step) for name, env in envs.items()}
    positive = {name: weight for name, weight in scheduled.items() if weight}
    return positive or {name: env.weight for name, env in envs.items()}


def draws_in_epochs(config: Config, sizes: Mapping[str, int]) -> dict[str, int]:
    """How many groups each env has in `run.epochs` passes over its tasks."""
    assert config.run.epochs
    names = [name for name, env in config.train.envs.items() if env.weight]
    return {name: math.ceil(round(config.run.epochs * sizes[name], 6)) for name in names}


def task_for(draw: int, size: int, seed: int, env: str) -> int:
    """A new shuffle for each epoch, in constant memory: a Feistel network, walked until it lands in range."""
    epoch, index = divmod(draw, size)
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (derive_seed(seed, env, epoch, turn, right) & mask)
        index = left << half_bits | right
        if index < size:
            return index
