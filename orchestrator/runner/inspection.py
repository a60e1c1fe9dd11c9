"""Imports the code that a config names, and asks each env's class about its arguments, before a run starts.

As a process: `python -m orchestrator.runner.inspection ANSWER_FILE < REQUEST`.
"""

import asyncio
import inspect
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from orchestrator.results.evals.duplicates import forbidden_overlaps
from orchestrator.runner.envs import (
    checked_tasks,
    env_class,
    live_envs,
    refuse_media,
    source_split,
    with_model,
)
from paceline._core.config.paths import CODE_ARGS
from paceline._core.config.resolved import from_toml, to_toml
from paceline._core.config.rules import Problem
from paceline._core.config.schema import Config, EnvConfig
from paceline._core.config.tree import Key, hint
from paceline._core.errors import FatalError
from paceline._core.process.children import describe_exit, python_command
from paceline._core.process.user_code import NotFound, load_named
from paceline._core.task import Split, Task
from paceline.env import Env, Model


class Inspection(msgspec.Struct):
    """What importing a config's code has shown."""

    problems: list[Problem] = []
    notes: list[str] = []
    default_args: dict[str, dict[str, Any]] = {}
    """By "SPLIT.NAME", the arguments that each env adds."""
    task_counts: dict[str, int] = {}
    """Of each training env, if `run.epochs` needs them."""

    def completed(self, config: Config) -> Config:
        """The config with the default arguments."""
        envs: dict[str, dict[str, Any]] = {"train": {}, "eval": {}}
        for (split, name), env in config.envs().items():
            envs[split][name] = replace(env, args=env.args | self.default_args.get(f"{split}.{name}", {}))
        train, evals = replace(config.train, envs=envs["train"]), replace(config.eval, envs=envs["eval"])
        return replace(config, train=train, eval=evals)


def inspect_safely(config: Config, whole: Config, will_play: bool, tries_tasks: bool = False) -> Inspection:
    """Users' files are imported in a process of their own, since they may start threads, print or exit.

    `whole` also has the envs that this command leaves out. `will_play` says that the envs are to run here.
    `tries_tasks` is for `paceline check`. A run would only read them twice.
    """
    references = [config.renderer.dialect or "", *_named_functions(config).values()]
    for env in config.envs().values():
        references += [env.env, *(str(env.args.get(name)) for name in CODE_ARGS)]
    if not (config.run.epochs or any(":" in each for each in references)):
        return _inspect(config, whole, will_play, tries_tasks)
    request = [to_toml(config, with_secrets=True), to_toml(whole, with_secrets=True), will_play, tries_tasks]
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "inspection.json")
        command = python_command("orchestrator.runner.inspection", answer)
        ended = subprocess.run(command, input=msgspec.json.encode(request), stdout=subprocess.DEVNULL)
        if answer.exists():
            return msgspec.json.decode(answer.read_bytes(), type=Inspection)
    split = "train" if config.train.envs else "eval"
    return Inspection(
        [((split, "envs"), f"the process that imported them {describe_exit(ended.returncode)}")]
    )


def _inspect(config: Config, whole: Config, will_play: bool, tries_tasks: bool) -> Inspection:
    found = inspect_envs(config, whole, will_play, tries_tasks)
    for key, reference in _named_functions(config).items():
        try:
            if not callable(load_named(reference)):
                raise NotFound(f"{reference} is not a function")
        except (Exception, SystemExit) as error:
            found.problems.append((key, _explain(error)))
    if config.renderer.dialect:
        from orchestrator.runner.client.rendering import check_dialect

        try:
            check_dialect(config.renderer.dialect)
        except (Exception, SystemExit) as error:
            found.problems.append((("renderer", "dialect"), _explain(error)))
    if config.run.epochs and config.train.envs and not found.problems:
        try:
            found.task_counts = asyncio.run(_count_tasks(found.completed(config)))
        except FatalError as error:
            found.problems.append((("run", "epochs"), f"cannot count the tasks: {error}"))
    return found


def inspect_envs(config: Config, whole: Config, will_play: bool, tries_tasks: bool) -> Inspection:
    found = Inspection()
    refusals: dict[str, list[Problem]] = {}  # by message, since a copy repeats its original's
    built: dict[str, Env | None] = {}  # so that a copy does not read the files again
    tasks: dict[tuple[Split, str], Sequence[Task]] = {}
    for (split, name), settings in config.envs().items():
        key = (split, "envs", name)
        place: Key = key  # for a refusal that names no argument
        failure = "cannot be imported"
        try:
            kind = env_class(settings.env)
            if ":" in settings.env and kind.__module__.startswith("paceline."):
                kind = type(kind.__name__, (kind,), {})  # named by its module, it counts as a user's subclass
            failure = "cannot be checked"
            defaults = _default_args(kind, settings, whole)
            found.default_args[f"{split}.{name}"] = defaults
            args = settings.args | defaults
            if problems := list(_argument_problems(kind, args, key)):
                found.problems += problems
                continue
            definition = repr((settings.env, args))
            if definition not in built:
                built[definition] = kind.paceline_check_args(args, config.model.max_length)
            if isinstance(env := built[definition], Env):
                own = env.tasks(source_split(split, settings))
                refuse_media(own, settings)
                if source_split(split, settings) == split:
                    tasks[split, name] = own
            elif tries_tasks and kind.tasks is Env.tasks:  # an earlier release's check let such a stub pass
                found.notes.append(f"note: {split}.envs.{name} cannot run yet, since it defines no tasks()")
            elif tries_tasks and ":" in settings.env:
                failure = "cannot give its tasks"
                _try_tasks(kind, args, source_split(split, settings))
            if will_play:
                place = (*key, "env")
                kind.paceline_check_machine()
        except FatalError as error:
            refusals.setdefault(str(error), list(_placed(place, str(error))))
        except (Exception, SystemExit) as error:
            found.problems.append(((*key, "env"), _explain(error, failure)))
    found.problems += [problem for problems in refusals.values() for problem in problems]
    found.problems += [(("eval", "envs", name), text) for name, text in forbidden_overlaps(tasks)]
    return found


class _NoModel:
    """Stands in for `Env.model`, since a check does not download the tokenizer."""

    was_needed = False

    def __getattr__(self, name: str) -> Any:
        self.was_needed = True
        raise AttributeError(name)


def _try_tasks(kind: type[Env], args: dict[str, Any], split: Split) -> None:
    """Builds a user's env and asks for its tasks, unless that needs what only a run provides."""
    if kind.start is not Env.start or kind.tasks.__module__.startswith("paceline.envs."):
        return
    model = _NoModel()
    try:
        asyncio.run(checked_tasks(with_model(kind(**args), cast(Model, model)), split))
    except Exception:
        if not model.was_needed:
            raise


async def _count_tasks(config: Config) -> dict[str, int]:
    async with live_envs(replace(config, eval=replace(config.eval, envs={}))) as envs:
        return {name: len(live.tasks) for (_, name), live in envs.items()}


def _default_args(kind: type[Env], settings: EnvConfig, whole: Config) -> dict[str, Any]:
    train_args = [env.args for env in whole.train.envs.values() if env.env == settings.env]
    eval_args = [env.args for env in whole.eval.envs.values() if env.env == settings.env]
    defaults = kind.paceline_default_args(settings.args, train_args, eval_args)
    return {name: value for name, value in defaults.items() if name not in settings.args}


def _placed(env_key: Key, message: str) -> Iterator[Problem]:
    """A line that starts with an argument's name is reported for the file that set that argument."""
    for problem in re.split(r"\n(?=args\.\S+: )", message):
        where, _, text = problem.partition(": ")
        if re.fullmatch(r"args\.\S+", where):
            yield (*env_key, *where.split(".")), text
        else:
            yield env_key, problem


def _named_functions(config: Config) -> dict[Key, str]:
    references: dict[Key, str | None] = {
        ("trainer", "loss", "name"): config.trainer.loss.name,
        ("train", "advantage", "function"): config.train.advantage.function,
        **{("train", "envs", name, "curriculum"): env.curriculum for name, env in config.train.envs.items()},
    }
    return {key: text for key, text in references.items() if config.train.envs and text and ":" in text}


def _argument_problems(kind: type, args: dict[str, Any], key: Key) -> Iterator[Problem]:
    parameters = inspect.signature(kind).parameters.values()
    named = {
        each.name: each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    if not any(each.kind == each.VAR_KEYWORD for each in parameters):
        for name in args:
            if name not in named:
                ending = hint(name, named, "it takes")
                yield (*key, "args", name), f"{kind.__name__} has no such argument{ending}"
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in args:
            yield (*key, "args", name), f"is required by {kind.__name__}"


def _explain(error: BaseException, failure: str = "cannot be imported") -> str:
    if isinstance(error, NotFound):
        return str(error)
    if isinstance(error, SyntaxError):
        return f"{failure}: {error.filename}, line {error.lineno}: {error.msg}"
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{failure}: {last.filename}, line {last.lineno}: {type(error).__name__}: {error}"


if __name__ == "__main__":
    played, whole, *switches = msgspec.json.decode(sys.stdin.buffer.read())
    inspection = _inspect(from_toml(played.encode()), from_toml(whole.encode()), *switches)
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(inspection))
    os._exit(0)  # a thread that an import started must not hold it up
