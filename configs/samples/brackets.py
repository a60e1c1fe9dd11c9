"""The quick start's task, in a format that no prompt mentions: the answer between double brackets."""

from paceline import Episode
from paceline.envs.lookup import Lookup


class BracketedLookup(Lookup):
    async def score(self, episode: Episode) -> float:
        return float(episode.reply.content == f"[[{episode.task.answer}]]")
