"""Loads a config for a command, with the checks that need more than the config: user code and the model."""

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from orchestrator.cli.ignored_keys import ignored_key_notes
from orchestrator.cli.machine_checks import machine_problems
from orchestrator.cluster.slurm.rules import slurm_problems
from orchestrator.daemon.trackers.problems import tracker_problems
from orchestrator.runner.inspection import inspect_safely
from paceline._core.config.loading import parse_config
from paceline._core.config.rules import Problem, Purpose, missing_judge_keys
from paceline._core.config.schema import Config
from paceline._core.hub import ModelNotFound, model_folder


def checked_config(
    files: Sequence[str],
    assignments: Sequence[str] | None,
    *,
    purpose: Purpose | None = None,
    load_envs: bool = True,
    fetch_model: bool = True,
    needs_model: bool = True,
    starts: Collection[str] = (),
    for_slurm: bool = False,
) -> Config:
    """Nothing is downloaded for a config that has a mistake. `starts` names the roles for this machine."""

    def on_this_machine(config: Config) -> Iterator[Problem]:
        if for_slurm:
            yield from slurm_problems(config)
        needed = {"worker": config.samples_for_itself, "trainer": bool(config.train.envs)}
        if len(starts) > 1:  # `paceline worker` starts one whatever the count
            needed["worker"] &= config.inference.workers > 0
        yield from machine_problems(config, [role for role in starts if needed.get(role)])

    parsed = parse_config(files, assignments or (), purpose=purpose, needs_model=needs_model)
    config = parsed.checked(on_this_machine)
    is_runner = "runner" in starts
    plays_here = is_runner or config.orchestrator.runners > 0
    if load_envs:
        parsed.refuse(_key_problems(config) if plays_here else [])
        inspection = inspect_safely(config, parsed.whole, will_play=fetch_model and plays_here)
        parsed.refuse(inspection.problems)
        parsed = replace(parsed, whole=inspection.completed(parsed.whole))
    if fetch_model:
        parsed.refuse(_model_problems(config, is_runner))
    config = parsed.checked()  # the model's context is known by now
    if load_envs and not is_runner:  # once for a run, and not by each of its workers
        parsed.refuse(tracker_problems(config))
        for note in ignored_key_notes(config):
            print(note, file=sys.stderr)
    return config


def _model_problems(config: Config, is_runner: bool) -> list[Problem]:
    needs_weights = config.train.envs or config.inference.workers or config.inference.weights == "broadcast"
    try:
        if config.samples_for_itself:
            model_folder(config.model.name, weights=bool(needs_weights) and not is_runner)
    except ModelNotFound as error:
        return [(("model", "name"), str(error))]
    return []


def _key_problems(config: Config) -> list[Problem]:
    return [
        (("eval", "envs", name, "endpoint", "api_key_env"), "names an environment variable that is not set")
        for name, env in config.eval.envs.items()
        if env.endpoint and env.endpoint.api_key_env and not os.environ.get(env.endpoint.api_key_env)
    ] + list(missing_judge_keys(config))
