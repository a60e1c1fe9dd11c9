"""Shares out a machine's GPUs, without loading CUDA."""

import functools
import itertools
import os
import subprocess
from collections.abc import Sequence

from paceline._core.config.schema import Config

STORE_FILE_VARIABLE = "PACELINE_STORE_FILE"
"""Where the ranks of a trainer on one machine meet."""
TRAINER_SHARE_VARIABLE = "PACELINE_GPU_SHARE"
"""The share of each of the trainer's GPUs that workers leave to it."""
SHARE_OF_OWN_GPU = 0.9
"""For a worker's unshared GPU. By default vLLM takes all, and leaves a transfer's buffers none."""

_USABLE_MEMORY = 0.9
_TRAINER_SHARES = 2  # it holds gradients and optimizer state too


@functools.cache
def visible_gpus() -> list[str]:
    """The visible GPUs, as CUDA_VISIBLE_DEVICES names them."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not count:
        return list(map(str, range(count)))
    return list(itertools.takewhile(lambda name: name not in ("", "-1"), map(str.strip, chosen.split(","))))


def engine_count(config: Config) -> int:
    """The workers that the run starts, and after them its teachers."""
    return (config.inference.workers if config.needs_workers else 0) + len(config.train.teacher_models)


class GpuPlan:
    """Which GPUs each role gets: the trainer the first ones and workers the last, so either can grow."""

    def __init__(self, config: Config, visible: Sequence[str], with_trainer: bool) -> None:
        """The config's lists are places in `visible`, and must have been checked against it."""
        self._config = config
        inference, ranks = config.inference, config.trainer.ranks_per_node
        for_workers = [visible[place] for place in inference.gpus]
        listed = [visible[place] for place in config.trainer.gpus]
        unclaimed = sorted(visible, key=for_workers.__contains__)
        self.trainer = (listed or unclaimed)[:ranks] if with_trainer else []
        self._per_worker = inference.ranks_per_worker
        free = [gpu for gpu in reversed(visible) if gpu not in self.trainer]
        pool = for_workers or (free if len(free) >= self._per_worker else list(reversed(visible)))
        self._pool = pool[: len(pool) - len(pool) % self._per_worker]

    def worker(self, index: int) -> list[str]:
        start = index * self._per_worker % max(1, len(self._pool))
        return self._pool[start : start + self._per_worker]

    @property
    def trainer_share(self) -> float:
        """The share of memory that workers leave on the most crowded of the trainer's GPUs."""
        workers = range(engine_count(self._config))
        taken = [
            sum(self.memory_share(each) or 0 for each in workers if gpu in self.worker(each))
            for gpu in self.trainer
        ]
        return round(1 - max(taken, default=0), 3)

    def memory_share(self, index: int) -> float | None:
        """The share of its GPUs' memory that a worker may use, or None if it has them to itself."""
        own = self.worker(index)
        shares = sum(self.worker(other) == own for other in {index, *range(engine_count(self._config))})
        if any(gpu in self.trainer for gpu in own):
            shares += _TRAINER_SHARES
        return round(_USABLE_MEMORY / shares, 3) if own and shares > 1 else None
