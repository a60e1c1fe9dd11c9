"""What a runner adds up for /metrics, so that the orchestrator's loop does no work per turn or episode."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

import msgspec
import psutil

from paceline._core.process.buckets import Buckets
from paceline._core.process.vitals import loop_lags
from paceline._core.records import GroupRecord

EPISODE_PARTS = ("setup", "generation", "scoring", "overhead")
TURN_PARTS = ("model", "env")

_REPORT_EVERY_S = 1.0


class GroupMetrics(msgspec.Struct):
    times: dict[str, Buckets] = {}
    """Histograms of seconds: of episodes under "total" and `EPISODE_PARTS`, of turns under `TURN_PARTS`."""
    stops: dict[str, int] = {}


class RunnerVitals(msgspec.Struct, tag=True):
    """A runner's load. `lag` and `cpu_s` are since its last report, so their totals outlast the process."""

    index: int
    lag: Buckets
    cpu_s: float
    memory_bytes: int
    tasks: int

    @classmethod
    def idle(cls, index: int) -> "RunnerVitals":
        return cls(index, Buckets(), 0.0, 0, 0)


def group_metrics(record: GroupRecord) -> GroupMetrics:
    times = {part: Buckets() for part in ("total", *EPISODE_PARTS, *TURN_PARTS)}
    for episode in record.episodes:
        for part in ("total", *EPISODE_PARTS):
            times[part].observe(getattr(episode.timing, f"{part}_s"))
        for turn in episode.turns:
            times["model"].observe(turn.model_s)
            times["env"].observe(turn.env_s)
    return GroupMetrics(times, dict(Counter(episode.stop for episode in record.episodes)))


async def report_vitals(index: int, send: Callable[[RunnerVitals], None]) -> None:
    process, lags, reported_cpu_s, due = psutil.Process(), Buckets(), 0.0, 0.0
    async for lag in loop_lags():
        lags.observe(lag)
        if time.monotonic() > due:
            cpu_s = time.process_time()
            memory_bytes, tasks = process.memory_info().rss, len(asyncio.all_tasks())
            send(RunnerVitals(index, lags, cpu_s - reported_cpu_s, memory_bytes, tasks))
            lags, reported_cpu_s, due = Buckets(), cpu_s, time.monotonic() + _REPORT_EVERY_S
