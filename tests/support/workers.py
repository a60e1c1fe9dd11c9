"""Workers for tests: the real embedded engine in a thread, and a scripted one."""

import asyncio
import contextlib
import threading

import torch
from aiohttp import web

from inference.client import WorkerClient
from inference.engine.engine import Engine
from inference.engine.routes import application
from inference.protocol import GENERATE
from paceline._core.http_session import http_session
from paceline._core.models.loading import load_model
from paceline._core.process.listening import listen


@contextlib.asynccontextmanager
async def serving(app):
    server = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    try:
        yield await listen(server, "127.0.0.1", 0, "port")
    finally:
        await server.cleanup()


@contextlib.asynccontextmanager
async def embedded_worker(
    folder, max_length=2048, cache_tokens=16384, middleware=None, dtype=torch.float32, device="cpu", **options
):
    engine = Engine(load_model(folder, dtype).to(device), max_length, cache_tokens, **options)
    thread = threading.Thread(target=engine.loop, daemon=True)
    thread.start()
    app = application(engine, str(folder), folder)
    if middleware:
        app.middlewares.append(middleware)
    try:
        async with serving(app) as url, http_session() as http:
            yield WorkerClient(http, url), engine
    finally:
        engine.call(engine.close)
        await asyncio.to_thread(thread.join)


class ScriptedWorker:
    """Speaks the protocol, but "samples" what `script(prompt_ids)` gives: ids, or ids and a finish reason."""

    def __init__(self, script, label):
        self.script, self.label, self.requests = script, label, []
        self.logprobs_left_out = 0
        self.app = web.Application(client_max_size=1 << 26)
        self.app.router.add_post(GENERATE, self._generate)

    async def _generate(self, http):
        self.requests.append(request := await http.json())
        answer = self.script(request["token_ids"])
        answer = await answer if asyncio.iscoroutine(answer) else answer
        ids, finish = answer if isinstance(answer, tuple) else (answer, "stop")
        if len(ids) > (most := request["sampling_params"]["max_tokens"]):
            ids, finish = ids[:most], "length"
        choice = {
            "token_ids": ids,
            "finish_reason": finish,
            "logprobs": {
                "content": [
                    {"token_id": each, "logprob": -each / 512} for each in ids[self.logprobs_left_out :]
                ]
            },
            "weight_versions": [{"version": self.label, "start": 0, "end": len(ids)}],
        }
        usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        return web.json_response({"request_id": "scripted", "choices": [choice], "usage": usage})


async def eventually(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.002)
