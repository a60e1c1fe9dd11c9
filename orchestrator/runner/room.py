"""How much a runner can hold, and how much of that an episode takes."""

import math

import msgspec

from paceline._core.config.schema import RunnerConfig
from paceline._core.process.machine import usable_cores, usable_memory_bytes

_ROUNDING = 1e-6


class Room(msgspec.Struct, frozen=True):
    """An amount of each thing that a runner can run out of."""

    episodes: float = 0
    cpus: float = 0
    memory_gib: float = 0

    def plus(self, other: "Room", times: int = 1) -> "Room":
        return Room(
            self.episodes + times * other.episodes,
            self.cpus + times * other.cpus,
            self.memory_gib + times * other.memory_gib,
        )

    def how_many(self, need: "Room", at_most: int) -> int:
        """How many times `need` fits."""
        pairs = (self.episodes, need.episodes), (self.cpus, need.cpus), (self.memory_gib, need.memory_gib)
        return math.floor(min([at_most, *(have / each + _ROUNDING for have, each in pairs if each)]))

    def __str__(self) -> str:
        return f"{self.cpus:g} CPUs and {self.memory_gib:g} GiB"


UNLIMITED = Room(math.inf, math.inf, math.inf)
ONE_EPISODE = Room(episodes=1)


def room_of(config: RunnerConfig, has_own_machine: bool) -> Room:
    """What the config leaves open is the machine's, or for the orchestrator's own runners has no limit."""
    default = UNLIMITED
    if has_own_machine:
        default = Room(math.inf, usable_cores(), usable_memory_bytes() / 2**30)
    return Room(
        config.episodes or default.episodes,
        config.cpus or default.cpus,
        config.memory_gib or default.memory_gib,
    )
