"""What `paceline runner` does: it joins the daemon, starts a runner's process, and relays between the two.

A link and a process begin and end together. So once the daemon has given a runner's groups to others,
no result of theirs can reach it, and their episodes and sandboxes end here too.
"""

import asyncio
import contextlib
import importlib.metadata
import logging
import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
from msgspec.structs import replace

from orchestrator.runner import messages
from orchestrator.runner.definition import definition_of, differences
from orchestrator.runner.link import ROUTE, Link, LinkLost
from orchestrator.runner.process import CannotStart, RunnerProcess
from paceline._core.addresses import is_loopback, is_loopback_url
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.process.framing import Channel
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import registered
from paceline._core.runfolder.token import TOKEN_VARIABLE, run_token

log = logging.getLogger(__name__)

_RETRY_S = 1.0
_WORKERS_RETRY_S = 5.0  # the daemon logs each try
_CONNECT_PATIENCE_S = 10.0


class Refused(FatalError):
    """The runner does not fit the run."""

    def __init__(self, lines: list[str]) -> None:
        super().__init__("\n  ".join(["this runner is refused, as it differs from the run:", *lines]))


class _NoWorkerInReach(Exception):
    """Not fatal, since the workers may have died a moment ago."""


class _RunIsOver(Exception):
    pass


class JoinedRunner:
    """A runner on any machine. Without a `url`, it finds the daemon through the run folder."""

    def __init__(
        self,
        config: Config,
        url: str | None,
        index: int,
        config_file: Callable[[Config], AbstractContextManager[Path]],
    ) -> None:
        self._config, self._url, self._config_file = config, url, config_file
        self._folder = RunFolder(config.run.dir)
        self._process = RunnerProcess(config.orchestrator, index)
        self._name = f"{socket.gethostname()}/{index}"
        self._channel: Channel | None = None
        self._obstacle = ""
        self._ready_at = time.monotonic()

    async def run(self) -> None:
        """Returns when the daemon says that the run is over. Cancel it to leave."""
        patience_s = self._config.orchestrator.give_up_s
        with contextlib.suppress(_RunIsOver):
            while True:
                obstacle = await self._join_once()
                if obstacle != self._obstacle:
                    log.warning("waiting to join: %s", obstacle)
                self._obstacle = obstacle
                if time.monotonic() - self._ready_at > patience_s:
                    raise FatalError(f"waited {patience_s:g} s to join the run: {obstacle}")
                await asyncio.sleep(_RETRY_S)

    async def _join_once(self) -> str:
        """Returns why it is not, or no longer, part of the run."""
        try:
            if not (url := self._url or await asyncio.to_thread(self._registered_url)):
                return f"no orchestrator is running in {self._folder.path}"
            async with aiohttp.ClientSession() as http:
                connection = await self._connect(http, url)
                link = Link(connection, messages.ToJoined, self._config.orchestrator.silence_s)
                async with link.open():
                    return await self._take_part(link, _is_to_other_machine(connection))
        except LinkLost as error:
            return f"the orchestrator {error}"
        except _NoWorkerInReach as error:
            await asyncio.sleep(_WORKERS_RETRY_S)
            return str(error)
        except (aiohttp.ClientError, OSError) as error:
            return f"cannot reach the orchestrator: {str(error) or 'it does not answer'}"

    def _registered_url(self) -> str | None:
        return next((each.url for each in reversed(registered(self._folder, "orchestrator"))), None)

    async def _connect(self, http: aiohttp.ClientSession, url: str) -> aiohttp.ClientWebSocketResponse:
        headers = {"Authorization": f"Bearer {await asyncio.to_thread(run_token, self._folder)}"}
        try:
            async with asyncio.timeout(_CONNECT_PATIENCE_S):
                address = url.rstrip("/") + ROUTE
                return await http.ws_connect(
                    address, headers=headers, params={"name": self._name}, max_msg_size=0
                )
        except aiohttp.WSServerHandshakeError as error:
            if error.status == 401:
                advice = f"give it the orchestrator's {TOKEN_VARIABLE}"
                raise FatalError(f"{url} refused this runner's token: {advice}") from None
            if error.status == 404:
                raise FatalError(f"{url} is no orchestrator that runners can join") from None
            raise

    async def _take_part(self, link: Link, is_remote: bool) -> str:
        try:
            welcome = await self._next_message(link)
            assert isinstance(welcome, messages.Welcome)
            config = await self._config_for(welcome)
            await _check_workers(welcome.workers, is_remote)
            with self._config_file(config) as config_file:
                reason = await self._run_process(link, config_file, welcome, is_remote)
            link.send(messages.Ended(reason))
            return f"its process {reason}"
        except CannotStart as error:
            link.send(messages.RunnerFailed(str(error)))
            if not self._process.has_started:  # at a first start it is the user's mistake
                raise FatalError(str(error)) from None
            return str(error)
        except (FatalError, _NoWorkerInReach) as error:
            link.send(messages.RunnerFailed(str(error)))
            raise

    async def _config_for(self, welcome: messages.Welcome) -> Config:
        """Raises unless it agrees with the run's. `paceline eval` leaves out the training envs."""
        config, release = self._config, importlib.metadata.version("paceline")
        if release != welcome.release:
            raise Refused([f"Paceline: {release} on the runner, {welcome.release} in the run"])
        if not welcome.is_training:
            config = replace(config, train=replace(config.train, envs={}))
        if lines := differences(await asyncio.to_thread(definition_of, config), welcome.definition):
            raise Refused(lines)
        return config

    async def _run_process(
        self, link: Link, config_file: Path, welcome: messages.Welcome, is_remote: bool
    ) -> str:
        def on_ready(channel: Channel, ready: messages.Ready) -> None:
            self._channel, self._obstacle = channel, ""
            link.send(ready)
            log.info("ready for groups, with room for %s", ready.room)

        def on_closing() -> None:
            if self._channel:
                link.send(messages.Closing())

        running = asyncio.create_task(
            self._process.run(config_file, on_ready, link.send, on_closing, welcome)
        )
        relaying = asyncio.create_task(self._relay(link, is_remote, bool(welcome.workers)))
        try:
            done, _ = await asyncio.wait([running, relaying], return_when=asyncio.FIRST_COMPLETED)
            return (relaying if relaying in done else running).result()
        except asyncio.CancelledError:
            link.send(messages.Leaving())  # now, since envs may take long to close
            raise
        finally:
            if self._channel:
                self._channel, self._ready_at = None, time.monotonic()
            running.cancel()
            relaying.cancel()
            await asyncio.gather(running, relaying, return_exceptions=True)

    async def _relay(self, link: Link, is_remote: bool, has_reached_a_worker: bool) -> str:
        """Reach is tried once. Later, it would take a worker's outage, which episodes sit out, for ours."""
        while True:
            message = await self._next_message(link)
            if isinstance(message, messages.Workers) and (urls := list(message.versions)):
                if has_reached_a_worker:
                    _refuse_loopback(urls, is_remote)
                else:
                    await _check_workers(urls, is_remote)
                has_reached_a_worker = True
            if self._channel:
                self._channel.send(message)

    async def _next_message(self, link: Link) -> messages.Welcome | messages.ToRunner:
        message = await link.receive()
        if isinstance(message, messages.Refusal):
            raise Refused(message.differences)
        if isinstance(message, messages.Farewell):
            raise _RunIsOver if message.is_final else LinkLost("has stopped")
        return message


def _refuse_loopback(urls: list[str], is_remote: bool) -> None:
    if is_remote:
        for url in filter(is_loopback_url, urls):
            raise FatalError(f"the worker at {url} is on another machine: set its inference.host")


async def _check_workers(urls: list[str], is_remote: bool) -> None:
    """A runner that reaches none of them would fail every group that it is given."""
    _refuse_loopback(urls, is_remote)
    if urls and not any(await asyncio.gather(*map(_accepts_connections, urls))):
        raise _NoWorkerInReach(f"cannot reach any worker, such as {urls[0]}")


async def _accepts_connections(url: str) -> bool:
    address = urlsplit(url)
    port = address.port or (443 if address.scheme == "https" else 80)
    try:
        async with asyncio.timeout(_CONNECT_PATIENCE_S):
            _, writer = await asyncio.open_connection(address.hostname, port)
    except OSError:
        return False
    writer.close()
    return True


def _is_to_other_machine(connection: aiohttp.ClientWebSocketResponse) -> bool:
    ours, theirs = (connection.get_extra_info(end, ("",))[0] for end in ("sockname", "peername"))
    return ours != theirs and not is_loopback(theirs)
