"""Envs for the tests of `paceline play`, written as a user would write them."""

import asyncio
import json
import subprocess
import sys
import time
import urllib.request

from paceline import Env, Score, Task, call_tools


def tide(port: str) -> str:
    """When the tide is high."""
    return {"Oban": "12:40"}[port]


class Tides(Env):
    tools = (tide,)

    def tasks(self, split):
        return [Task(f"{split}-{port}", f"High tide in {port}?", answer="12:40") for port in ("Oban", "Wick")]

    def score(self, episode):
        episode.add_note(f"split {episode.split}, torch {'torch' in sys.modules}")
        is_right = episode.task.answer in episode.reply.content
        return Score(0.75 * is_right, {"right": is_right})


class OneLook(Tides):
    """Never shows the model what the tool said."""

    async def play(self, episode):
        reply = await episode.chat([{"role": "user", "content": episode.task.prompt}], self.tools)
        await call_tools(self.tools, reply, episode)


class Debate(Tides):
    async def play(self, episode):
        for role in ("pro", "con"):
            await episode.chat([{"role": "user", "content": f"Argue {role}."}], role=role)
        episode.reward_turn(0.125)

    def score(self, episode):
        return Score(0.5, roles={"pro": 1, "con": 0})


class Agent(Tides):
    """Goes through the gateway, and leaves a process running."""

    async def play(self, episode):
        sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        episode.add_note(f"pid={sleeper.pid}")
        body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Over HTTP?"}]}).encode()
        headers = {"Authorization": f"Bearer {episode.api_key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{episode.base_url}/chat/completions", body, headers)
        await asyncio.to_thread(urllib.request.urlopen, request)


class Stepped(Tides):
    """Has a breakpoint in a thread, and one on the loop."""

    def setup(self, episode):
        breakpoint()
        episode.state.clear()

    async def score(self, episode):
        breakpoint()
        await asyncio.sleep(0.1)
        return 1.0


class Slow(Tides):
    def setup(self, episode):
        time.sleep(60)


class NoTasks(Tides):
    def tasks(self, split):
        raise FileNotFoundError("questions.jsonl")
