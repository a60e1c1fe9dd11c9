"""Gathers the daemon's Prometheus metrics, and serves /metrics and /targets."""

import asyncio
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, get_args

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Summary

from orchestrator.daemon.fleet.worker import UpdateTimes, Worker
from orchestrator.daemon.metrics.disk import RunFolderCollector
from orchestrator.daemon.metrics.episodes import EpisodeCollector
from orchestrator.daemon.metrics.learning import LearningMetrics
from orchestrator.daemon.metrics.runners import RunnerCollector
from orchestrator.daemon.metrics.targets import target_groups
from orchestrator.daemon.schedule.planner import Plan
from paceline._core.config.schema import Config
from paceline._core.process.vitals import serve_metrics
from paceline._core.runfolder.layout import RunFolder
from paceline._core.task import Split


class MetricsExporter:
    """The daemon's Prometheus registry, with the metrics for the run's state and its workers."""

    def __init__(
        self, config: Config, folder: RunFolder, workers: Callable[[], Mapping[str, Worker]]
    ) -> None:
        self._folder, self._workers = folder, workers
        self.registry = CollectorRegistry()
        self.episodes = EpisodeCollector(config.envs())
        self.runners = RunnerCollector(config.orchestrator.runners)
        self._disk = RunFolderCollector(config, folder)
        self._learning = LearningMetrics(config, self.registry)
        for collector in (self.episodes, self.runners, self._disk):
            self.registry.register(collector)
        gauge = partial(Gauge, namespace="paceline", registry=self.registry)
        summary = partial(Summary, namespace="paceline", registry=self.registry)
        gauge("planned_steps", "The step that ends the run").set(config.run.steps if config.train.envs else 0)
        self._step = gauge("step", "The last finished step")
        self.waiting_for_teacher = gauge("groups_waiting_for_teacher", "Played groups whose teacher is down")
        self.workers_serving = gauge("workers_serving", "Workers that get traffic")
        self.runners_ready = gauge("runners_ready", "Runners that take groups")
        self.stalled = gauge("stalled", "1 while the run makes no progress")
        self._is_paused = gauge("paused", "1 while an operator has paused the run")
        self._playing = gauge("groups_playing", "Groups in flight", ["split"])
        self._steps_queued = gauge("steps_queued", "Whole steps that the trainer has yet to finish")
        self._evals_owed = gauge("evals_owed", "Versions whose evals have yet to finish")
        self._paused = summary("update_pause_seconds", "Time that a worker was paused for new weights")
        self._delay = summary("update_delay_seconds", "Time from an optimizer step until a worker served it")
        self.lost_groups = Counter(
            "paceline_groups_lost", "Groups in flight when their runner ended", registry=self.registry
        )
        faulty = gauge("workers_faulty", "Workers that are out of service")
        faulty.set_function(lambda: sum(map(bool, self._of_workers("fault"))))
        loading = gauge("workers_loading", "Workers that are taking weights")
        loading.set_function(lambda: len(self._of_workers("loading")))
        oldest = gauge("oldest_served_version", "The oldest version on a worker")
        oldest.set_function(lambda: min(self._of_workers("version"), default=math.nan))
        for split in get_args(Split):
            self._playing.labels(split)

    async def restore(self, step: int) -> None:
        """After a restart, the gauges go on from the journals' newest lines."""
        self._step.set(step)
        await asyncio.to_thread(self._learning.restore, self._folder)

    def add_routes(self, app: web.Application) -> None:
        serve_metrics(app, self.registry, before=self._disk.refresh)
        app.router.add_get("/targets", self._targets)

    def count_update(self, times: UpdateTimes) -> None:
        self._paused.observe(times.paused_s)
        self._delay.observe(times.since_step_s)

    def count_plan(self, plan: Plan) -> None:
        self._step.set(plan.version)
        self._is_paused.set(plan.is_paused)
        self._steps_queued.set(max(0, plan.sealed_steps - plan.version))
        self._evals_owed.set(len(plan.leases))
        for split, groups in plan.playing.items():
            self._playing.labels(split).set(groups)
        self._learning.show(plan.steps, plan.evals)
        for line in plan.steps:
            self._learning.count(line)

    async def _targets(self, request: web.Request) -> web.Response:
        await self._disk.refresh()
        run = self._folder.path.name
        return web.json_response(target_groups(run, request.host, self._disk.processes, self._workers()))

    def _of_workers(self, field: str) -> list[Any]:
        """That field of each worker that has it set. A scrape calls this on another thread."""
        values = [getattr(worker, field) for worker in list(self._workers().values())]
        return [value for value in values if value is not None]
