"""A scripted worker and a scripted trainer, for faults and load. Neither has a model, so they start at once.

They speak the real protocols: `python -m tests.support.scripted_roles worker|trainer RUN_DIR [options]`.
The worker samples random letters. The trainer publishes empty versions, and lists what it received.
"""

import argparse
import asyncio
import json
import random
import time

import msgspec
import uvloop
from aiohttp import web

from inference.protocol import GENERATE, INITIAL_LABEL, GenerateRequest
from inference.serving import json_reply
from paceline._core import wire
from paceline._core.model_description import MANIFEST
from paceline._core.process.children import raise_descriptor_limit
from paceline._core.process.listening import listen
from paceline._core.runfolder import files
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import is_there
from paceline._core.runfolder.registry import register
from paceline._core.runfolder.versions import (
    Manifest,
    Probe,
    StepResult,
    newest_checkpoint,
    newest_version,
)
from trainer.sample_receiver import SampleReceiver

LOGPROB = -1.0
LETTERS = range(64, 90)  # in a byte-level vocabulary


class Worker:
    def __init__(self, options, model):
        self.options, self.model = options, model
        self.label, self.weights, self.serving = INITIAL_LABEL, "base", asyncio.Event()
        self.serving.set()
        self.is_failing, self.served = False, 0
        self.decode = msgspec.json.Decoder(GenerateRequest).decode

    async def generate(self, http):
        request = self.decode(await http.read())
        params = request.sampling_params
        if self.is_failing:
            raise web.HTTPInternalServerError(text="the engine is dead")
        if request.cache_salt and self.options.seconds:
            await asyncio.sleep(self.options.seconds)
        await self.serving.wait()
        self.served += 1
        ids = random.Random(params.seed).choices(LETTERS, k=min(params.max_tokens, self.options.tokens))
        ids[-1:] = (params.stop_token_ids or ids)[-1:]
        logprob = 0.0 if params.top_k == 1 else LOGPROB
        choice = {
            "token_ids": ids,
            "finish_reason": "stop",
            "logprobs": {"content": [{"token_id": each, "logprob": logprob} for each in ids]},
            "weight_versions": [{"version": self.label, "start": 0, "end": len(ids)}],
        }
        usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        reply = {"request_id": "scripted", "choices": [choice], "usage": usage}
        if params.prompt_logprobs is not None:
            reply["prompt_logprobs"] = [{each: {"logprob": LOGPROB}} for each in request.token_ids]
        return json_reply(reply)

    async def control(self, http):
        body = json.loads(await http.read() or b"{}")
        match http.path.strip("/"):
            case "pause":
                self.serving.clear()
            case "resume":
                self.serving.set()
            case "update_weight_version":
                self.label = body["new_version"]
            case "collective_rpc" if body["method"] == "reload_weights":
                await asyncio.sleep(self.options.load_s)
                self.weights = body["kwargs"]["weights_path"]
            case "collective_rpc":  # as a vLLM without our extension
                raise web.HTTPInternalServerError
            case "scripted/fail":
                self.is_failing = True
            case "scripted/served":
                return json_reply(self.served)
        return json_reply(
            {
                "data": [{"id": self.model}],
                "weight_version": self.label,
                "is_paused": not self.serving.is_set(),
                "world_size": 1,
                "checksums": {"all": self.weights},
                "results": [None],
            }
        )


async def serve(options, folder):
    raise_descriptor_limit()
    worker, app = Worker(options, folder.identity().model), web.Application(client_max_size=1 << 26)
    app.add_routes([web.post(GENERATE, worker.generate), web.route("*", "/{any:.*}", worker.control)])
    url = await listen(web.AppRunner(app, access_log=None, handler_cancellation=True), options.host, 0, "-")
    register(folder, "worker", url=url, index=0)
    await asyncio.Event().wait()


def train(options, folder):
    register(folder, "trainer")
    files.remove_partial_folders(folder.weights)
    published = newest_version(folder)
    receiver = SampleReceiver(folder, published + 1, published, options.silence_s)
    with (folder.path.parent / "received.jsonl").open("a", buffering=1) as received:
        while newest_checkpoint(folder) < options.steps:
            if (folder.path.parent / "stall").exists():
                time.sleep(0.05)
            elif item := receiver.take(0.1):
                is_seal = isinstance(item, wire.EndOfBatch)
                print([item.position.step, item.position.index, int(is_seal)], file=received)
                if is_seal:
                    time.sleep(options.seconds)
                    publish(folder, item.position.step, options.steps)
                    receiver.announce(item.position.step)


def publish(folder, step, last_step):
    probe, staging = Probe([1, 2], [LOGPROB], 0.01), files.staging_folder(folder.version(step))
    result = StepResult(loss_tokens=1)
    manifest = Manifest(version=step, digest=str(step), probe=probe, result=result, stepped_at=time.time())
    staging.mkdir(parents=True)
    (staging / MANIFEST).write_bytes(msgspec.json.encode(manifest))
    staging.rename(folder.version(step))
    if step == last_step:
        folder.checkpoint(step).mkdir(parents=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=["worker", "trainer"])
    parser.add_argument("run_dir")
    parser.add_argument("--seconds", type=float, default=0.0, help="per reply, or per step")
    parser.add_argument("--tokens", type=int, default=8, help="per reply")
    parser.add_argument("--load-s", type=float, default=0.0, help="per version")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--steps", type=int, default=10**9)
    parser.add_argument("--silence-s", type=float, default=120)
    options = parser.parse_args()
    folder = RunFolder(options.run_dir)
    while not is_there(folder.identity_file):
        time.sleep(0.02)
    if options.role == "worker":
        uvloop.run(serve(options, folder))
    else:
        train(options, folder)


if __name__ == "__main__":
    main()
