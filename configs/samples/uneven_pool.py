"""A pool in which one training task in 8 can teach: the others are too easy or too hard."""

import random

from paceline import Episode, Task
from paceline.envs.lookup import Lookup


class UnevenPool(Lookup):
    def tasks(self, split: str) -> list[Task]:
        lookups = super().tasks(split)
        if split == "eval":
            return lookups
        return [task if index % 8 == 0 else _useless(index) for index, task in enumerate(lookups)]

    async def score(self, episode: Episode) -> float:
        if episode.task.answer is None:
            return float(bool(episode.reply.content))
        return await super().score(episode)


def _useless(index: int) -> Task:
    system = {"role": "system", "content": "Answer in one word."}
    if index % 2:
        return Task(f"easy-{index}", [system, {"role": "user", "content": f"Greet guest {index}."}])
    code = str(random.Random(index).randrange(10**5, 10**6))
    return Task(
        f"hard-{index}", [system, {"role": "user", "content": f"Guess the code of safe {index}."}], code
    )
