"""Plays one task as a group of one, through the runner's gateway, sessions and judge, and prints it."""

import asyncio
from contextlib import AbstractContextManager

from orchestrator.cli.columns import in_one_line, printable
from orchestrator.cli.episode_text import block, message_lines, outcome_lines
from orchestrator.cli.playing.choices import Choice
from orchestrator.cli.playing.printing import ChatPrinter, demonstration_lines, show
from orchestrator.cli.playing.replies import Replies, ScriptedRouter
from orchestrator.cli.playing.worker import serving_worker
from orchestrator.results.timing import timing_line
from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.client.router import GroupAffinity
from orchestrator.runner.client.session import Session
from orchestrator.runner.demonstrations import demonstration
from orchestrator.runner.envs import LiveEnv
from orchestrator.runner.gateway.routes import open_gateway
from orchestrator.runner.gateway.sessions import EpisodeSessions
from orchestrator.runner.group import play_group
from orchestrator.runner.messages import Play
from orchestrator.runner.stages.judge.judging import Judges
from orchestrator.runner.stages.summary import summarize_group
from paceline._core.config.loading import ParsedConfig
from paceline._core.config.secrets import scrubbed
from paceline._core.errors import FatalError
from paceline._core.records import EpisodeRecord, GroupRecord
from paceline._core.tool_watcher import tool_watcher


class Player:
    """One task of a started env. Each way to play it raises `FatalError` if the episode fails."""

    def __init__(self, client: RendererClient, choice: Choice, live: LiveEnv, task_index: int) -> None:
        self._client, self._choice, self._live, self._task_index = client, choice, live, task_index
        self._config = client.config

    def show_demonstration(self) -> None:
        task, renderer = (
            self._live.tasks[self._task_index],
            self._client.models.of(self._live.config).renderer,
        )
        show([in_one_line(f"Task {task.id} of {self._choice}, a demonstration: nothing is sampled.")])
        (episode,) = demonstration(task, self._live.env, renderer, self._config.model.max_length).episodes
        _raise_failure(episode)
        show(demonstration_lines(episode, renderer))
        if episode.note:
            show(["", *block("note", episode.note)])

    async def play_replies(self, replies: Replies) -> None:
        self._client.router = ScriptedRouter(self._client, replies)
        record = await self._play(f"the replies in {replies.path}")
        self._finish(record, *replies.notes())

    async def play_at_endpoint(self) -> None:
        endpoint = self._client.endpoint_of(self._choice.for_client)
        assert endpoint
        self._finish(await self._play(scrubbed(f"{endpoint.model} at {endpoint.url}")))

    async def play_with_worker(self, parsed: ParsedConfig, mark: str) -> None:
        show([in_one_line(f"Loading {self._config.model.name} ...")])
        async with serving_worker(parsed, self._client, mark) as worker, asyncio.TaskGroup() as group:
            watching = group.create_task(worker.watch())
            record = await self._play("the model")
            watching.cancel()
        self._finish(record)

    async def _play(self, who: str) -> GroupRecord:
        client, choice, live, seed = self._client, self._choice, self._live, self._config.run.seed
        affinity, sessions = GroupAffinity(0, exact=True), EpisodeSessions()
        max_turns = live.config.max_turns or live.env.max_turns
        is_training = choice.table == choice.split == "train"
        job = Play(
            group_id=1,
            split=choice.split,
            env=choice.name,
            task_index=self._task_index,
            size=1,
            version=0,
            seed=seed,
        )

        def on_task(task_id: str) -> None:
            show([in_one_line(f"Task {task_id} of {choice}, with {who}.")])

        async with open_gateway(client, sessions) as base_url:

            def open_session(seed: int) -> AbstractContextManager[Session]:
                session = client.open_session(seed, affinity, choice.for_client, max_turns, is_training)
                session.watcher = printer = ChatPrinter()
                tool_watcher.set(printer.tool_ran)
                return sessions.hosting(session, base_url)

            judge = Judges(client).for_group(choice.for_client, affinity, seed)
            return await play_group(job, live, open_session, on_task, judge)

    def _finish(self, record: GroupRecord, *notes: str) -> None:
        (episode,) = record.episodes
        summarize_group(record, "eval", self._config)  # adds the turns' rewards, and no advantage
        for message in record.prompt or ():
            show(["", *message_lines(message)])
        show(["", *outcome_lines(episode, record.answer), f"time: {timing_line(episode.timing)}"])
        if getattr(self._live.config, "teacher", None):
            notes = (*notes, "the teacher was not asked; in a run it would score each sampled token")
        for note in notes:
            show([in_one_line(f"Note: {note}.")])
        _raise_failure(episode)


def _raise_failure(episode: EpisodeRecord) -> None:
    if episode.error:
        first_line = scrubbed(episode.error).partition("\n")[0]
        raise FatalError(f"the episode failed: {printable(first_line)}")
