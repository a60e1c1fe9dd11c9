"""Envs for the load benchmarks. Their rewards are random, and their tools only sleep."""

import asyncio
import random
import time
from pathlib import Path

from paceline import Env, Task

WORDS = ["the", "tide", "at", "the", "port", "is", "high"]


def text(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def episode_seconds(task_id, member, median_s):
    return median_s * random.Random(f"{task_id}-{member}").lognormvariate(0, 1)


class _Numbered:
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return Task(id=str(index))


class Turns(Env):
    """A prompt of `words` words, then `turns` turns with a tool's result of 20 words between them."""

    def __init__(self, words=10, turns=1, tool_s=0.0):
        self.prompt, self.result, self.turns, self.tool_s = text(0, words), text(1, 20), turns, tool_s

    def tasks(self, split):
        return _Numbered() if split == "train" else [Task(id="only")]

    async def play(self, episode):
        messages = [{"role": "user", "content": f"{episode.task.id} {self.prompt}"}]
        for _ in range(self.turns if episode.split == "train" else 0):
            await asyncio.sleep(self.tool_s * random.uniform(0, 2))
            messages += [(await episode.chat(messages)).message, {"role": "user", "content": self.result}]

    async def score(self, episode):
        return random.random()


class LogNormal(Turns):
    """Each episode takes a time of its own, which is the same in every run."""

    def __init__(self, median_s):
        super().__init__()
        self.median_s, self.members = median_s, {}

    async def play(self, episode):
        member = self.members[episode.task.id] = self.members.get(episode.task.id, -1) + 1
        await super().play(episode)
        if episode.split == "train":
            await asyncio.sleep(episode_seconds(episode.task.id, member, self.median_s))


class Paced(Turns):
    """Each episode waits before its last turn, as for a slow tool.

    Once the file `go_path` exists, each runner lets `groups_per_s` of its groups go on, the oldest first.
    """

    def __init__(self, words, turns, go_path, groups_per_s):
        super().__init__(words, turns)
        self.go, self.groups_per_s, self.waiting = Path(go_path), groups_per_s, {}

    async def start(self):
        self.chats = asyncio.Semaphore(64)  # at the start, all would else connect at once
        self.pacer = asyncio.create_task(self.pace())

    async def pace(self):
        while not self.go.exists():
            await asyncio.sleep(0.2)
        due = time.monotonic() + random.random() / self.groups_per_s
        while True:
            await asyncio.sleep(max(0, due - time.monotonic()))
            due += 1 / self.groups_per_s
            if self.waiting:
                self.waiting.pop(next(iter(self.waiting))).set()

    async def play(self, episode):
        if episode.split != "train":
            return
        released = self.waiting.setdefault(episode.task.id, asyncio.Event())
        messages = [{"role": "user", "content": f"{episode.task.id} {self.prompt}"}]
        for _ in range(self.turns - 1):
            async with self.chats:
                reply = await episode.chat(messages)
            messages += [reply.message, {"role": "user", "content": self.result}]
        await released.wait()
        await episode.chat(messages)
