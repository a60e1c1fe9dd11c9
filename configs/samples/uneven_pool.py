"""A pool in which one training task in 16 can teach. The others are too easy or too hard."""

import random

from paceline import Env, Episode, Task

_TRAINED = "apple river stone cloud tiger bread chair music paper ocean horse table sugar glass train plant"
_HELD_OUT = "winter garden pencil window forest bottle candle market island rabbit castle mirror"


class UnevenPool(Env):
    def tasks(self, split: str) -> list[Task]:
        if split == "eval":
            return [_choice(split, index) for index in range(96)]
        kinds = [_choice, *[_greeting, _riddle] * 7, _greeting]
        return [kinds[index % 16](split, index) for index in range(128)]

    async def score(self, episode: Episode) -> float:
        accepted = episode.task.answer
        return float(accepted is None or episode.reply.content.lower() in accepted)


def _choice(split: str, index: int) -> Task:
    """The model manages this now and then."""
    words = random.Random(f"{split}-{index}").sample((_TRAINED if split == "train" else _HELD_OUT).split(), 3)
    return Task(f"choice-{index}", _prompt(f"Pick one of these: {', '.join(words)}"), words)


def _greeting(split: str, index: int) -> Task:
    """Any reply will do."""
    return Task(f"greeting-{index}", _prompt(f"Greet guest {index}."))


def _riddle(split: str, index: int) -> Task:
    """No reply will do."""
    code = str(random.Random(index).randrange(10**5, 10**6))
    return Task(f"riddle-{index}", _prompt(f"Guess the code of safe {index}."), [code])


def _prompt(question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Answer in one word."}, {"role": "user", "content": question}]
