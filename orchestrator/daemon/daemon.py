"""The orchestrator's loop: collect what has happened, ask the planner, carry out its plan."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import TypeVar

from aiohttp import web

from orchestrator.daemon.fleet.fleet import Fleet
from orchestrator.daemon.health import RunHealth
from orchestrator.daemon.joined_runners import JoinedRunners
from orchestrator.daemon.local_runners import LocalRunners
from orchestrator.daemon.metrics.exporter import MetricsExporter
from orchestrator.daemon.planning import Planning
from orchestrator.daemon.pruning import Pruner, PruningDelay
from orchestrator.daemon.routes import application
from orchestrator.daemon.run_store import RunStore
from orchestrator.daemon.runner_pool import RunnerPool
from orchestrator.daemon.sample_server import SampleServer
from orchestrator.daemon.schedule.outages import EnvOutages
from orchestrator.daemon.schedule.planner import Events, Plan
from orchestrator.daemon.teachers import TeacherWatch
from orchestrator.daemon.trackers.pool import TrackerPool
from orchestrator.results.ledger.group import Group
from orchestrator.results.status import State, Status, write_status
from orchestrator.runner import messages
from orchestrator.runner.metrics import RunnerVitals
from paceline._core import wire
from paceline._core.config.schema import Config
from paceline._core.http_session import http_session
from paceline._core.process.background import BackgroundJob, wait_at_most
from paceline._core.process.children import is_restart
from paceline._core.process.heartbeat import Heartbeat, last_progress
from paceline._core.process.listening import listen
from paceline._core.process.outage import OUTAGE_S
from paceline._core.runfolder.faults import record_fault
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import register
from paceline._core.runfolder.requests import Requests, latest_stop, read_requests
from paceline._core.runfolder.settings import with_changes
from paceline._core.runfolder.token import token_for
from paceline._core.runfolder.versions import newest_checkpoint

log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK_S = 0.25
_READ_REQUESTS_EVERY_S = 0.4
_TRAINERS_KEYS = (("trainer", "lr"), ("eval", "every"))


class Daemon:
    """The orchestrator's main loop, which owns the parts that this package's docstring lists."""

    def __init__(self, config: Config, config_file: Path) -> None:
        folder = RunFolder(config.run.dir)
        self._config, self._folder = config, folder
        self._wake = asyncio.Event()
        self._events = Events()
        self._payloads: list[messages.Finished] = []
        self._http = http_session()
        self._store = RunStore(folder)
        self._cleanup = BackgroundJob()  # a large version may take minutes to delete
        self._pruner, self._pruning_delay = Pruner(config, folder), PruningDelay(time.monotonic)
        self._spared: set[int] = set()
        """The old versions that workers were loading at the last pruning."""
        self._metrics = MetricsExporter(config, folder, lambda: self._fleet.workers)
        self._trackers = TrackerPool(config, config_file)
        self._fleet: Fleet = Fleet(
            config, folder, self._http, self._on_fleet_change, self._metrics.count_update
        )
        self._samples = SampleServer(
            folder, config.orchestrator.silence_s, self._store.stream_item, self._wake.set
        )
        self._runners = RunnerPool(config, self._on_report, self._on_runner_lost)
        self._local_runners = LocalRunners(config, config_file, self._runners)
        self._joined_runners = JoinedRunners(config, folder, self._runners)
        self._playing: dict[int, Group] = {}
        self._outages = EnvOutages(min(OUTAGE_S, config.orchestrator.give_up_s), is_restart())
        self._teachers = TeacherWatch(config, folder)
        self._health = RunHealth(
            config, self._fleet, self._samples, self._runners, self._playing, self._outages, self._teachers
        )
        self._plan: Plan | None = None
        self._status = Status()
        self._heartbeat = Heartbeat()
        self._requests, self._next_read = Requests(), 0.0
        self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True
        self._wake.set()

    async def run(self) -> None:
        settings = self._config.orchestrator
        step = await self._store.open()
        await self._metrics.restore(step)
        token, earlier_stop = token_for(self._folder, settings.host), latest_stop(self._folder)
        routes = application(self._store, self._metrics, self._why_not_ready, token)
        self._joined_runners.add_route(routes)
        server = web.AppRunner(routes, access_log=None)
        url = await listen(server, settings.host, settings.port, "orchestrator.port")
        samples_address = self._samples.bind(settings.host, settings.samples_port)
        register(self._folder, "orchestrator", url=url, samples_address=samples_address)
        self._status = Status(step=step, url=url)
        log.info("listening at %s, after step %d", url, step)
        self._heartbeat.beat()
        await self._read_requests()  # before samples flow, so that the trainer takes no step without them
        try:
            async with asyncio.TaskGroup() as group:
                parts = self._fleet, self._samples, self._trackers
                tasks = [group.create_task(part.run()) for part in parts]
                tasks.append(group.create_task(self._local_runners.run(has_trained=step > 0)))
                final_state = await self._loop()
                was_asked_to_stop = await asyncio.to_thread(latest_stop, self._folder) != earlier_stop
                await self._joined_runners.dismiss(is_final=final_state == "done" or was_asked_to_stop)
                for task in tasks:
                    task.cancel()
        finally:
            await self._fleet.release()
            await self._http.close()
        await self._remove_old_arrays()  # the last checkpoint comes after the last step
        await self._with_heartbeat(self._store.close())
        await self._with_heartbeat(self._cleanup.finished())
        await self._write_status(Status(state=final_state, step=self._status.step))

    async def _loop(self) -> State:
        while not self._runners.envs.done():
            if self._is_stopping:
                return "stopped"
            await self._publish_status()
            await asyncio.wait([self._runners.envs], timeout=_TICK_S)
        thread, envs = self._store.thread, self._runners.envs.result()
        self._store.held_out_at = functools.partial(self._held_out_at, envs)
        starting = thread.call(Planning, self._config, self._folder, self._store.ledger, envs)
        planning = await self._with_heartbeat(starting)
        while True:
            await self._read_requests()
            is_last_round = self._is_stopping
            self._wake.clear()
            plan = await self._next_plan(planning, admits_groups=not is_last_round)
            await self._carry_out(plan)
            if plan.done and not await self._trainer_may_replay():
                return "done"
            if is_last_round:
                await self._with_heartbeat(thread.call(planning.planner.stop))
                return "stopped"
            await wait_at_most(_TICK_S, self._wake.wait())

    def _held_out_at(self, envs: list[messages.EnvInfo], step: int) -> dict[str, list[wire.Sample]]:
        every = with_changes(self._config, self._requests.changes).eval.every
        is_due = step == self._config.run.steps or (every and step % every == 0)
        return {each.env: each.held_out for each in envs if each.held_out and is_due}

    async def _trainer_may_replay(self) -> bool:
        """Until the last step is saved, a trainer that dies needs us for its replay."""
        if not self._config.train.envs:
            return False
        return await self._store.thread.call(newest_checkpoint, self._folder) < self._config.run.steps

    async def _next_plan(self, planning: Planning, admits_groups: bool) -> Plan:
        events, self._events = self._events, Events()
        payloads, self._payloads = self._payloads, []
        events.is_paused, events.is_stopping = self._requests.is_paused, not admits_groups
        if admits_groups:
            events.serving = self._fleet.admission_version if self._config.needs_workers else 0
            events.checked = self._fleet.checked_version
            events.workers = len(self._fleet.serving)
        arguments = events, payloads, self._samples.published, self._requests.changes
        return await self._with_heartbeat(self._store.thread.call(planning.advance, *arguments))

    async def _read_requests(self) -> None:
        if time.monotonic() > self._next_read:
            self._requests = await asyncio.to_thread(read_requests, self._folder)
            await self._teachers.look()
            self._next_read = time.monotonic() + _READ_REQUESTS_EVERY_S
            for_trainer = [change for change in self._requests.changes if change.key in _TRAINERS_KEYS]
            whole = self._fleet.chains.wanted_whole
            await self._samples.steer(wire.Steering(self._requests.checkpoint, for_trainer, whole))

    async def _carry_out(self, plan: Plan) -> None:
        before, self._plan = self._plan, plan
        self._fleet.set_target(plan.version, plan.leases[0] if plan.leases else None)
        if self._config.inference.deltas:  # the trainer's wholes do not follow a change of eval.every
            self._fleet.chains.ask_for_whole(max(plan.leases, default=0))
        self._send_workers_to_runners()
        for group in plan.start:
            self._playing[group.id] = group
            self._play(group)
        self._samples.notify_new_items()
        self._metrics.count_plan(plan)
        if plan.steps or plan.is_paused:
            self._health.note_progress()
        await self._publish_status()
        has_moved_on = not before or (before.version, before.leases) != (plan.version, plan.leases)
        is_released = bool(self._spared - self._fleet.versions_in_use)
        is_due = self._pruning_delay.is_over(has_moved_on or is_released, groups_started=bool(plan.start))
        if is_due or plan.done or self._is_stopping:
            self._start_pruning()
        if has_moved_on:
            await self._remove_old_arrays()
        self._health.give_up_if_all_fails(plan)

    def _start_pruning(self) -> None:
        if (plan := self._plan) and self._config.train.envs:  # an eval alone knows nothing of leases
            self._cleanup.raise_if_failed()
            held = set() if plan.done else self._fleet.versions_held
            in_use = self._fleet.versions_in_use
            self._spared = in_use - {plan.version}
            self._cleanup.start(self._pruner.prune, plan.version, plan.leases, in_use, held)

    async def _remove_old_arrays(self) -> None:
        if self._config.train.envs:  # an eval alone may have another config than the run
            await self._with_heartbeat(self._store.remove_old_arrays(self._config.trainer.keep_checkpoints))

    def _play(self, group: Group) -> None:
        self._outages.note_start(group, time.monotonic())
        self._runners.play(group)

    def _on_report(self, message: messages.News) -> None:
        if isinstance(message, RunnerVitals):
            self._metrics.runners.count(message)
            return
        if isinstance(message, messages.WorkerFailing):
            self._fleet.mark_suspect(message.url)
            return
        if isinstance(message, messages.Started):
            self._events.task_ids[message.group_id] = message.task_id
            return
        group = self._playing[message.group_id]
        if isinstance(message, messages.Waiting):
            self._teachers.note(group, message.reason)
            return
        self._teachers.note(group, None)  # it may have waited on a runner that has left
        if delay_s := self._outages.retry_delay_s(group, message.summary, time.monotonic()):
            log.warning("group %d of %s will be played again after an outage", group.id, group.env)
            asyncio.get_running_loop().call_later(delay_s, self._play, group)
            return
        del self._playing[group.id]
        self._events.finished[group.id] = message.summary
        self._payloads.append(message)
        self._metrics.episodes.count(group.split, group.env, message.summary, message.metrics)
        if late := message.metrics.stops.get("timeout"):
            log.warning("%d episodes of %s ran out of time, in group %d", late, group.env, group.id)
            self._health.timeouts[group.env] += late
        self._health.note_progress()
        self._wake.set()

    def _on_runner_lost(self, group_ids: list[int], how_it_ended: str) -> None:
        self._health.last_runner_exit = how_it_ended
        fault = f"it {how_it_ended}"
        asyncio.get_running_loop().run_in_executor(None, record_fault, self._folder, "runner", fault)
        for group_id in group_ids:
            self._teachers.note(self._playing.pop(group_id), None)
            self._outages.note_loss(group_id)
        self._events.lost += group_ids
        if len(group_ids) == 1:
            self._events.lost_alone.update(group_ids)
        self._metrics.lost_groups.inc(len(group_ids))
        self._wake.set()

    def _on_fleet_change(self) -> None:
        self._send_workers_to_runners()
        self._wake.set()

    def _send_workers_to_runners(self) -> None:
        is_paused = bool(self._plan and self._plan.is_paused)
        fleet = self._fleet
        self._runners.set_workers(
            messages.Workers(fleet.serving, is_paused, self._teachers.urls, fleet.arriving)
        )

    async def _publish_status(self) -> None:
        self._heartbeat.beat()
        self._health.give_up_if_a_role_is_missing(self._plan)
        status = self._health.status(self._status, self._plan)
        self._metrics.stalled.set(self._health.is_stalled)
        self._metrics.workers_serving.set(len(self._fleet.serving))
        self._metrics.runners_ready.set(self._runners.ready)
        self._metrics.waiting_for_teacher.set(self._teachers.waiting_groups)
        if status != self._status:
            if status.state == "stalled":
                log.warning("stalled: waiting for %s", status.waiting_for)
            self._status = status
            await self._write_status(status)

    async def _write_status(self, status: Status) -> None:
        await self._with_heartbeat(asyncio.to_thread(write_status, self._folder, status))

    async def _with_heartbeat(self, disk_work: Awaitable[T]) -> T:
        """Keeps beating meanwhile, unless the disk finishes nothing for `stall_s`, which is a hang."""

        async def beat(began: float) -> None:
            while time.monotonic() - max(began, last_progress()) < self._config.orchestrator.stall_s:
                self._heartbeat.beat()
                await asyncio.sleep(_TICK_S)

        beating = asyncio.create_task(beat(time.monotonic()))
        try:
            return await disk_work
        finally:
            beating.cancel()

    def _why_not_ready(self) -> str | None:
        waiting_for = None if self._status.state == "running" else self._status.waiting_for
        return self._health.missing_role() or waiting_for
