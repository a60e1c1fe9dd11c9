"""Starts a process for each tracker, and restarts one that fails."""

import asyncio
import logging
import subprocess
from pathlib import Path

from paceline._core.config.schema import Config
from paceline._core.process.background import wait_at_most
from paceline._core.process.child_process import child_process
from paceline._core.process.children import describe_exit

log = logging.getLogger(__name__)

_FIRST_DELAY_S, _MAX_DELAY_S = 1, 300
_CLOSE_PATIENCE_S = 20
_DEFAULTS = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}


class TrackerPool:
    """The trackers' processes. Closing its stdin tells one to catch up and exit."""

    def __init__(self, config: Config, config_file: Path) -> None:
        self._names, self._config_file = config.monitor.trackers, config_file
        self._is_over = asyncio.Event()
        # The orchestrator gives no heartbeat while it waits.
        self._patience_s = min(_CLOSE_PATIENCE_S, config.orchestrator.silence_s / 2)

    async def run(self) -> None:
        """When cancelled, it gives them a little time to catch up."""
        tasks = {asyncio.create_task(self._keep_alive(name)) for name in self._names}
        try:
            await self._is_over.wait()
        finally:
            self._is_over.set()
            if not await wait_at_most(self._patience_s, asyncio.gather(*tasks, return_exceptions=True)):
                log.warning("a tracker is behind; it catches up when the run is started again")

    async def _keep_alive(self, name: str) -> None:
        delay_s = _FIRST_DELAY_S
        while True:
            is_last_try = self._is_over.is_set()
            try:
                code = await self._run_one(name)
                if code == 0:
                    return
                log.warning("the %s tracker %s", name, describe_exit(code))
            except OSError as error:
                log.warning("the %s tracker could not start: %s", name, error)
            if is_last_try:
                return
            await wait_at_most(delay_s, self._is_over.wait())
            delay_s = min(2 * delay_s, _MAX_DELAY_S)

    async def _run_one(self, name: str) -> int:
        async with child_process(
            "orchestrator.daemon.trackers", self._config_file, name, defaults=_DEFAULTS, stdin=subprocess.PIPE
        ) as process:
            closing = asyncio.create_task(self._close_when_over(process))
            try:
                return await process.wait()
            finally:
                closing.cancel()

    async def _close_when_over(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        try:
            await self._is_over.wait()
        finally:
            process.stdin.close()
