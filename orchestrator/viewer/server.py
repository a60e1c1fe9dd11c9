"""Serves the viewer until it is told to stop."""

import asyncio
import os
import secrets
import signal
from collections.abc import Sequence

from aiohttp import web

from orchestrator.viewer.access import TOKEN_VARIABLE
from orchestrator.viewer.routes import application
from paceline._core.addresses import is_loopback
from paceline._core.process.listening import listen
from paceline._core.runfolder.layout import RunFolder


def view_runs(folders: Sequence[RunFolder], host: str, port: int) -> None:
    asyncio.run(_serve(folders, host, port))


async def _serve(folders: Sequence[RunFolder], host: str, port: int) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # Not the run's own token, which guards its control routes and must not travel to a browser.
    chosen = os.environ.get(TOKEN_VARIABLE, "").strip()
    made = "" if chosen or is_loopback(host) else secrets.token_urlsafe(24)
    runner = web.AppRunner(application(folders, chosen or made), access_log=None, shutdown_timeout=1)
    url = await listen(runner, host, port, "--host and --port")
    paths = ", ".join(str(folder.path) for folder in folders)
    print(f"Viewing {paths} at {url}/" + (f"#token={made}" if made else ""), flush=True)
    if chosen:
        print(f"The page asks for the token in {TOKEN_VARIABLE}.", flush=True)
    await stop.wait()
    await runner.cleanup()
