"""Prometheus metrics that are read from the run folder. While its disk hangs, the last values stay."""

import asyncio
import logging
import shutil
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline._core.config.schema import Config
from paceline._core.process.background import BackgroundJob
from paceline._core.runfolder.faults import recorded_faults
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import Registration, Role, registered
from paceline._core.runfolder.settings import live_config

log = logging.getLogger(__name__)

_PATIENCE_S = 1.0


class RunFolderCollector(Collector):
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._reader = BackgroundJob()
        self._families: list[Metric] = []
        self.processes: list[Registration] = []

    async def refresh(self) -> None:
        if not self._reader.is_busy:
            self._reader.start(self._read)
        await asyncio.wait([self._reader.finished()], timeout=_PATIENCE_S)

    def collect(self) -> Iterator[Metric]:
        return iter(self._families)

    def _read(self) -> None:
        try:
            self.processes = registered(self._folder)
            self._families = list(self._measure())
        except Exception as error:
            log.warning("cannot read the run folder for /metrics: %s", error)

    def _measure(self) -> Iterator[Metric]:
        # From the run folder, since the orchestrator cannot count its own restarts.
        faults = Counter(fault.role for fault in recorded_faults(self._folder))
        restarts = CounterMetricFamily("paceline_restarts", "Processes and links replaced", labels=["role"])
        for role in (*get_args(Role), "link"):
            restarts.add_metric([role], faults[role])
        yield restarts
        usage, inference = shutil.disk_usage(self._folder.path), live_config(self._config).inference
        yield GaugeMetricFamily("paceline_disk_free_bytes", "Free space for the run folder", usage.free)
        yield GaugeMetricFamily("paceline_disk_size_bytes", "The size of its file system", usage.total)
        wanted = inference.workers + len(inference.urls) if self._config.needs_workers else 0
        yield GaugeMetricFamily("paceline_workers_wanted", "Workers that the config counts or names", wanted)
