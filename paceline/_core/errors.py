"""The exceptions that envs and roles share, and how to describe any exception."""

import sys
import traceback
from collections.abc import Callable

_MAX_ERROR_CHARACTERS = 10_000
_MAX_CAUSES = 100
_NOT_USERS = {"paceline", "orchestrator", "renderer", "inference", *sys.stdlib_module_names}


class FatalError(Exception):
    """A fault that a restart cannot fix. The user sees its message, without a traceback."""


class RetryableError(Exception):
    """Raise this from `setup`, `play` or `score` to have the episode played again from the start."""


class ToolError(Exception):
    """Raise this from a tool to show its message to the model. Any other exception fails the episode."""


def text_of(error: BaseException) -> str:
    """An exception's message, cut to a size that can be stored. Never raises."""
    try:
        return str(error)[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
    except BaseException:
        return "<its message cannot be printed>"


def one_line(error: BaseException) -> str:
    """The class and message of an exception, or of the first one in a group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {text_of(error)}"


def place_of(error: BaseException) -> str | None:
    """The "file:line" that raised it: the innermost in a user's own code, or else the innermost of all."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    places, users = [], []
    for frame, line in traceback.walk_tb(error.__traceback__):
        file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
        places.append(f"{file}:{line}".encode(errors="replace").decode())
        if package not in _NOT_USERS and "site-packages" not in file:
            users.append(places[-1])
    return next(reversed(users or places), None)


def comes_from(
    error: BaseException, matches: Callable[[BaseException], bool], depth: int = _MAX_CAUSES
) -> bool:
    """Whether `error` matches, or was raised `from` one that does. In a group, every error must.

    `__context__` is not followed: an unrelated error in a `finally` block has one too.
    """
    if not depth:
        return False
    if isinstance(error, BaseExceptionGroup):
        return all(comes_from(each, matches, depth - 1) for each in error.exceptions)
    cause = error.__cause__
    return matches(error) or (cause is not None and comes_from(cause, matches, depth - 1))
