"""The runner processes. One that dies or goes silent is replaced, and its groups are reported lost."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.processes import describe_exit, kill_family, marked_environment, new_mark, python_command
from orchestrator.runner import messages
from paceline.config.schema import OrchestratorConfig
from paceline.episode import Split
from paceline.process import heartbeat
from paceline.process.role import CAUSE_FILE_VARIABLE, Fatal

log = logging.getLogger(__name__)

_START_DELAYS_S = (1, 5)
_CLOSE_PATIENCE_S = 20

Report = Callable[[messages.Started | messages.Finished | messages.WorkerFailing], None]


class _CannotStart(Exception):
    pass


@dataclass
class _Seat:
    """A runner's place in the pool. Jobs wait here while it is being replaced."""

    index: int
    channel: messages.Channel | None = None
    jobs: dict[int, messages.Play] = field(default_factory=dict)

    @property
    def reluctance(self) -> tuple[bool, int]:
        return self.channel is None, sum(job.size for job in self.jobs.values())


class Runners:
    def __init__(
        self,
        config: OrchestratorConfig,
        config_file: Path,
        report: Report,
        on_lost: Callable[[list[int], str], None],
    ) -> None:
        self._config, self._config_file, self._report, self._on_lost = config, config_file, report, on_lost
        self._seats = [_Seat(index) for index in range(config.runners)]
        self._workers = messages.Workers({})
        self._capped: set[tuple[Split, str]] = set()
        self.envs: asyncio.Future[list[messages.EnvFacts]] = asyncio.get_running_loop().create_future()
        self.replaced = 0

    @property
    def ready(self) -> int:
        return sum(seat.channel is not None for seat in self._seats)

    def play(self, job: messages.Play) -> None:
        # A cap on concurrency is kept by one process, so such envs play in one.
        seats = self._seats[:1] if (job.split, job.env) in self._capped else self._seats
        seat = min(seats, key=lambda seat: seat.reluctance)
        seat.jobs[job.group_id] = job
        if seat.channel:
            seat.channel.send(job)

    def tell_workers(self, versions: dict[str, int], is_paused: bool) -> None:
        if (news := messages.Workers(versions, is_paused)) != self._workers:
            self._workers = news
            for seat in self._seats:
                if seat.channel:
                    seat.channel.send(self._workers)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for seat in self._seats:
                group.create_task(self._keep(seat))

    async def _keep(self, seat: _Seat) -> None:
        delays = iter(_START_DELAYS_S)
        while True:
            try:
                ending = await self._run_one(seat)
            except _CannotStart as error:
                # At the start it is the user's mistake. Later, something that the env needs may be down.
                if not self.envs.done() or (delay := next(delays, None)) is None:
                    raise Fatal(str(error)) from None
                log.warning("a new runner could not start: %s", error)
                await asyncio.sleep(delay)
                continue
            log.warning("replacing a runner that %s, with %d groups in flight", ending, len(seat.jobs))
            self.replaced += 1
            lost, seat.jobs, delays = list(seat.jobs), {}, iter(_START_DELAYS_S)
            self._on_lost(lost, ending)

    async def _run_one(self, seat: _Seat) -> str:
        """Lasts as long as the process, and says how it ended."""
        ours, theirs = socket.socketpair()
        mark = new_mark()
        environment = marked_environment(mark)
        for own in (CAUSE_FILE_VARIABLE, heartbeat.FILE_VARIABLE):
            environment.pop(own, None)
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *python_command("orchestrator.runner", self._config_file, theirs.fileno(), seat.index),
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        channel = messages.Channel(*await asyncio.open_unix_connection(sock=ours), messages.FromRunner)
        patience_s, ending = _CLOSE_PATIENCE_S, None
        try:
            first = await channel.receive()
            if isinstance(first, messages.CannotGoOn):
                raise _CannotStart(first.reason)
            if first:
                self._welcome(seat, channel, first)
                await self._listen(seat, channel)
        except TimeoutError:
            patience_s, ending = 0, f"was silent for {self._config.silence_s:g} s"
        finally:
            patience_s = patience_s if seat.channel else min(patience_s, 1)
            seat.channel = None
            channel.close()  # its cue to close its envs
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    await process.wait()
            await asyncio.to_thread(kill_family, mark, process.pid)
        ending = ending or describe_exit(await process.wait())
        if not first and not self._deserves_retry(process.returncode):
            raise _CannotStart(f"a runner {ending} while it started; see the orchestrator's log")
        return ending

    def _deserves_retry(self, code: int | None) -> bool:
        """One that was killed as it started says nothing about the envs, unless it keeps happening."""
        return code is not None and code < 0 and self.replaced < len(_START_DELAYS_S)

    def _welcome(self, seat: _Seat, channel: messages.Channel, ready: messages.Ready) -> None:
        if not self.envs.done():
            self.envs.set_result(ready.envs)
            self._capped = {(env.split, env.env) for env in ready.envs if env.is_capped}
        for was, now in zip(self.envs.result(), ready.envs, strict=True):
            if was.tasks != now.tasks:
                raise Fatal(
                    f"{now.split}.envs.{now.env} gave one runner {was.tasks} tasks and another {now.tasks}"
                )
        seat.channel = channel
        channel.send(self._workers)
        for job in seat.jobs.values():
            channel.send(job)

    async def _listen(self, seat: _Seat, channel: messages.Channel) -> None:
        while True:
            async with asyncio.timeout(self._config.silence_s):
                message = await channel.receive()
            if message is None:
                return
            if isinstance(message, messages.CannotGoOn):
                raise Fatal(message.reason)
            if isinstance(message, messages.Finished):
                del seat.jobs[message.group_id]
            if not isinstance(message, messages.Heartbeat):
                self._report(message)
