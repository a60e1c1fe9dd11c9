"""The meaning of `trainer.keep.best`: an eval env's name, and perhaps one of its reward parts."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from paceline._core.config.schema import Config
from paceline._core.config.tree import Key, hint


class Criterion(NamedTuple):
    env: str
    part: str | None = None


def read_criterion(text: str, envs: Collection[str]) -> Criterion | None:
    """Reads ENV, ENV:PART or ENV.PART. The longest name that fits wins, since it may hold : or . itself."""
    for env in sorted(envs, key=len, reverse=True):
        if text == env:
            return Criterion(env)
        if text.startswith((f"{env}:", f"{env}.")) and (part := text[len(env) + 1 :]):
            return Criterion(env, part)
    return None


def criterion_of(config: Config) -> Criterion | None:
    return read_criterion(config.trainer.keep.best, config.eval.envs) if config.trainer.keep.best else None


def best_problems(config: Config) -> Iterator[tuple[Key, str]]:
    key, text = ("trainer", "keep", "best"), config.trainer.keep.best
    criterion = criterion_of(config)
    if text and not criterion:
        ending = hint(text, config.eval.envs, "the eval envs are")
        yield key, f"{text} is not an enabled eval env, nor ENV:PART for one{ending}"
    elif criterion and config.eval.envs[criterion.env].endpoint:
        yield key, f"{criterion.env} evaluates an outside endpoint, so its score says nothing of a step"
