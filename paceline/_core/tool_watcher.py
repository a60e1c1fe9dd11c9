"""Lets `paceline play` see the results of `call_tools`, which an env need not pass on to the model."""

from collections.abc import Callable
from contextvars import ContextVar

from paceline._core.reply import Message

tool_watcher: ContextVar[Callable[[Message], None] | None] = ContextVar("tool_watcher", default=None)
