"""The orchestrator's end of the sample stream. The ledger is the queue, so nothing piles up in memory."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable

import msgspec
import zmq
import zmq.asyncio

from paceline import wire
from paceline.process.listening import cannot_listen, numeric_host, reachable_host

log = logging.getLogger(__name__)

_MAX_REPORT_BYTES = 4096

Fetch = Callable[[wire.Position], Awaitable[tuple[bytes, wire.Position] | None]]


class Link:
    def __init__(self, run_id: str, fetch: Fetch, on_published: Callable[[], None]) -> None:
        self._run_id, self._fetch, self._on_published = run_id, fetch, on_published
        self._socket = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        self._trainer: bytes | None = None
        self._next = wire.Position(1)
        self._unacknowledged: deque[wire.Position] = deque()
        self._published = 0
        self._may_send = asyncio.Event()

    @property
    def has_trainer(self) -> bool:
        return self._trainer is not None

    def bind(self, host: str, port: int) -> str:
        """The address for the trainer."""
        wire.configure(self._socket)
        self._socket.setsockopt(zmq.MAXMSGSIZE, _MAX_REPORT_BYTES)
        self._socket.setsockopt(zmq.IPV6, ":" in host)
        try:
            self._socket.bind(f"tcp://{numeric_host(host)}:{port or '*'}")
        except (zmq.ZMQError, OSError) as error:
            raise cannot_listen(host, port, "orchestrator.samples_port", error) from None
        bound = self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        return f"tcp://{reachable_host(host)}:{bound}"

    def notice_new_items(self) -> None:
        self._may_send.set()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._send())
                while True:
                    sender, *frames = await self._socket.recv_multipart()
                    self._take_report(sender, frames[-1])
        finally:
            self._socket.close()

    def _take_report(self, sender: bytes, data: bytes) -> None:
        try:
            progress = msgspec.msgpack.decode(data, type=wire.Progress)
        except ValueError as error:
            log.warning("ignored an unreadable message on the sample stream: %s", error)
            return
        if progress.run_id != self._run_id:
            return
        if sender != self._trainer:  # a new connection: whatever was under way on the old one is lost
            self._trainer, self._next = sender, progress.wanted
            self._unacknowledged.clear()
        self._next = max(self._next, progress.wanted)
        while self._unacknowledged and self._unacknowledged[0] < progress.wanted:
            self._unacknowledged.popleft()
        self._may_send.set()
        if progress.published > self._published:
            self._published = progress.published
            self._on_published()

    async def _send(self) -> None:
        while await self._may_send.wait():
            self._may_send.clear()
            while self._trainer and len(self._unacknowledged) < wire.WINDOW:
                trainer, position = self._trainer, self._next
                item = await self._fetch(position)
                if item is None:
                    break
                if (trainer, position) == (self._trainer, self._next):
                    data, self._next = item
                    self._unacknowledged.append(position)
                    await self._socket.send_multipart([trainer, data])
