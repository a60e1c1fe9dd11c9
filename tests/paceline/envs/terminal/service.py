"""A stand-in for a hosted sandbox service, with the HTTP API of docs/sandboxes.md, backed by bubblewrap."""

import asyncio
import dataclasses
import re
import threading
import uuid
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from aiohttp import web

from paceline.envs.terminal import SandboxLost, SandboxSpec
from paceline.envs.terminal.sandboxes.bubblewrap import Bubblewrap

PAGE = Path(__file__).parents[4] / "docs/sandboxes.md"


def documented_provider():
    """The source of the page's example."""
    return re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]


class Service:
    def __init__(self, folder):
        self.url, self.images, self.open, self.created = None, [], {}, 0
        self.outage_word = None  # a command with this in it gets a 503
        self._folder = folder

    def app(self):
        app = web.Application(client_max_size=64 << 20)
        app.router.add_post("/images", self._image)
        app.router.add_post("/sandboxes", self._create)
        for name, handler in {"exec": self._exec, "untar": self._untar, "remove": self._remove}.items():
            app.router.add_post(f"/sandboxes/{{name}}/{name}", handler)
        return app

    async def _image(self, request):
        self.images.append((await request.json())["image"])
        return web.json_response({})

    async def _create(self, request):
        settings, stack, name = await request.json(), AsyncExitStack(), uuid.uuid4().hex
        if "copy_of" in settings:
            opening = self.open[settings["copy_of"]][0].isolated(False)
        else:
            opening = Bubblewrap(self._folder).open(SandboxSpec(task_id="-", context=self._folder / "none"))
        self.open[name] = (await stack.enter_async_context(opening), stack)
        self.created += 1
        return web.json_response({"name": name})

    async def _exec(self, request):
        asked = await request.json()
        if self.outage_word and self.outage_word in asked["command"]:
            raise web.HTTPServiceUnavailable
        try:
            result = await self.open[request.match_info["name"]][0].exec(**asked)
        except SandboxLost:
            return web.json_response({"ended": True})
        return web.json_response(dataclasses.asdict(result))

    async def _untar(self, request):
        await self.open[request.match_info["name"]][0].upload(await request.read(), request.query["folder"])
        return web.json_response({})

    async def _remove(self, request):
        await self.open.pop(request.match_info["name"])[1].aclose()
        return web.json_response({})


@contextmanager
def serving(folder):
    """In a thread, whose end also ends any sandbox that is left."""
    service, loop = Service(folder), asyncio.new_event_loop()
    runner = web.AppRunner(service.app(), shutdown_timeout=1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    service.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield service
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
