"""The worker behind `paceline play`, with a scratch run folder that holds only its address and its log."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from msgspec.structs import replace

from orchestrator.cli.columns import printable
from orchestrator.cli.machine_checks import machine_problems
from orchestrator.daemon.fleet.fleet import Fleet
from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.client.router import Router
from orchestrator.supervisor import process_specs
from orchestrator.supervisor.child import Child
from orchestrator.supervisor.unnamed_file import config_for_children
from paceline._core.config.loading import ParsedConfig
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.hub import model_folder
from paceline._core.process.outage import last_line
from paceline._core.runfolder.layout import RunFolder

_POLL_S = 0.1
_LOG_LINES = 30


class Worker:
    """One worker of our own, or else the config's outside ones. Unlike in a run, nothing replaces it."""

    def __init__(self, child: Child | None) -> None:
        self._child = child

    def raise_if_dead(self) -> None:
        if not (child := self._child):
            return
        child.kill_if_stuck()
        if child.is_running:
            return
        cause = child.reap()
        if cause and cause.fatal:
            raise FatalError(cause.text)
        # The log goes with the scratch folder, so its end is shown here.
        log = child.log.read_text(encoding="utf-8", errors="replace") if child.log else ""
        lead = f"the worker has failed: {last_line(cause.text) if cause else 'it was told to stop'}"
        raise FatalError(printable("\n".join([lead, *log.splitlines()[-_LOG_LINES:]])))

    async def watch(self) -> None:
        """Raises `FatalError` once the worker is dead, and never returns."""
        while True:
            self.raise_if_dead()
            await asyncio.sleep(_POLL_S)


@asynccontextmanager
async def serving_worker(parsed: ParsedConfig, client: RendererClient, mark: str) -> AsyncIterator[Worker]:
    """Starts the worker, checks it as a run does, and routes the client's requests to it."""
    async with AsyncExitStack() as stack:
        folder = RunFolder(stack.enter_context(tempfile.TemporaryDirectory(prefix="paceline-play-")))
        config, child = _for_one_worker(client.config, folder), None
        run_id = folder.claim(config).id
        if config.inference.workers:
            parsed.refuse(machine_problems(config, ["worker"]))
            model_folder(config.model.name)
            config_file = stack.enter_context(config_for_children(config))
            spec = process_specs.worker(config, config_file, 0, with_trainer=False)
            child = Child(spec, config, mark, folder.path / "worker.log")
            stack.callback(child.reap)
        worker, fleet = Worker(child), Fleet(config, folder, client.http, lambda: None)
        stack.push_async_callback(fleet.release)
        client.router = Router(client.http, run_id, list(client.renderer.stop_ids), lambda url: None)
        client.router.update(await _serving(fleet, worker, config.orchestrator.give_up_s))
        yield worker


def _for_one_worker(config: Config, folder: RunFolder) -> Config:
    """Its port is a free one, since a run of this config may be under way."""
    inference = replace(config.inference, weights="files", port=0)
    if inference.workers:
        inference = replace(inference, workers=1, urls=[], dns=[])
    return replace(config, run=replace(config.run, dir=str(folder.path)), inference=inference)


async def _serving(fleet: Fleet, worker: Worker, patience_s: float) -> dict[str, int]:
    """The fleet runs only until a worker serves: its pings would time out while a debugger holds the loop."""
    fleet.set_target(0, None)
    running, deadline = asyncio.create_task(fleet.run()), time.monotonic() + patience_s
    try:
        while not fleet.serving:
            worker.raise_if_dead()
            if running.done():
                running.result()
            if time.monotonic() > deadline:
                raise FatalError(
                    f"no worker served within {patience_s:g} s: {fleet.fault or 'none answered'}"
                )
            await asyncio.sleep(_POLL_S)
        return fleet.serving
    finally:
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
