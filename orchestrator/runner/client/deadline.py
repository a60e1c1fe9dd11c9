"""The time limit of an episode's hooks."""

import asyncio
import time
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from typing import Any, ClassVar

from paceline._core.process.loop_time import loop_clock, stop_clock

FaultCheck = Callable[[], Awaitable[float]]
"""Finds out how many seconds a chat that is in flight has lost to a worker's fault."""


class EpisodeDeadline:
    """A time limit that does not run while its episode waits for a worker, or another blocks the loop."""

    are_lifted: ClassVar[bool] = False
    """Whether no deadline of this process expires any more, since a person is stepping through its code."""

    def __init__(self) -> None:
        self.expired = False
        """Whether the latest `limit` cancelled its block."""
        self._clock = loop_clock()
        self._timeout: asyncio.Timeout | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._pauses = 0
        self._left_s = 0.0
        self._running_since: float | None = None
        self._refunded_at = self._expired_at = 0.0
        self._fault_checks: list[FaultCheck] = []
        self._checking: asyncio.Task[None] | None = None

    @property
    def left_s(self) -> float:
        if self._running_since is None:
            return self._left_s
        return self._left_s - (self._clock.usable_time() - self._running_since)

    @property
    def overdue_s(self) -> float:
        """How long the block has gone on since it was cancelled."""
        return self._clock.usable_time() - self._expired_at if self._timeout and self.expired else 0.0

    @asynccontextmanager
    async def limit(self, seconds: float) -> AsyncIterator[None]:
        """Cancels the block after `seconds`, and sets `expired`. Only the block's own errors come out."""
        self.expired, self._left_s = False, seconds
        was_cancelled = False
        loop = asyncio.get_running_loop()
        token = stop_clock.set(lambda: self._paused_from(loop))
        try:
            async with asyncio.timeout(None) as self._timeout:
                self._start_or_stop()
                try:
                    yield
                except asyncio.CancelledError:
                    was_cancelled = True
                    raise
        except TimeoutError:
            if not was_cancelled:
                raise
        finally:
            self.expired = bool(self._timeout and self._timeout.expired())
            self._timeout = None
            self._start_or_stop()
            if self._timer:
                self._timer.cancel()
                self._timer = None
            if self._checking:
                self._checking.cancel()
            stop_clock.reset(token)

    @types.coroutine
    def charging_blocked_time(self, work: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Awaits `work`, and counts the time for which it blocks the loop itself."""
        resume: Callable[[Any], Any] = work.send
        given = None
        while True:
            before = self._clock.blocked_s()
            try:
                awaited = resume(given)
            except StopIteration as end:
                return end.value
            if self._left_s > 0:
                self._left_s -= self._clock.blocked_s() - before
            try:
                resume, given = work.send, (yield awaited)
            except BaseException as error:
                resume, given = work.throw, error

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        self._start_or_stop()
        try:
            yield
        finally:
            self._resume()

    @contextmanager
    def checking_for_faults(self, check: FaultCheck) -> Iterator[None]:
        """If time is up within the block, `check` runs first, so that a worker's fault is not scored."""
        self._fault_checks.append(check)
        try:
            yield
        finally:
            self._fault_checks.remove(check)

    def refund(self, seconds: float) -> None:
        """Give back time that went to a failed worker. Time in which chats overlap is given back once."""
        now = time.monotonic()
        self._left_s += min(seconds, now - self._refunded_at)
        self._refunded_at = now

    def _paused_from(self, loop: asyncio.AbstractEventLoop) -> AbstractContextManager[None]:
        """A hook in a thread may run a loop of its own, which must not touch our timer."""
        return self.paused() if asyncio.get_running_loop() is loop else nullcontext()

    def _start_or_stop(self) -> None:
        """Charges the time that has run. A timer that is set stays: it can fire early, but never late."""
        self._left_s, self._running_since = self.left_s, None
        if self._timeout and not self.expired and not self._pauses:
            self._running_since = self._clock.usable_time()
            self._timer = self._timer or asyncio.get_running_loop().call_later(self._left_s, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self.are_lifted:
            return
        if self._pauses or self.left_s > 0:  # not all of the time since it was set has counted
            self._start_or_stop()
            return
        self._left_s, self._running_since = 0.0, None
        if self._fault_checks:
            self._pauses += 1
            self._checking = asyncio.create_task(self._run_fault_checks(list(self._fault_checks)))
            self._checking.add_done_callback(self._resume)
        else:
            self._expire()

    async def _run_fault_checks(self, checks: list[FaultCheck]) -> None:
        if lost_s := max(await asyncio.gather(*(check() for check in checks))):
            self.refund(lost_s)
        if self._left_s <= 0:
            self._expire()

    def _resume(self, _: object = None) -> None:
        self._pauses -= 1
        self._start_or_stop()

    def _expire(self) -> None:
        if self._timeout and not self.are_lifted:
            self.expired, self._expired_at = True, self._clock.usable_time()
            self._timeout.reschedule(asyncio.get_running_loop().time())
