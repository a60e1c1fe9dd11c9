"""What a runner process does with the daemon's messages."""

import asyncio
import datetime
import os
from contextlib import AbstractContextManager, AsyncExitStack, aclosing

from orchestrator.runner import messages
from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.client.router import GroupAffinity
from orchestrator.runner.client.session import Session
from orchestrator.runner.envs import live_envs
from orchestrator.runner.gateway.routes import open_gateway
from orchestrator.runner.gateway.sessions import EpisodeSessions
from orchestrator.runner.group import play_group
from orchestrator.runner.metrics import group_metrics, report_vitals
from orchestrator.runner.stages.judge.judging import Judges
from orchestrator.runner.stages.summary import summarize_group
from paceline._core.config.schema import Config
from paceline._core.config.secrets import scrubbed
from paceline._core.process.children import LAUNCH_VARIABLE
from paceline._core.process.framing import Channel
from paceline._core.records import detach_arrays, encode_record
from paceline._core.runfolder.continuity import check_tasks
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import register

_MAX_HEARTBEAT_GAP_S = 1.0


class Runner:
    """Plays the groups that the daemon sends, passes each through its stages, and reports it back."""

    def __init__(self, config: Config, channel: Channel, index: int) -> None:
        self._config, self._channel, self._index = config, channel, index
        self._sessions = EpisodeSessions()

    async def start(self, stack: AsyncExitStack) -> None:
        """Open the client, the gateway and the envs, all until `stack` closes."""
        config, folder = self._config, RunFolder(self._config.run.dir)
        register(folder, "runner")
        identity = folder.identity()
        first_day = datetime.datetime.fromtimestamp(identity.created_at, datetime.UTC).date()
        client = RendererClient(
            config, identity.id, first_day, lambda url: self._channel.send(messages.WorkerFailing(url))
        )
        self._client = await stack.enter_async_context(aclosing(client))
        self._judges = Judges(client)
        self._base_url = await stack.enter_async_context(open_gateway(client, self._sessions, self._index))
        self._envs = await stack.enter_async_context(live_envs(config, client.models))
        for name in config.train.envs:
            check_tasks(folder, name, self._envs["train", name].tasks, os.environ.get(LAUNCH_VARIABLE, ""))
        infos = [
            messages.EnvInfo(split, name, len(live.tasks), bool(live.env.max_concurrency), live.fingerprint)
            for (split, name), live in self._envs.items()
        ]
        self._channel.send(messages.Ready(infos))

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as group:
            tasks = {group.create_task(self._send_heartbeats())}
            tasks.add(group.create_task(report_vitals(self._index, self._channel.send)))
            while message := await self._channel.receive():
                if isinstance(message, messages.Workers):
                    self._client.router.update(message.versions, message.is_paused)
                else:
                    task = group.create_task(self._play(message))
                    tasks.add(task)
                    task.add_done_callback(tasks.discard)
            for task in tasks:
                task.cancel()

    async def _send_heartbeats(self) -> None:
        """Sent from the event loop, so that an env which blocks the loop silences it."""
        while True:
            self._channel.send(messages.Heartbeat())
            await asyncio.sleep(min(_MAX_HEARTBEAT_GAP_S, self._config.orchestrator.silence_s / 4))

    async def _play(self, job: messages.Play) -> None:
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
        record.path = "endpoint" if self._client.endpoint_of(live.config) else "renderer"
        for episode in record.episodes:
            episode.error = episode.error and scrubbed(episode.error)
        summary = summarize_group(record, job.split, self._config)
        arrays = detach_arrays(record)
        finished = messages.Finished(
            job.group_id, summary, encode_record(record), group_metrics(record), arrays
        )
        self._channel.send(finished)
