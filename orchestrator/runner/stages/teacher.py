"""The teacher's stage: it scores each sampled token. While it cannot, the group waits."""

import asyncio
import logging
import os
from collections.abc import Callable

from inference.client import RequestRefused, WorkerUnavailable
from inference.teacher_client import TeacherClient
from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.samples import branches
from paceline._core.arrays import ints, pack_floats
from paceline._core.config.schema import TeacherConfig
from paceline._core.config.secrets import scrubbed
from paceline._core.errors import FatalError
from paceline._core.records import GroupRecord, Turn

log = logging.getLogger(__name__)

_RETRY_S = 1.0
_PING_EVERY_S = 5.0
_IDS_AT_ONCE = 4096

OnWait = Callable[[str | None], None]
"""Told what a group waits for, and None once that is over."""


class Teachers:
    """The teachers of a runner's envs."""

    def __init__(self, client: RendererClient) -> None:
        self._client, self._config = client, client.config
        self._clients: dict[str, TeacherClient] = {}
        self._checked: set[str] = set()
        self._checking = asyncio.Lock()
        self.started: dict[str, str] = {}
        """By model, the URL of each teacher that the run has started, while it is up."""

    async def check(self) -> None:
        """Raises `FatalError` for a server that cannot be the teacher. One that is down is checked later."""
        for name, env in self._config.train.envs.items():
            try:
                if env.teacher and env.teacher.url:
                    await self._connect(env.teacher)
            except (FatalError, RequestRefused) as error:
                raise FatalError(f"train.envs.{name}.teacher: {error}") from None
            except WorkerUnavailable as error:
                log.warning("the teacher of %s is down: %s", name, error)

    async def annotate(self, record: GroupRecord, teacher: TeacherConfig, on_wait: OnWait) -> None:
        record.teacher_weight, reason = teacher.coefficient, None
        while True:
            try:
                await self._score_group(record, await self._connect(teacher))
                break
            except* (WorkerUnavailable, RequestRefused) as errors:
                self._checked.discard(str(teacher.url))  # it may come back with another model
                earlier, reason = reason, scrubbed(str(errors.exceptions[0]))
                if reason != earlier:
                    on_wait(reason)
            await asyncio.sleep(_RETRY_S)
        if reason:
            on_wait(None)

    async def _score_group(self, record: GroupRecord, server: TeacherClient) -> None:
        async with asyncio.TaskGroup() as group:
            scoring = [
                group.create_task(self._score(episode.turns, server))
                for episode in record.episodes
                if episode.error is None
            ]
            # A long sequence may take minutes, so only a ping tells a busy server from a frozen one.
            while scoring and (await asyncio.wait(scoring, timeout=_PING_EVERY_S))[1]:
                await server.models()

    async def _score(self, turns: list[Turn], server: TeacherClient) -> None:
        for token_ids, places in branches(turns):
            if all(turns[index].teacher_logprobs for index in places):  # before an outage
                continue
            # A server must have room to sample one more token, so a full context loses its last.
            logprobs = await server.logprobs(ints(token_ids)[: self._config.model.max_length - 1].tolist())
            for index, place in places.items():
                turns[index].teacher_logprobs = pack_floats(logprobs[place.start - 1 : place.stop - 1])

    async def _connect(self, teacher: TeacherConfig) -> TeacherClient:
        if not (url := teacher.url or self.started.get(str(teacher.model))):
            raise WorkerUnavailable(f"{teacher.model} is starting")
        key = os.environ.get(teacher.api_key_env) if teacher.api_key_env else None
        server = self._clients.setdefault(url, TeacherClient(self._client.http, url, key))
        if teacher.url:  # the command has compared a model's files
            async with self._checking:
                if url not in self._checked:
                    await self._check_server(server)
                    self._checked.add(url)
        return server

    async def _check_server(self, server: TeacherClient) -> None:
        renderer, max_length = self._client.renderer, self._config.model.max_length
        lengths = [card.max_model_len for card in await server.models() if card.max_model_len]
        if lengths and lengths[0] < max_length:
            raise FatalError(f"{server.url} takes {lengths[0]} tokens, and model.max_length is {max_length}")
        size = renderer._writer.vocabulary.size
        for start in range(0, size, _IDS_AT_ONCE):
            ids = list(range(start, min(size, start + _IDS_AT_ONCE)))
            # Tokenizers tidy white space in different ways as they decode.
            if "".join((await server.text_of(ids)).split()) != "".join(renderer.decode(ids).split()):
                raise FatalError(
                    f"{server.url} has another vocabulary than {self._config.model.name}: "
                    f"the ids from {ids[0]} to {ids[-1]} mean other text to it"
                )
