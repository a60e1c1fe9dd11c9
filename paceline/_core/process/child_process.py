"""Starts and cleans up the children of an event loop: runners and trackers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from paceline._core.process import children, heartbeat
from paceline._core.process.role import CAUSE_FILE_VARIABLE


@contextlib.asynccontextmanager
async def child_process(
    module: str, *arguments: object, defaults: Mapping[str, str] = {}, **options: Any
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Runs `python -m module`. On exit it is killed, with all that it has started."""
    mark = children.new_mark()
    environment = {**defaults, **children.marked_environment(mark)}
    for parents_own in (CAUSE_FILE_VARIABLE, heartbeat.FILE_VARIABLE):
        environment.pop(parents_own, None)
    process = await asyncio.create_subprocess_exec(
        *children.python_command(module, *arguments), env=environment, start_new_session=True, **options
    )
    try:
        yield process
    finally:
        await asyncio.to_thread(children.kill_family, mark, process.pid)
