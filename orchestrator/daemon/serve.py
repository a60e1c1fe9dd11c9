"""The process behind `paceline serve`: `python -m orchestrator.daemon.serve CONFIG MODEL_NAME`."""

import asyncio
import datetime
import os
import secrets
import signal
import sys
from contextlib import aclosing

import uvloop
from msgspec.structs import replace

from orchestrator.daemon.fleet.fleet import Fleet
from orchestrator.results.status import Status, write_status
from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.client.router import GroupAffinity
from orchestrator.runner.client.session import Session
from orchestrator.runner.gateway import API_KEY_VARIABLE
from orchestrator.runner.gateway.routes import open_gateway
from orchestrator.runner.gateway.sessions import OpenSessions
from paceline._core.config.schema import Config
from paceline._core.process.role import run_role
from paceline._core.runfolder.layout import RunFolder


async def serve(config: Config, model_name: str) -> None:
    folder, stop, has_worker = RunFolder(config.run.dir), asyncio.Event(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    no_envs = replace(config, train=replace(config.train, envs={}), eval=replace(config.eval, envs={}))
    client = RendererClient(no_envs, folder.identity().id, datetime.date.today())
    client.model_name = model_name

    def on_fleet_change() -> None:
        client.router.update(fleet.serving)
        if fleet.serving:
            has_worker.set()

    def new_session() -> Session:
        return client.open_session(secrets.randbits(62), GroupAffinity(0, exact=True))

    async def announce(url: str) -> None:
        await has_worker.wait()
        write_status(folder, Status(state="running", url=url))

    sessions = OpenSessions(new_session, os.environ.get(API_KEY_VARIABLE))
    async with aclosing(client):
        fleet = Fleet(config, folder, client.http, on_fleet_change)
        fleet.set_target(0, None)
        async with open_gateway(client, sessions) as url, asyncio.TaskGroup() as group:
            tasks = [group.create_task(fleet.run()), group.create_task(announce(url))]
            await stop.wait()
            for task in tasks:
                task.cancel()
        await fleet.release()
    write_status(folder, Status(state="stopped"))


if __name__ == "__main__":
    run_role(lambda config: uvloop.run(serve(config, sys.argv[2])))
