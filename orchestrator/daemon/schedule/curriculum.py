"""Task samplers: functions from an env's recorded rewards and a seed to its next task."""

import operator
import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from types import MappingProxyType

from orchestrator.daemon.schedule.task_order import task_for
from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.ledger import Ledger
from paceline._core.config.objectives import BUILT_IN_CURRICULUM
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError, one_line
from paceline._core.process.user_code import load_named
from paceline._core.rewards import with_ties_equal
from paceline._core.seeds import derive_seed

_FLOOR = 0.003
"""The weight of a task whose rewards were all equal. It may yet come within reach, or be forgotten."""
_LEAST_FOR_NEW = 0.015
"""So that new tasks come first while no played one teaches."""


@dataclass(frozen=True)
class PlayedTask:
    """What is known of one task. A user's sampler gets it, so fields are added, never changed."""

    id: str
    visits: int
    step: int
    rewards: tuple[float, ...]
    """Of its last group, which was in `step`. Empty if all its episodes failed."""
    spread: float
    """The standard deviation of a group's rewards. The last group counts as much as all before it."""
    widest_spread: float

    @classmethod
    def after(cls, group: Group, earlier: "PlayedTask | None") -> "PlayedTask":
        rewards = tuple(reward for reward in group.rewards if reward is not None)
        own = statistics.pstdev(with_ties_equal(rewards)) if rewards else 0.0
        earlier = earlier or cls("", 0, 0, (), own, own)
        spread, widest = earlier.spread / 2 + own / 2, max(own, earlier.widest_spread)
        return cls(group.task_id or "", earlier.visits + 1, group.step or 0, rewards, spread, widest)


@dataclass(frozen=True)
class TaskHistory:
    """An env's tasks after some step. A user's sampler gets it, so fields are added, never changed."""

    count: int
    step: int
    played: Mapping[int, PlayedTask]
    """By index."""

    @cached_property
    def _by_spread(self) -> tuple[list[int], list[float]]:
        """The played tasks and their running weights, worked out once for all the draws of a step."""
        widest = max(task.widest_spread for task in self.played.values()) or 1.0
        weights = (_FLOOR + task.spread / widest for task in self.played.values())
        return list(self.played), list(accumulate(weights))


TaskSampler = Callable[[TaskHistory, int], int | None]
"""Gives a task's index, or None for the next one of the plain order that has not been played."""


def middling(history: TaskHistory, seed: int) -> int | None:
    """Draws by the spread of each task's rewards. The fewer of them teach, the rarer are new ones."""
    if not history.played:
        return None
    rng, (indices, weights) = random.Random(seed), history._by_spread
    of_played = weights[-1]
    of_new = (history.count - len(indices)) * max((of_played / len(indices)) ** 2, _LEAST_FOR_NEW)
    if rng.random() * (of_played + of_new) < of_new:
        return None
    return rng.choices(indices, cum_weights=weights)[0]


class Curricula:
    """Draws for the envs that have a curriculum. All its state is read from the ledger's finished steps."""

    def __init__(self, config: Config, ledger: Ledger, sizes: Mapping[str, int]) -> None:
        self._ledger, self._sizes, self._seed = ledger, sizes, config.run.seed
        self._names = {name: env.curriculum for name, env in config.train.envs.items() if env.curriculum}
        self._played: dict[str, dict[int, PlayedTask]] = {name: {} for name in self._names}
        self._histories: dict[str, TaskHistory] = {}
        self._step = 0

    def task_for(self, env: str, draw: int, step: int) -> int:
        """The sampler sees the steps up to `step`, which must be finished."""
        self._read_through(step)
        name, size = self._names[env], self._sizes[env]
        history = self._histories.setdefault(
            env, TaskHistory(size, step, MappingProxyType(self._played[env]))
        )
        try:
            sampler: TaskSampler = middling if name == BUILT_IN_CURRICULUM else load_named(name)
            chosen = sampler(history, derive_seed(self._seed, "task", env, draw))
            if chosen is not None and not 0 <= operator.index(chosen) < size:
                raise ValueError(f"it must give an index from 0 to {size - 1}, not {chosen}")
        except BaseException as error:
            raise FatalError(f"train.envs.{env}.curriculum failed: {one_line(error)}") from error
        return self._next_new(env, draw) if chosen is None else int(chosen)

    def _next_new(self, env: str, draw: int) -> int:
        played, size = self._played[env], self._sizes[env]
        while (index := task_for(draw, size, self._seed, env)) in played and len(played) < size:
            draw += 1
        return index

    def _read_through(self, step: int) -> None:
        while self._step < step:
            self._step += 1
            self._histories.clear()
            for group in sorted(self._ledger.groups_of_step(self._step), key=lambda group: group.id):
                if (played := self._played.get(group.env)) is not None:
                    played[group.task_index] = PlayedTask.after(group, played.get(group.task_index))
