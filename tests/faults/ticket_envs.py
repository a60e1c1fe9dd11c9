"""An env and a terminal agent whose training episodes each end only by taking a file from a folder."""

import asyncio
import contextlib
import os
import random
from pathlib import Path

import aiohttp

from paceline import Env, Task


async def take_ticket(folder):
    while True:
        for ticket in Path(folder).iterdir():
            with contextlib.suppress(FileNotFoundError):
                return ticket.unlink()
        await asyncio.sleep(0.05)


async def agent(trial, tickets, mark):
    """It chats through its runner's gateway, and leaves a process named `mark` in its sandbox."""
    if trial.episode.split == "train":
        body = {"messages": [{"role": "user", "content": trial.instruction}]}
        headers = {"Authorization": f"Bearer {trial.episode.api_key}"}
        async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as http:
            await http.post(f"{trial.episode.base_url}/chat/completions", json=body)
        await trial.run(f"(exec -a {mark} sleep 86400) &")
        await take_ticket(tickets)


class Ticketed(Env):
    """Its tasks are the words of a file. A file in `home`/playing names the process of each episode."""

    def __init__(self, home, tasks_path, cpus=0):
        self.home, self.lines, self.cpus = Path(home), Path(tasks_path).read_text().split(), cpus

    def tasks(self, split):
        return [Task(id=f"{split}{n}", prompt=f"{split} {line}") for n, line in enumerate(self.lines)]

    def resources(self, task):
        return {"cpus": self.cpus}

    async def score(self, episode):
        if episode.split == "train":
            sign = self.home / "playing" / f"{os.getpid()}-{id(episode)}"
            sign.touch()
            try:
                await take_ticket(self.home / "tickets")
            finally:
                sign.unlink()
        return random.random()
