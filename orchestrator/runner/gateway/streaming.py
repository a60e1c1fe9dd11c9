"""Streams a reply, and shows life until it is made."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from aiohttp import web

from orchestrator.runner.gateway.apis.exchange import Exchange
from orchestrator.runner.gateway.errors import ApiError
from orchestrator.runner.gateway.fields import Json

KEEP_ALIVE_S = 2.0


async def stream(
    http: web.Request,
    exchange: Exchange,
    reply: Coroutine[Any, Any, Json],
    refuse: Callable[[Exception], ApiError],
) -> web.StreamResponse:
    """The headers wait for the first event, so that a quick refusal still has its HTTP status."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    task = asyncio.create_task(reply)

    async def send(events: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # the client has hung up, so the handler gets cancelled
            await response.prepare(http)
            await response.write(events)

    try:
        while not (await asyncio.wait([task], timeout=KEEP_ALIVE_S))[0]:
            await send(exchange.keep_alive())
        await send(b"".join(exchange.events(task.result())))
    except Exception as error:
        if not response.prepared:
            raise
        await send(exchange.error_event(refuse(error)))
    finally:
        task.cancel()
    return response
