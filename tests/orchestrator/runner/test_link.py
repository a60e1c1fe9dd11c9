"""The link to a runner that has joined, over real sockets."""

import asyncio
import os

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from orchestrator.runner.link import Link, LinkLost
from orchestrator.runner.messages import RunnerFailed


async def _over_a_slow_line(sent, silence_s):
    """Returns what arrives, at some 6 MiB/s."""
    arrived = asyncio.get_running_loop().create_future()

    async def listen(request):
        socket = web.WebSocketResponse(max_msg_size=0, compress=False)
        await socket.prepare(request)
        link = Link(socket, RunnerFailed, silence_s)
        try:
            arrived.set_result([await link.receive() for _ in sent])
        except LinkLost as error:
            arrived.set_exception(error)
        return socket

    async def pump(reader, writer):
        while data := await reader.read(2**16):
            writer.write(data)
            await asyncio.sleep(len(data) / (6 * 2**20))
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(server.host, server.port)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True)

    app = web.Application()
    app.router.add_get("/", listen)
    async with (
        TestServer(app) as server,
        await asyncio.start_server(relay, "127.0.0.1") as line,
        aiohttp.ClientSession() as http,
    ):
        socket = await http.ws_connect(f"http://127.0.0.1:{line.sockets[0].getsockname()[1]}")
        async with Link(socket, RunnerFailed, silence_s).open() as link:
            for message in sent:
                link.send(message)
            return await arrived


def test_a_message_that_takes_longer_than_the_silence_to_arrive_is_no_silence():
    sent = [RunnerFailed(os.urandom(10 * 2**20).hex()), RunnerFailed("after it")]
    assert asyncio.run(_over_a_slow_line(sent, silence_s=2)) == sent
