"""Task samplers: functions from an env's recorded rewards and a seed to its next task."""

import operator
import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from types import MappingProxyType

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

    @cached_property
    def _spread(self) -> float:
        return statistics.pstdev(with_ties_equal(self.rewards)) if self.rewards else 0.0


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
        spreads = [task._spread for task in self.played.values()]
        widest = max(spreads) or 1.0
        return list(self.played), list(accumulate(_FLOOR + spread / widest for spread in spreads))


TaskSampler = Callable[[TaskHistory, int], int]


def middling(history: TaskHistory, seed: int) -> int:
    """Draws by the spread of each task's last rewards. The fewer of them teach, the rarer are new ones."""
    rng = random.Random(seed)
    if not history.played:
        return rng.randrange(history.count)
    indices, weights = history._by_spread
    of_played = weights[-1]
    of_new = (history.count - len(indices)) * max((of_played / len(indices)) ** 2, _LEAST_FOR_NEW)
    if rng.random() * (of_played + of_new) < of_played:
        return rng.choices(indices, cum_weights=weights)[0]
    while (index := rng.randrange(history.count)) in history.played:
        pass
    return index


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
        if env not in self._histories:
            self._histories[env] = TaskHistory(self._sizes[env], step, MappingProxyType(self._played[env]))
        name = self._names[env]
        try:
            sampler: TaskSampler = middling if name == BUILT_IN_CURRICULUM else load_named(name)
            index = operator.index(sampler(self._histories[env], derive_seed(self._seed, "task", env, draw)))
            if not 0 <= index < self._sizes[env]:
                raise ValueError(f"it must give an index from 0 to {self._sizes[env] - 1}, not {index}")
        except BaseException as error:
            raise FatalError(f"train.envs.{env}.curriculum failed: {one_line(error)}") from error
        return index

    def _read_through(self, step: int) -> None:
        while self._step < step:
            self._step += 1
            self._histories.clear()
            for group in sorted(self._ledger.groups_of_step(self._step), key=lambda group: group.id):
                if (played := self._played.get(group.env)) is not None:
                    visits = played[group.task_index].visits if group.task_index in played else 0
                    rewards = tuple(reward for reward in group.rewards if reward is not None)
                    played[group.task_index] = PlayedTask(
                        group.task_id or "", visits + 1, self._step, rewards
                    )
