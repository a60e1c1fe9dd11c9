"""Tells an exception that only passes on an episode's limit from a fault that came after the limit."""

import asyncio
import subprocess

from orchestrator.runner.client.session import Session, SessionOver
from orchestrator.runner.gateway.errors import ENDED_CODE, LIMIT_CODES
from paceline._core.errors import comes_from, text_of
from paceline.episode import EpisodeLimit


def passes_on_limit(error: BaseException, session: Session) -> bool:
    """Whether `error` is, quotes or was raised from a limit that the episode has run into."""

    def shows_limit(each: BaseException) -> bool:
        text = text_of(each)
        if session.deadline.expired and (isinstance(each, SessionOver) or ENDED_CODE in text):
            return True
        if session.deadline.expired and _wraps_cancellation(each):
            return True
        if session.limit is None:
            return False
        if isinstance(each, EpisodeLimit) or str(session.limit) in text:
            return True
        return session.gateway_reported_limit and (
            LIMIT_CODES[session.limit.stop] in text or _is_agent_failure(each)
        )

    return comes_from(error, shows_limit)


def _wraps_cancellation(error: BaseException) -> bool:
    """A TimeoutError that does so is from a deadline of the env's own."""
    return isinstance(error.__cause__, asyncio.CancelledError) and not isinstance(error, TimeoutError)


def _is_agent_failure(error: BaseException) -> bool:
    """Whether it is an HTTP 400 or a failed process, which is all that some agents leave of a limit."""
    if error.__context__ is not None and not error.__suppress_context__:
        return False
    holders = (error, getattr(error, "response", None))
    statuses = [getattr(each, name, None) for each in holders for name in ("status", "status_code")]
    return 400 in statuses or isinstance(error, subprocess.CalledProcessError)
