"""`paceline runner`: plays groups for an orchestrator, until the run is over or a signal says to leave."""

import asyncio
import contextlib
import os
from pathlib import Path

import uvloop

from orchestrator.runner.joining import JoinedRunner
from orchestrator.supervisor.folder_watch import FolderWatch
from orchestrator.supervisor.process_specs import FOR_ENVS
from orchestrator.supervisor.reaper import reaped
from orchestrator.supervisor.supervisor import stop_signals
from orchestrator.supervisor.unnamed_file import config_for_children
from paceline._core.addresses import is_http_url
from paceline._core.config.schema import Config
from paceline._core.config.secrets import learn_secrets
from paceline._core.config.tree import ConfigError
from paceline._core.process.children import marked_environment, raise_descriptor_limit
from paceline._core.process.logs import log_as_json, log_as_text
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import is_there
from paceline._core.runfolder.token import TOKEN_VARIABLE

_POLL_S = 0.5


def join_run(config: Config, url: str | None, index: int) -> None:
    if not config.envs():
        raise ConfigError("this config has no envs for a runner to play")
    if config.gateway.port and config.gateway.port + index > 65535:
        raise ConfigError(f"--index {index}: added to gateway.port, it is past the last port")
    if url is not None and not is_http_url(url):
        raise ConfigError(f"--url {url}: is not a URL such as http://host:8080")
    has_token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if url and not (has_token or is_there(RunFolder(config.run.dir).identity_file)):
        raise ConfigError(f"--url: without the run folder, {TOKEN_VARIABLE} must hold the run's token")
    learn_secrets(config)
    log_as_text()
    if config.monitor.log_format == "json":
        log_as_json(Path(config.run.dir).name)
    raise_descriptor_limit()
    with reaped([]) as mark:
        os.environ.update(FOR_ENVS | marked_environment(mark))
        uvloop.run(_play_until_over(config, JoinedRunner(config, url, index, config_for_children)))


async def _play_until_over(config: Config, runner: JoinedRunner) -> None:
    """The run folder is watched too, as a run may end while there is no link to say so."""
    watch, must_leave = FolderWatch(config, is_secondary=True), asyncio.Event()
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, must_leave.set)

    async def watch_folder() -> None:
        while not await asyncio.to_thread(_is_over, watch):
            await asyncio.sleep(_POLL_S)

    tasks = [asyncio.create_task(each) for each in (runner.run(), watch_folder(), must_leave.wait())]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await tasks[0]


def _is_over(watch: FolderWatch) -> bool:
    with contextlib.suppress(OSError):  # the next look asks again
        return watch.is_time_to_look() and (watch.is_done() or watch.is_asked_to_stop())
    return False
