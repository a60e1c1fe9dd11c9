"""An env with a tool, and a scripted worker that calls it, since the tiny random model never would.

`python -m tests.support.scripted_tool_use RUN_DIR` runs the worker.
"""

import argparse
import asyncio
import json
import random
import sys
from pathlib import Path

from aiohttp import web
from tokenizers import Tokenizer

from inference.protocol import GENERATE
from inference.serving import json_reply
from paceline import Env, Score, Task
from paceline._core.process.listening import listen
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import register

CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>'
RIGHT, WRONG = "At 12:40.", "At midnight."


def tide(port: str) -> str:
    """When the tide is high."""
    return "12:40"


class Tides(Env):
    """The task "port3" fails in `setup`."""

    tools = (tide,)

    def tasks(self, split):
        return [
            Task(id=f"port{n}", prompt=f"High tide at port {n} ({split})?", answer=RIGHT) for n in range(6)
        ]

    async def setup(self, episode):
        if episode.task.id == "port3":
            raise LookupError("no such harbour")

    async def score(self, episode):
        is_right = episode.reply.content == episode.task.answer
        episode.add_note("It matches the table." if is_right else "It does not match the table.")
        return Score(float(is_right), {"right": float(is_right)})


async def _serve(folder):
    from tests.support.scripted_roles import LOGPROB, Worker  # which a runner need not import

    model = folder.identity().model
    tokenizer = Tokenizer.from_file(str(Path(model) / "tokenizer.json"))
    worker = Worker(argparse.Namespace(seconds=0, tokens=8, load_s=0), model)

    async def generate(http):
        request, reply = worker.decode(await http.read()), json.loads((await worker.generate(http)).body)
        if request.cache_salt:  # or else it is a check of the weights
            has_result = "12:40" in tokenizer.decode(request.token_ids)
            text = random.Random(request.sampling_params.seed).choice([RIGHT, WRONG]) if has_result else CALL
            choice = reply["choices"][0]
            ids = choice["token_ids"] = tokenizer.encode(text).ids + choice["token_ids"][-1:]
            choice["logprobs"]["content"] = [{"token_id": each, "logprob": LOGPROB} for each in ids]
            choice["weight_versions"][0]["end"] = len(ids)
        return json_reply(reply)

    app = web.Application()
    app.add_routes([web.post(GENERATE, generate), web.route("*", "/{any:.*}", worker.control)])
    url = await listen(web.AppRunner(app, access_log=None), "127.0.0.1", 0, "-")
    register(folder, "worker", url=url, index=0)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve(RunFolder(sys.argv[1])))
