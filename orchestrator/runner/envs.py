"""Builds the config's envs. Those with the same class, arguments and template share one instance."""

import asyncio
import datetime
import logging
import traceback
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from orchestrator.results.evals.duplicates import forbidden_overlaps, overlap_warnings
from orchestrator.results.evals.fingerprint import EnvFingerprint, eval_fingerprint, training_fingerprint
from orchestrator.runner.client.rendering import PolicyModels
from paceline._core.config.schema import Config, EnvConfig
from paceline._core.config.tree import hint
from paceline._core.errors import FatalError
from paceline._core.hooks import call_hook
from paceline._core.media import TEXT_ONLY
from paceline._core.process.user_code import NotFound, load_named
from paceline._core.task import Split, Task
from paceline.env import Env, Model
from paceline.envs import BUILT_IN
from paceline.tools import tools_by_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LiveEnv:
    """One env of the config, started, with its split's tasks."""

    env: Env
    config: EnvConfig
    tasks: Sequence[Task]
    concurrency_limit: AbstractAsyncContextManager[Any]
    """Held while an episode runs."""
    fingerprint: EnvFingerprint


def env_class(reference: str) -> type[Env]:
    if ":" not in reference and reference not in BUILT_IN:
        ending = hint(reference, BUILT_IN, "the built-in envs are")
        raise NotFound(f'{reference} is not built in, nor "file.py:Class" or "package.module:Class"{ending}')
    found = load_named(BUILT_IN.get(reference, reference))
    if not (isinstance(found, type) and issubclass(found, Env)):
        raise NotFound(f"{reference} is not a subclass of paceline.Env")
    return found


@asynccontextmanager
async def live_envs(
    config: Config, models: PolicyModels | None = None
) -> AsyncIterator[dict[tuple[Split, str], LiveEnv]]:
    built: list[LiveEnv] = []
    wholes: dict[tuple[Split, str], Sequence[Task]] = {}  # before any limit
    models = models or PolicyModels(config, datetime.date.today())
    async with AsyncExitStack() as stack:
        for (split, name), settings in config.envs().items():
            same = [
                each for each in built if (each.config.env, each.config.args) == (settings.env, settings.args)
            ]
            model = models.of(settings)
            try:
                twins = [each.env for each in same if models.of(each.config) is model]
                env = twins[0] if twins else await _start(settings, model, stack)
                limit = same[0].concurrency_limit if same else _concurrency_limit(env)
                tasks = wholes[split, name] = await checked_tasks(env, source_split(split, settings))
                refuse_media(tasks, settings)
                if (most := getattr(settings, "limit", None)) and most < len(tasks):
                    tasks = [tasks[index] for index in range(most)]
                if split == "eval":
                    fingerprint = await eval_fingerprint(env, settings.args, tasks)
                else:
                    fingerprint = training_fingerprint(env, settings.args, config.train.advantage.function)
                built.append(LiveEnv(env, settings, tasks, limit, fingerprint))
            except FatalError as error:
                raise FatalError(f"{split}.envs.{name}: {error}") from None
            except BaseException:  # SystemExit too, and the cancellation of a task that the env made
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                raise FatalError(
                    f"{split}.envs.{name} could not start:\n{traceback.format_exc().strip()}"
                ) from None
        envs = dict(zip(config.envs(), built, strict=True))
        apart = {key: live for key, live in envs.items() if source_split(key[0], live.config) == key[0]}
        for name, problem in forbidden_overlaps({key: wholes[key] for key in apart}):
            raise FatalError(f"eval.envs.{name}: {problem}")
        _note_overlap(apart)
        yield envs


def source_split(split: Split, settings: EnvConfig) -> Split:
    """The split that an env's tasks come from. An eval may ask for the training one."""
    return getattr(settings, "split", split)


def refuse_media(tasks: Sequence[Task], settings: EnvConfig) -> None:
    """Stops the start if a data set's prompt holds an image, audio or video. Only an endpoint takes those."""
    find_medium = getattr(tasks, "_paceline_find_medium", None)
    if find_medium and not getattr(settings, "endpoint", None) and (found := find_medium()):
        raise FatalError(f"{found}, but {TEXT_ONLY}")


def _note_overlap(envs: dict[tuple[Split, str], LiveEnv]) -> None:
    compared = {key: live for key, live in envs.items() if not live.env.paceline_tasks_are_random()}
    trained = {name: live.tasks for (split, name), live in compared.items() if split == "train"}
    for (split, _), live in compared.items():
        if split == "eval":
            live.fingerprint.warnings += overlap_warnings(live.tasks, trained)


def with_model(env: Env, model: Model) -> Env:
    if not (hasattr(type(env), "model") or hasattr(env, "model")):
        vars(env)["model"] = model  # not setattr, which a frozen dataclass refuses
    return env


async def _start(settings: EnvConfig, model: Model, stack: AsyncExitStack) -> Env:
    env = with_model(env_class(settings.env)(**settings.args), model)
    await call_hook(env.start)
    stack.push_async_callback(close_env, env)
    if type(env).play is Env.play:  # so that a bad tool stops the start, and not every episode
        tools_by_name(env.tools)
    return env


def _concurrency_limit(env: Env) -> AbstractAsyncContextManager[Any]:
    return asyncio.Semaphore(env.max_concurrency) if env.max_concurrency else nullcontext()


async def checked_tasks(env: Env, split: Split) -> Sequence[Task]:
    tasks = await call_hook(env.tasks, split)
    if not (hasattr(tasks, "__len__") and hasattr(tasks, "__getitem__")):
        raise FatalError(f"tasks({split!r}) must give a list, or anything with __len__ and __getitem__")
    if not len(tasks):
        raise FatalError(f"tasks({split!r}) is empty")
    if not isinstance(tasks[0], Task):
        raise FatalError(f"tasks({split!r}) must hold paceline.Task objects, not {type(tasks[0]).__name__}")
    return tasks


async def close_env(env: Env) -> None:
    try:
        await call_hook(env.close)
    except BaseException:
        log.exception("%s.close failed", type(env).__name__)
