"""The cores and memory that this process may use. A container or a Slurm job has less than its host."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for quota, period in _limits("cpu.max"):
        cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for (limit,) in _limits("memory.max"))])


def _limits(name: str) -> Iterator[list[int]]:
    """The numbers in that file of our cgroup and of each one above it, where they are set."""
    own = Path()
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip())
    for group in (own, *own.parents):
        with contextlib.suppress(OSError, ValueError):
            yield [int(word) for word in (_CGROUPS / group / name).read_text().split()]
