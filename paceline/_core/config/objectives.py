"""Checks the keys that say what a training env teaches, and in which order its tasks come."""

import itertools
from collections.abc import Iterator
from urllib.parse import urlsplit

from paceline._core.addresses import is_http_url
from paceline._core.config.schema import Config, TeacherConfig, TrainEnvConfig
from paceline._core.config.tree import Key

BUILT_IN_CURRICULUM = "middling"

_Problems = Iterator[tuple[Key, str]]


def objective_problems(config: Config) -> _Problems:
    train = config.train
    for name, env in train.envs.items():
        found = [*_objective(env), *_order(env, config), *(_teacher(env.teacher) if env.teacher else ())]
        yield from ((("train", "envs", name, *key), text) for key, text in found)
        if env.objective == "rl" and not env.teacher and train.group_size_of(name) < 2:
            key = ("train", "envs", name, "group_size") if env.group_size else ("train", "group_size")
            yield key, f"must be at least 2, since {name} has no teacher, and a reward needs a baseline"
    if config.run.epochs and train.max_refills:
        yield ("train", "max_refills"), "would use up the tasks before run.epochs says; set run.steps instead"
    schedules = [env.weight_schedule for env in train.envs.values() if env.weight]
    if schedules and all(schedules):
        for step in sorted({step for schedule in schedules for step, _ in schedule}):
            if not any(scheduled_share(schedule, step) for schedule in schedules):
                yield ("train", "envs"), f"by their weight_schedule, all have the weight 0 at step {step}"


def scheduled_share(schedule: list[tuple[int, float]], step: int) -> float:
    """What an env's weight is multiplied by: straight lines between the points, and level beyond them."""
    if not schedule:
        return 1.0
    for (start, first), (end, last) in itertools.pairwise(schedule):
        if start <= step < end:
            return first + (last - first) * (step - start) / (end - start)
    return schedule[0][1] if step < schedule[0][0] else schedule[-1][1]


def _objective(env: TrainEnvConfig) -> _Problems:
    if env.objective != "sft":
        return
    needs_sampling = {"teacher": env.teacher, "judge": env.is_judged, "curriculum": env.curriculum}
    for key, is_set in needs_sampling.items():
        if is_set:
            yield (key,), 'needs sampled episodes, and objective = "sft" samples none'


def _order(env: TrainEnvConfig, config: Config) -> _Problems:
    if env.curriculum not in (None, BUILT_IN_CURRICULUM) and ":" not in str(env.curriculum):
        yield ("curriculum",), f'must be "{BUILT_IN_CURRICULUM}" or "file.py:function"'
    if any(earlier >= later for (earlier, _), (later, _) in itertools.pairwise(env.weight_schedule)):
        yield ("weight_schedule",), "must be pairs of a step and a factor, with rising steps"
    for key in ("curriculum", "weight_schedule"):
        if config.run.epochs and getattr(env, key):
            yield (key,), "cannot go with run.epochs, which takes every task in turn; set run.steps instead"


def _teacher(teacher: TeacherConfig) -> _Problems:
    if bool(teacher.model) == bool(teacher.url):
        yield ("teacher",), "needs either model, for the run to start, or the url of a vLLM server"
    elif teacher.url and not is_http_url(teacher.url):
        yield ("teacher", "url"), f"{teacher.url!r} is not a URL such as http://host:8000"
    elif teacher.url and urlsplit(teacher.url).path.rstrip("/").endswith("/v1"):
        yield ("teacher", "url"), f"{teacher.url!r} must be the server's root, without /v1"
    if teacher.api_key_env and not teacher.url:
        yield ("teacher", "api_key_env"), "needs teacher.url"
