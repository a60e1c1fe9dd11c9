"""Starts a runner's process and watches it, for its parent: the daemon, or `paceline runner`."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from orchestrator.runner import messages
from paceline._core.config.schema import OrchestratorConfig
from paceline._core.errors import FatalError
from paceline._core.process.background import wait_at_most
from paceline._core.process.child_process import child_process
from paceline._core.process.children import describe_exit, is_frozen, request_stack_dump
from paceline._core.process.framing import Channel

_MAX_FAILED_STARTS = 3
_LOOK_EVERY_S = 0.5
_CLOSE_PATIENCE_S = 20


class CannotStart(Exception):
    """A runner failed before its envs were ready."""


class _Unhealthy(Exception):
    """A runner that is alive must be replaced."""


class RunnerProcess:
    """One runner's process at a time. `index` is added to its gateway's port."""

    def __init__(self, limits: OrchestratorConfig, index: int) -> None:
        self._limits, self._index = limits, index
        self._failed_starts = 0
        self.has_started = False

    async def run(
        self,
        config_file: Path,
        on_ready: Callable[[Channel, messages.Ready], None],
        on_report: Callable[[messages.Report], None],
        on_closing: Callable[[], None],
        welcome: messages.Welcome | None = None,
    ) -> str:
        """Runs one process to its end, and returns how it ended. `welcome` is for a runner that joins."""
        ours, theirs = socket.socketpair()
        was_ready = False
        arguments = config_file, theirs.fileno(), self._index, int(welcome is not None)
        async with child_process("orchestrator.runner", *arguments, pass_fds=[theirs.fileno()]) as process:
            theirs.close()
            channel = Channel(*await asyncio.open_unix_connection(sock=ours), messages.FromRunner)
            patience_s, reason = 1, None  # only a healthy runner that was ready has envs to close
            try:
                if welcome:
                    channel.send(welcome)
                first = await self._first_message(channel, process.pid)
                if isinstance(first, messages.RunnerFailed):
                    raise CannotStart(first.reason)
                if first:
                    was_ready = self.has_started = True
                    on_ready(channel, first)
                    patience_s = _CLOSE_PATIENCE_S
                    await self._listen(channel, process.pid, on_report)
            except _Unhealthy as error:
                patience_s, reason = 0, str(error)
                await asyncio.to_thread(request_stack_dump, process.pid)
            finally:
                on_closing()
                channel.close()  # its cue to close its envs
                await wait_at_most(patience_s, process.wait())
        code = await process.wait()
        reason = reason or describe_exit(code)
        self._failed_starts = 0 if was_ready else self._failed_starts + 1
        # One that was killed as it started says nothing about the envs, unless it keeps happening.
        if not was_ready and (code >= 0 or self._failed_starts > _MAX_FAILED_STARTS):
            self._failed_starts = 0
            log = "its output" if welcome else "the orchestrator's log"
            raise CannotStart(f"a runner {reason} while it started; see {log}")
        return reason

    async def _first_message(
        self, channel: Channel, pid: int
    ) -> messages.Ready | messages.RunnerFailed | None:
        """An env may block as it loads its data, so no heartbeat is expected yet."""
        limits, receiving = self._limits, asyncio.create_task(channel.receive())
        began, moving_at = time.monotonic(), time.monotonic()
        try:
            while not (await asyncio.wait([receiving], timeout=_LOOK_EVERY_S))[0]:
                now = time.monotonic()
                if not is_frozen(pid):
                    moving_at = now
                if now - moving_at > limits.silence_s:
                    raise _Unhealthy(f"was frozen for {limits.silence_s:g} s")
                if now - began > limits.give_up_s:
                    raise CannotStart(f"waited {limits.give_up_s:g} s for a runner to start its envs")
            return receiving.result()
        finally:
            receiving.cancel()

    async def _listen(self, channel: Channel, pid: int, on_report: Callable[[messages.Report], None]) -> None:
        while True:
            try:
                async with asyncio.timeout(self._limits.silence_s):
                    message = await channel.receive()
            except TimeoutError:
                raise _Unhealthy(f"was silent for {self._limits.silence_s:g} s") from None
            if message is None:
                return
            if isinstance(message, messages.RunnerFailed):
                raise FatalError(message.reason)
            if isinstance(message, messages.Heartbeat):
                self._check_memory(pid)
            else:
                on_report(message)

    def _check_memory(self, pid: int) -> None:
        limit_gib = self._limits.runner_memory_gib
        with contextlib.suppress(psutil.Error):
            if limit_gib and psutil.Process(pid).memory_info().rss > limit_gib * 2**30:
                raise _Unhealthy(f"outgrew orchestrator.runner_memory_gib = {limit_gib:g}")
