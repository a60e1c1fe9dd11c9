"""Envs for whole runs, written as a user would write them."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

from paceline import Env, Score, Task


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


class Hangs(LowLetters):
    """One episode in a hundred never returns."""

    played = 0

    async def play(self, episode):
        await super().play(episode)
        self.played += 1
        if self.played % 100 == 10:
            await asyncio.Event().wait()


class SlowToStart(LowLetters):
    """Its start never ends while the file exists."""

    def __init__(self, blocker_path, **args):
        super().__init__(**args)
        self.blocker = Path(blocker_path)

    def start(self):
        while self.blocker.exists():
            time.sleep(0.02)


class Leaks(LowLetters):
    """Takes 400 MB, in the first runner only."""

    def __init__(self, marker_path, **args):
        super().__init__(**args)
        self.marker = Path(marker_path)

    async def setup(self, episode):
        if episode.split == "train" and not self.marker.exists():
            self.marker.touch()
            self.hoard = b"x" * (400 << 20)
            await asyncio.sleep(60)


class TooEasyAtFirst(LowLetters):
    scored = 0

    async def start(self):
        """It also ends a process that it forked, as checkers of answers do."""
        forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        forked.start()
        await asyncio.sleep(0.3)
        forked.terminate()
        forked.join()

    async def score(self, episode):
        self.scored += episode.split == "train"
        return 1.0 if self.scored <= 200 else await super().score(episode)


class Indiscreet(LowLetters):
    def __init__(self, api_key, **args):
        super().__init__(**args)
        self.api_key = api_key

    async def score(self, episode):
        if episode.split == "eval":
            raise PermissionError(f"refused: {self.api_key}, {os.environ['GRADER_TOKEN']}")
        return await super().score(episode)


class Unscored(LowLetters):
    score = Env.score


class Written(Env):
    """Conversations for SFT. Training task 3 is too long."""

    def __init__(self, train_tasks=9):
        self.sizes = {"train": train_tasks, "eval": 2}

    def tasks(self, split):
        texts = ["high " * (1000 if (split, n) == ("train", 3) else 2) for n in range(self.sizes[split])]
        return [Task(f"{split}{n}", f"the {split} tide {n}", text) for n, text in enumerate(texts)]


class TwoRoles(LowLetters):
    """The first role is paid for low letters, and the second for high ones and for each of its turns."""

    async def play(self, episode):
        for role in ("low", "high", "high"):
            await episode.chat([{"role": "user", "content": f"{role} {episode.task.prompt}"}], role=role)
            await asyncio.sleep(self.think_s / 3)
            if role == "low":
                episode.state["low"] = await super().score(episode)
            else:
                episode.reward_turn(-await super().score(episode))

    async def score(self, episode):
        return Score(0.0, roles={"low": episode.state["low"], "high": -episode.state["low"]})
