"""The daemon's end of `paceline runner`: it admits runners that agree with the run, until they are gone."""

import asyncio
import importlib.metadata
import logging
import os
from collections.abc import Iterator

from aiohttp import web

from orchestrator.daemon.runner_pool import RunnerPool
from orchestrator.runner import messages
from orchestrator.runner.definition import definition_of
from orchestrator.runner.link import ROUTE, Link, LinkLost
from paceline._core.config.schema import Config
from paceline._core.process.children import LAUNCH_VARIABLE
from paceline._core.process.listening import require_bearer_token
from paceline._core.runfolder.continuity import TaskDigests, record_tasks, recorded_tasks
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.token import run_token

log = logging.getLogger(__name__)

_FAREWELL_PATIENCE_S = 2


class JoinedRunners:
    """The runners that are connected to the daemon's port."""

    def __init__(self, config: Config, folder: RunFolder, pool: RunnerPool) -> None:
        self._config, self._folder, self._pool = config, folder, pool
        # Read now, as our own runners do: a later edit must not pass for the run's code.
        self._definition = asyncio.create_task(asyncio.to_thread(definition_of, config))
        self._admitting = asyncio.Lock()
        self._links: dict[Link, asyncio.Future[None]] = {}
        self._is_closing = False

    def add_route(self, app: web.Application) -> None:
        """It needs the token on loopback too, since whoever joins says what is trained."""
        guard = require_bearer_token(run_token(self._folder), "the run's token")

        async def guarded(request: web.Request) -> web.StreamResponse:
            return await guard(request, self._handle)

        app.router.add_get(ROUTE, guarded)

    async def _handle(self, request: web.Request) -> web.WebSocketResponse:
        if self._is_closing:
            raise web.HTTPServiceUnavailable
        socket = web.WebSocketResponse(max_msg_size=0, compress=False)
        await socket.prepare(request)
        name = f"{request.query.get('name', '')[:100]} at {request.remote}"
        link = Link(socket, messages.FromJoined, self._config.orchestrator.silence_s)
        self._links[link] = asyncio.get_running_loop().create_future()
        try:
            async with link.open():
                await self._serve(link, name)
        finally:
            self._links.pop(link).set_result(None)
        return socket

    async def dismiss(self, is_final: bool) -> None:
        """Tells the runners that the daemon ends. Unless that is final, they wait for the next one."""
        self._is_closing = True
        for link in self._links:
            link.send(messages.Farewell(is_final))
        if self._links:
            await asyncio.wait(self._links.values(), timeout=_FAREWELL_PATIENCE_S)

    async def _serve(self, link: Link, name: str) -> None:
        index, reason, is_crash = None, "broke its link", True
        try:
            link.send(await self._welcome())
            message = await link.receive()
            if isinstance(message, messages.Ready):
                index = await self._admit(link, message)
                if index is not None:
                    log.info("runner %s has joined, with room for %s", name, message.room)
                message = await self._listen(link, index)
            reason, is_crash = _departure(message)
        except LinkLost as error:
            reason = str(error)
        finally:
            self._let_go(index, name, reason, is_crash)

    async def _listen(self, link: Link, index: int | None) -> object:
        """Returns the runner's last message. One that was refused has no index, and says why it fails."""
        while isinstance(message := await link.receive(), messages.Report | messages.Closing):
            if index is None:
                continue
            if isinstance(message, messages.Closing):
                self._pool.suspend(index)
            else:
                self._pool.receive(index, message)
        return message

    async def _welcome(self) -> messages.Welcome:
        if self._config.orchestrator.runners:  # it is our own runners that say what the tasks are
            await asyncio.shield(self._pool.envs)
        identity = await asyncio.to_thread(self._folder.identity)
        return messages.Welcome(
            release=importlib.metadata.version("paceline"),
            run_id=identity.id,
            created_at=identity.created_at,
            is_training=bool(self._config.train.envs),
            definition=await asyncio.shield(self._definition),
            tasks=await asyncio.to_thread(self._recorded_tasks),
            workers=self._pool.worker_urls,
        )

    def _recorded_tasks(self) -> dict[str, TaskDigests]:
        is_settled = self._pool.envs.done()
        found = {env: recorded_tasks(self._folder, env, is_settled) for env in self._config.train.envs}
        return {env: digests for env, digests in found.items() if digests}

    async def _admit(self, link: Link, ready: messages.Ready) -> int | None:
        """Returns its index in the pool, or None if it is refused."""
        async with self._admitting:  # the first to be admitted settles the tasks for the others
            lines = [*ready.differences, *await asyncio.to_thread(self._settle_tasks, ready)]
            if self._pool.envs.done() and not lines:
                lines += _env_differences(ready.envs, self._pool.envs.result())
            if lines:
                link.send(messages.Refusal(lines))
                return None
            return self._pool.add(link.send, ready)

    def _settle_tasks(self, ready: messages.Ready) -> list[str]:
        """For the envs that had no record when this runner was welcomed. Returns how they differ now."""
        if ready.differences:
            return []
        recorded, lines = self._recorded_tasks() if ready.new_tasks else {}, []
        for env, digests in ready.new_tasks.items():
            if env not in recorded:
                record_tasks(self._folder, env, digests, os.environ.get(LAUNCH_VARIABLE, ""))
            elif difference := recorded[env].difference_of(digests):
                lines.append(f"the tasks of train.envs.{env}: {difference}")
        return lines

    def _let_go(self, index: int | None, name: str, reason: str, is_crash: bool) -> None:
        groups = 0
        if index is not None:
            if is_crash and not self._is_closing:
                groups = self._pool.lose(index, f"{reason} ({name})")
            groups += self._pool.remove(index)
        if not self._is_closing:
            self._pool.last_departure = f"{name} {' '.join(reason.split())}"
            log.warning("runner %s, with %d groups in flight, %s", name, groups, reason)


def _departure(message: object) -> tuple[str, bool]:
    """What a runner's last message says, and whether one of its groups may be to blame."""
    match message:
        case messages.Leaving():
            return "has left", False
        case messages.RunnerFailed():
            return f"has failed: {message.reason}", False
        case messages.Ended():
            return message.reason, True
    return f"sent {type(message).__name__} out of turn", True


def _env_differences(theirs: list[messages.EnvInfo], ours: list[messages.EnvInfo]) -> Iterator[str]:
    """What shows only once the envs have started."""
    known = {(env.split, env.env): env for env in ours}
    for env in theirs:
        name, was = f"{env.split}.envs.{env.env}", known[env.split, env.env]
        now, first = env.fingerprint, was.fingerprint
        for what, here, there in (
            ("count of tasks", env.tasks, was.tasks),
            ("code", now.code, first.code),
            ("revision", now.revision, first.revision),
        ):
            if here != there:
                yield f"the {what} of {name}: {here} on the runner, {there} in the run"
        if env.tasks == was.tasks and not now.has_tasks_of(first):
            pairs = zip(now.task_digests, first.task_digests, strict=False)
            level = next(level for level, (here, there) in enumerate(pairs) if here != there)
            yield f"the tasks of {name}: one of the first {min(2**level, env.tasks)} is not the same"
