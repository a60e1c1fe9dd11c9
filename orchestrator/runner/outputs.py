"""Checks what an env hands over, before any of it reaches a record."""

import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence, Set
from typing import Any, SupportsFloat, cast, get_args

import msgspec

from orchestrator.runner.room import Room
from paceline._core.records import Stop
from paceline._core.reply import Message, as_messages
from paceline._core.rewards import Score
from paceline._core.sizes import check_size

_MAX_METRICS = 1000
_MAX_NAME_CHARACTERS = 4096
_MAX_TEXT_CHARACTERS = 20_000


def read_info(info: object) -> dict[str, Any]:
    """What JSON cannot hold is recorded as text."""
    check_size(info, "task.info")
    recorded = msgspec.json.decode(msgspec.json.encode(info, enc_hook=_as_plain))
    if not isinstance(recorded, dict):
        raise ValueError(f"task.info must be a dict, not {reprlib.repr(info)}")
    check_size(recorded, "task.info")  # objects in it have become dicts
    return recorded


def read_answer(answer: object) -> Any:
    """A task's answer, for people to read. It may be anything, so what cannot be stored is only described."""
    try:
        check_size(answer, "task.answer")
        text = msgspec.json.encode(answer, enc_hook=_as_plain)
        if len(text) <= _MAX_TEXT_CHARACTERS:
            return read_info({"answer": answer})["answer"]
        return read_text(answer if isinstance(answer, str) else text.decode())
    except Exception:
        return f"<{type(answer).__name__}>"


def read_prompt(prompt: object) -> list[Message]:
    """A task's prompt, for people to read. One that is long or is no list of messages becomes text."""
    stored = read_answer(prompt)
    if isinstance(stored, list) and all(isinstance(each, dict) for each in stored):
        return stored
    return as_messages(str(stored))


def read_text(text: str) -> str:
    left_out = len(text) - _MAX_TEXT_CHARACTERS
    ending = f"... ({left_out} more characters)" if left_out > 0 else ""
    return text[:_MAX_TEXT_CHARACTERS].encode(errors="backslashreplace").decode() + ending


def read_score(score: object) -> Score:
    given = score if isinstance(score, Score) else Score(cast(float, score))
    roles = {read_name(name, "a role's name"): read_reward(each) for name, each in given.roles.items()}
    return Score(read_reward(given.reward), given.parts, roles)


def read_reward(given: object) -> float:
    reward = _number(given)
    if reward is None or not math.isfinite(reward):
        raise ValueError(f"a reward must be a finite number, not {reprlib.repr(given)}")
    return reward


def read_scores(scores: Any, count: int) -> Sequence[object]:
    """What `score_group` returned. A dict would give its keys for rewards, and a set has no order."""
    if isinstance(scores, Mapping | Set | str | bytes | bytearray) or not hasattr(scores, "__len__"):
        raise ValueError(f"score_group must give a list of rewards, not {reprlib.repr(scores)}")
    if len(scores) != count:
        raise ValueError(f"score_group gave {len(scores)} rewards for {count} episodes")
    return list(scores)


def read_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    if len(metrics) > _MAX_METRICS:
        raise ValueError(f"an episode may have {_MAX_METRICS} metrics, and this one has {len(metrics)}")
    read = {}
    for name, value in metrics.items():
        if (number := _number(value)) is None:
            raise ValueError(f"metric {reprlib.repr(name)} must be a number, not {reprlib.repr(value)}")
        read[read_name(name, "a metric's name")] = number
    return read


def read_need(resources: object) -> Room:
    """What `Env.resources` returned, as the room that one episode takes."""
    if not (isinstance(resources, Mapping) and resources.keys() <= {"cpus", "memory_gib"}):
        raise ValueError(
            f'resources must give a dict of "cpus" and "memory_gib", not {reprlib.repr(resources)}'
        )
    amounts = {}
    for name, value in resources.items():
        if (number := _number(value)) is None or not 0 <= number < math.inf:
            raise ValueError(f"resources must give {name} as a number from 0 up, not {reprlib.repr(value)}")
        amounts[name] = number
    return Room(episodes=1, **amounts)


def read_stop(stop: object) -> Stop:
    stops = [each for each in get_args(Stop) if each != "error"]
    if not (isinstance(stop, str) and stop in stops):
        raise ValueError(f"episode.stop must be one of {', '.join(stops)}, not {reprlib.repr(stop)}")
    return stops[stops.index(stop)]  # a plain str, even if the env gave a subclass


def _number(value: object) -> float | None:
    """NumPy's text and complex numbers have a `__float__` too."""
    is_complex = isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real)
    if is_complex or isinstance(value, str | bytes) or not isinstance(value, SupportsFloat):
        return None
    return float(value)


def read_name(name: object, what: str) -> str:
    if not isinstance(name, str):
        check_size(name, what)
    text = str(name)
    if len(text) > _MAX_NAME_CHARACTERS:
        raise ValueError(f"{what} may have {_MAX_NAME_CHARACTERS} characters, not {len(text)}")
    return text.encode(errors="backslashreplace").decode()


def _as_plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)
