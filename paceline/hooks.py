"""Calls a user's function, which may be `async def` or plain, without blocking the event loop."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


async def call_hook(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await _in_own_thread(lambda: function(*args, **kwargs))
    return await result if inspect.isawaitable(result) else result


def _in_own_thread(work: Callable[[], Any]) -> "asyncio.Future[Any]":
    # Not a pool: a thread cannot be cancelled, so a few calls that never return would starve all others.
    future: Future[Any] = Future()

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(work())
        except (StopIteration, SystemExit) as error:  # neither can cross into a coroutine
            wrapped = RuntimeError(f"raised {error!r}")
            wrapped.__cause__ = error
            future.set_exception(wrapped)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return asyncio.wrap_future(future)
