"""The link between the daemon and a runner that has joined: MessagePack over one WebSocket."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from orchestrator.runner.messages import Heartbeat
from paceline._core.process.background import wait_at_most

ROUTE = "/runners"

_MAX_HEARTBEAT_GAP_S = 5.0
_CLOSE_PATIENCE_S = 5.0
# A message goes in pieces, each a sign of life, since a large group may take longer than the silence allowed.
_PIECE_BYTES = 2**20
_MORE, _LAST = b"+", b"."

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class LinkLost(Exception):
    """The other end has gone. The text says how, and follows "it"."""


class Link:
    """One end of the link, which sends any message and receives those of the type `incoming`."""

    def __init__(self, socket: Socket, incoming: Any, silence_s: float) -> None:
        self._socket, self._silence_s = socket, silence_s
        self._decode = msgspec.msgpack.Decoder(incoming | Heartbeat).decode
        self._outbox: asyncio.Queue[msgspec.Struct | None] = asyncio.Queue()
        self._body = bytearray()

    def send(self, message: msgspec.Struct) -> None:
        self._outbox.put_nowait(message)

    async def receive(self) -> Any:
        """Returns the next message that is no heartbeat, or raises `LinkLost`."""
        while True:
            body = await self._receive_body()
            try:
                message = self._decode(body)
            except (ValueError, RecursionError) as error:
                raise LinkLost(f"sent an unreadable message: {error}") from None
            if not isinstance(message, Heartbeat):
                return message

    async def _receive_body(self) -> bytearray:
        while True:
            try:
                frame = await self._socket.receive(self._silence_s)
            except TimeoutError:
                raise LinkLost(f"was silent for {self._silence_s:g} s") from None
            if frame.type != aiohttp.WSMsgType.BINARY:
                raise LinkLost("lost its connection")
            self._body += memoryview(frame.data)[1:]
            if frame.data[:1] != _MORE:
                body, self._body = self._body, bytearray()
                return body

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator["Link"]:
        """Sends within the block. What is left at its end gets a few seconds to go out."""
        writing, beating = asyncio.create_task(self._write()), asyncio.create_task(self._send_heartbeats())
        try:
            yield self
        finally:
            beating.cancel()
            self._outbox.put_nowait(None)
            await wait_at_most(_CLOSE_PATIENCE_S, writing)

    async def _write(self) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            while (message := await self._outbox.get()) is not None:
                await self._send_body(memoryview(msgspec.msgpack.encode(message)))
            await self._socket.close()

    async def _send_body(self, body: memoryview) -> None:
        for start in range(0, len(body), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            await self._socket.send_bytes((_MORE if end < len(body) else _LAST) + body[start:end])

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(min(_MAX_HEARTBEAT_GAP_S, self._silence_s / 4))
            self.send(Heartbeat())
