"""A game of two roles, both played by the policy. What one wins, the other loses.

The setter picks a field of a record, and the solver must give its value. Half the stake is for the setter
to name a field, and half for the solver to get it right.
"""

import random

import aiohttp

from paceline import Env, Episode, Score, Task

_VALUES = {
    "train": {
        "job": "chef nurse pilot farmer lawyer baker judge",
        "city": "Oslo Paris Cairo Lima Tokyo Rome",
    },
    "eval": {"job": "teacher sailor dentist writer actor miner", "city": "Vienna London Athens Seoul Lisbon"},
}


class Quiz(Env):
    def __init__(self, role: str | None = None, opponent_url: str | None = None) -> None:
        """With both arguments, the policy plays only `role`, against the model at an OpenAI-style URL."""
        self.role, self.opponent_url = role, opponent_url

    def tasks(self, split: str) -> list[Task]:
        tasks = []
        for index in range(512 if split == "train" else 64):
            rng = random.Random(f"{split}-{index}")
            record = {field: rng.choice(values.split()) for field, values in _VALUES[split].items()}
            record["age"] = str(rng.randrange(20, 70))
            tasks.append(Task(f"{split}-{index}", info=dict(rng.sample(list(record.items()), len(record)))))
        return tasks

    async def play(self, episode: Episode) -> None:
        record = episode.task.info
        shown = ", ".join(f"{name}: {value}" for name, value in record.items())
        named = (await self._ask(episode, "setter", f"{shown}\nPick one field: {', '.join(record)}")).lower()
        field = named if named in record else random.Random(episode.task.id).choice(list(record))
        answer = await self._ask(episode, "solver", f"{shown}\nReply with only the {field}.")
        episode.state.update(named=float(named in record), solved=float(answer == record[field]))

    async def score(self, episode: Episode) -> Score:
        setter = (episode.state["named"] + 1 - episode.state["solved"]) / 2
        roles = {"setter": setter, "solver": 1 - setter}
        return Score(roles[self.role or "solver"], parts=episode.state, roles=roles)

    async def _ask(self, episode: Episode, role: str, question: str) -> str:
        messages = [
            {"role": "system", "content": "Answer in one word."},
            {"role": "user", "content": question},
        ]
        if self.role in (None, role):
            return (await episode.chat(messages, role=role)).content
        request = {"model": "opponent", "messages": messages, "temperature": 0.7, "max_tokens": 6}
        url = f"{self.opponent_url}/chat/completions"
        async with aiohttp.request("POST", url, json=request, raise_for_status=True) as response:
            return (await response.json())["choices"][0]["message"]["content"] or ""
