"""Envs for whole runs, written as a user would write them."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

from paceline import Env, Task


class LowLetters(Env):
    """Pays for text early in Unicode, so that a random model's rewards differ."""

    def __init__(self, turns=1, think_s=0.0, train_tasks=1000, eval_tasks=4):
        self.turns, self.think_s = turns, think_s
        self.sizes = {"train": train_tasks, "eval": eval_tasks}

    def tasks(self, split):
        return [Task(id=f"{split}{n}", prompt=f"say {n}", info={"n": n}) for n in range(self.sizes[split])]

    async def play(self, episode):
        messages = [{"role": "user", "content": episode.task.prompt}]
        for _ in range(self.turns):
            messages += [(await episode.chat(messages)).message, {"role": "user", "content": "more"}]
            await asyncio.sleep(self.think_s)

    async def score(self, episode):
        text = episode.reply.content
        return sum(1 - min(ord(letter), 256) / 256 for letter in text) / max(1, len(text))


class Broken(LowLetters):
    async def score(self, episode):
        raise RuntimeError("the grader is down")


class CannotStart(LowLetters):
    def tasks(self, split):
        raise FileNotFoundError("questions.jsonl")


class StartsDaemons(LowLetters):
    """Starts a process that leaves its session, as a sandbox might."""

    async def start(self):
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)


class HurtsItsRunner(LowLetters):
    """Task 0 always kills its runner. Task 1 blocks the event loop, once."""

    def __init__(self, marker_path, **args):
        super().__init__(**args)
        self.marker = Path(marker_path)

    async def setup(self, episode):
        if episode.task.id == "train0":
            await asyncio.sleep(0.5)
            os._exit(3)
        if episode.task.id == "train1" and not self.marker.exists():
            self.marker.touch()
            time.sleep(600)
