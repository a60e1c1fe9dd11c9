"""Starts the orchestrator's own runners. A dead or silent one is replaced, and its groups are lost."""

import asyncio
import functools
import logging
import time
from pathlib import Path

from orchestrator.daemon.runner_pool import RunnerPool
from orchestrator.daemon.schedule.outages import start_patience_s
from orchestrator.runner import messages
from orchestrator.runner.process import CannotStart, RunnerProcess
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.process.children import is_restart
from paceline._core.process.framing import Channel
from paceline._core.process.outage import last_line

log = logging.getLogger(__name__)

_MAX_START_DELAY_S = 10


class LocalRunners:
    """The daemon's child runners, which have the pool's first indices."""

    def __init__(self, config: Config, config_file: Path, pool: RunnerPool) -> None:
        self._config, self._config_file, self._pool = config.orchestrator, config_file, pool

    async def run(self, has_trained: bool) -> None:
        async with asyncio.TaskGroup() as group:
            for index in range(self._config.runners):
                group.create_task(self._keep_alive(index, has_trained))

    async def _keep_alive(self, index: int, has_trained: bool) -> None:
        process, pool = RunnerProcess(self._config, index), self._pool
        on_ready, on_report = functools.partial(self._on_ready, index), functools.partial(pool.receive, index)
        down_since: float | None = None
        while True:
            try:
                reason = await process.run(
                    self._config_file, on_ready, on_report, lambda: pool.suspend(index)
                )
            except CannotStart as error:
                down_since = down_since or time.monotonic()
                down_s = time.monotonic() - down_since
                patience_s = start_patience_s(
                    str(error),
                    is_replacement=process.has_started or is_restart(),
                    others_started=pool.envs.done(),
                    has_trained=has_trained,
                )
                if down_s >= min(patience_s, self._config.give_up_s):
                    raise FatalError(str(error)) from None
                if last_line(str(error)) != pool.start_faults.get(index):
                    log.warning("a runner could not start, and is tried again: %s", error)
                pool.start_faults[index] = last_line(str(error))
                await asyncio.sleep(min(down_s, _MAX_START_DELAY_S))
                continue
            lost, down_since = pool.lose(index, reason), None
            log.warning("replacing a runner that %s, with %d groups in flight", reason, lost)

    def _on_ready(self, index: int, channel: Channel, ready: messages.Ready) -> None:
        first = self._pool.envs.result() if self._pool.envs.done() else ready.envs
        for was, now in zip(first, ready.envs, strict=True):
            if was.tasks != now.tasks:
                raise FatalError(
                    f"{now.split}.envs.{now.env} gave one runner {was.tasks} tasks and another {now.tasks}"
                )
            if was.fingerprint.code != now.fingerprint.code:
                log.warning(
                    f"the code of {now.split}.envs.{now.env} was edited during the run, and a new runner "
                    "has the new code. Stop and resume, so that no waiting group keeps an old reward."
                )
        self._pool.start_faults.pop(index, None)
        self._pool.add(channel.send, ready, index)
