"""What a runner process does with the daemon's messages."""

import asyncio
import datetime
import inspect
import os
from contextlib import AbstractContextManager, AsyncExitStack, aclosing, suppress

from orchestrator.runner import messages
from orchestrator.runner.client.deadline import EpisodeDeadline
from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.client.router import GroupAffinity
from orchestrator.runner.client.session import Session
from orchestrator.runner.demonstrations import demonstration, held_out_samples
from orchestrator.runner.envs import live_envs
from orchestrator.runner.gateway.routes import open_gateway
from orchestrator.runner.gateway.sessions import EpisodeSessions
from orchestrator.runner.group import failed_group, play_group
from orchestrator.runner.metrics import group_metrics, report_vitals
from orchestrator.runner.outputs import read_name, read_need
from orchestrator.runner.room import room_of
from orchestrator.runner.stages.judge.judging import Judges
from orchestrator.runner.stages.summary import summarize_group
from orchestrator.runner.stages.teacher import Teachers
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.hooks import call_hook
from paceline._core.process.children import LAUNCH_VARIABLE
from paceline._core.process.framing import Channel
from paceline._core.records import GroupRecord, detach_arrays, encode_record
from paceline._core.runfolder.continuity import TaskDigests, check_tasks, task_difference
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import register
from paceline.env import Env

_MAX_HEARTBEAT_GAP_S = 1.0


class Runner:
    """Plays the groups that the daemon sends, passes each through its stages, and reports it back."""

    def __init__(self, config: Config, channel: Channel, index: int) -> None:
        self._config, self._channel, self._index = config, channel, index
        self._sessions = EpisodeSessions()

    async def start(self, stack: AsyncExitStack, welcome: messages.Welcome | None = None) -> None:
        """Open the client, the gateway and the envs, all until `stack` closes.

        A runner that joins has a `welcome`, and needs no run folder.
        """
        config, folder = self._config, RunFolder(self._config.run.dir)
        if welcome:
            run_id, created_at = welcome.run_id, welcome.created_at
            with suppress(FatalError, OSError):
                if folder.identity().id == run_id:
                    register(folder, "runner")
        else:
            register(folder, "runner")
            identity = folder.identity()
            run_id, created_at = identity.id, identity.created_at
        first_day = datetime.datetime.fromtimestamp(created_at, datetime.UTC).date()
        client = RendererClient(
            config, run_id, first_day, lambda url: self._channel.send(messages.WorkerFailing(url))
        )
        self._client = await stack.enter_async_context(aclosing(client))
        self._judges, self._teachers = Judges(client), Teachers(client)
        await self._teachers.check()
        self._base_url = await stack.enter_async_context(open_gateway(client, self._sessions, self._index))
        self._envs = await stack.enter_async_context(live_envs(config, client.models))
        self._channel.send(await self._ready(folder, welcome))

    async def _ready(self, folder: RunFolder, welcome: messages.Welcome | None) -> messages.Ready:
        """Describes the envs, and compares the training tasks with the run's."""
        ready = messages.Ready([], room_of(self._config.runner, has_own_machine=bool(welcome)))
        for (split, name), live in self._envs.items():
            info = messages.EnvInfo(split, name, len(live.tasks), False, live.fingerprint)
            if split == "train" and (settings := self._config.train.envs[name]).objective == "sft":
                renderer, max_length = (
                    self._client.models.of(settings).renderer,
                    self._config.model.max_length,
                )
                info.held_out = await held_out_samples(
                    name, live, settings.held_out_tasks, renderer, max_length
                )
            else:
                info.is_capped, info.has_needs = bool(live.env.max_concurrency), _has_needs(live.env)
            ready.envs.append(info)
        for name in self._config.train.envs:
            tasks = self._envs["train", name].tasks
            if not welcome:
                check_tasks(folder, name, tasks, os.environ.get(LAUNCH_VARIABLE, ""))
            elif name not in welcome.tasks:
                ready.new_tasks[name] = TaskDigests.of(tasks)
            elif difference := task_difference(welcome.tasks[name], tasks):
                ready.differences.append(f"the tasks of train.envs.{name}: {difference}")
        return ready

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = {group.create_task(self._send_heartbeats())}
            tasks.add(group.create_task(report_vitals(self._index, self._channel.send)))
            while message := await self._channel.receive():
                if isinstance(message, messages.Workers):
                    self._client.router.update(message.versions, message.is_paused, message.arriving)
                    self._teachers.started = message.teachers
                else:
                    answer = self._tell_needs if message.only_asks_needs else self._play
                    task = group.create_task(answer(message))
                    tasks.add(task)
                    task.add_done_callback(tasks.discard)
            for task in tasks:
                task.cancel()

    async def _send_heartbeats(self) -> None:
        """Sent from the event loop, so that an env which blocks the loop silences it."""
        while True:
            self._channel.send(messages.Heartbeat())
            await asyncio.sleep(min(_MAX_HEARTBEAT_GAP_S, self._config.orchestrator.silence_s / 4))

    async def _tell_needs(self, job: messages.Play) -> None:
        live = self._envs[job.split, job.env]
        try:
            async with asyncio.timeout(live.config.setup_timeout_s):
                need = read_need(await call_hook(live.env.resources, live.tasks[job.task_index]))
        except BaseException as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            doing = f"reading the resources of task {job.task_index} of {job.env}"
            self._report(job, failed_group(job, error, doing))
        else:
            self._channel.send(messages.Needs(job.group_id, need))

    async def _play(self, job: messages.Play) -> None:
        training = self._config.train.envs[job.env] if job.split == "train" else None
        is_written = training and training.objective == "sft"
        record = await (self._demonstration(job) if is_written else self._sampled_group(job))
        if training and training.teacher and not record.drop_reason:

            def on_wait(reason: str | None) -> None:
                self._channel.send(messages.Waiting(job.group_id, reason))

            await self._teachers.annotate(record, training.teacher, on_wait)
        self._report(job, record)

    async def _demonstration(self, job: messages.Play) -> GroupRecord:
        live = self._envs[job.split, job.env]
        await self._client.router.admit_chat(EpisodeDeadline())  # one at a time, between heartbeats
        try:
            task = live.tasks[job.task_index]
            self._channel.send(messages.Started(job.group_id, read_name(task.id, "a task's id")))
        except (Exception, SystemExit) as error:
            return failed_group(job, error, f"reading task {job.task_index} of {job.env}")
        renderer = self._client.models.of(live.config).renderer
        return demonstration(task, live.env, renderer, self._config.model.max_length)

    async def _sampled_group(self, job: messages.Play) -> GroupRecord:
        live = self._envs[job.split, job.env]
        affinity = GroupAffinity(job.version, exact=job.split == "eval")
        max_turns = live.config.max_turns or live.env.max_turns

        def open_session(seed: int) -> AbstractContextManager[Session]:
            session = self._client.open_session(seed, affinity, live.config, max_turns, job.split == "train")
            return self._sessions.hosting(session, self._base_url)

        def on_task(task_id: str) -> None:
            self._channel.send(messages.Started(job.group_id, task_id))

        judge = self._judges.for_group(live.config, affinity, job.seed)
        record = await play_group(job, live, open_session, on_task, judge)
        self._client.router.leave(affinity)
        return record

    def _report(self, job: messages.Play, record: GroupRecord) -> None:
        settings = self._envs[job.split, job.env].config
        record.path = "endpoint" if self._client.endpoint_of(settings) else "renderer"
        summary = summarize_group(record, job.split, self._config, getattr(settings, "discount", 1.0))
        arrays = detach_arrays(record)
        finished = messages.Finished(
            job.group_id, summary, encode_record(record), group_metrics(record), arrays
        )
        self._channel.send(finished)


def _has_needs(env: Env) -> bool:
    """An env from before the hook may have something else under its name."""
    hook = getattr(type(env), "resources", None)
    if hook is Env.resources or not inspect.isfunction(hook) or "resources" in getattr(env, "__dict__", ()):
        return False
    return len(inspect.signature(env.resources).parameters) == 1
