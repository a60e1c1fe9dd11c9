"""An env that the tiny model learns within a few steps, from demonstrations."""

from paceline import Env, Score, Task

GREETING = "hello there"


def share_of_greeting(text):
    return max(end for end in range(len(GREETING) + 1) if text.startswith(GREETING[:end])) / len(GREETING)


class Greets(Env):
    def __init__(self, demonstrates=False):
        self.reply = [{"role": "assistant", "content": GREETING}] if demonstrates else []

    def tasks(self, split):
        count = 100 if split == "train" else 3
        prompts = ([{"role": "user", "content": f"say {n}"}, *self.reply] for n in range(count))
        return [Task(id=f"{split}{n}", prompt=prompt, answer=GREETING) for n, prompt in enumerate(prompts)]

    async def score(self, episode):
        share = share_of_greeting(episode.reply.content)
        return Score(share, {"right": share, "wrong": 1 - share})
