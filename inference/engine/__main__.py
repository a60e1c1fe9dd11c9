"""A worker's or a teacher's process: `python -m inference.engine CONFIG ASSIGNMENT`."""

import asyncio
import logging
import signal
import sys

import uvloop
from aiohttp import web

from inference.assignment import Assignment
from inference.engine.engine import Engine
from inference.engine.routes import application
from paceline._core.config.schema import Config
from paceline._core.hub import model_folder
from paceline._core.models.loading import load_model, pick_device
from paceline._core.models.precision import compute_dtype
from paceline._core.process.listening import listen
from paceline._core.process.role import run_role
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import Role, register

log = logging.getLogger(__name__)


async def serve(config: Config, role: Role, index: int) -> None:
    inference = config.inference
    device = pick_device(0)
    folder, dtype = model_folder(config.model.name), compute_dtype(config.model, device)
    model = load_model(folder, dtype, config.model.max_length).to(device)
    engine = Engine(
        model, config.model.max_length, inference.cache_tokens, returns_routing=config.trainer.router_replay
    )
    routes = application(engine, config.model.name, folder)
    runner = web.AppRunner(routes, handler_cancellation=True, access_log=None)
    url = await listen(runner, inference.host, inference.port and inference.port + index, "inference.port")
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, engine.call, engine.close)
    register(RunFolder(config.run.dir), role, url=url, index=index)
    log.info("serving %s at %s", config.model.name, url)
    await asyncio.to_thread(engine.loop)
    await asyncio.sleep(0.1)  # for aborted requests to return their tokens, from which another worker goes on


if __name__ == "__main__":
    run_role(lambda config: uvloop.run(serve(*Assignment.read(config, sys.argv[2]))))
