"""Loads a config for a command, with the checks that need more than the config: user code and the model."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.cli.epochs import last_step
from orchestrator.cli.ignored_keys import ignored_key_notes
from orchestrator.cli.machine_checks import machine_problems
from orchestrator.cli.teacher_checks import teacher_problems
from orchestrator.cluster.slurm.rules import slurm_problems
from orchestrator.daemon.trackers.problems import tracker_problems
from orchestrator.runner.inspection import inspect_safely
from paceline._core.config.loading import ParsedConfig, parse_config
from paceline._core.config.rules import Problem, Purpose, missing_api_keys
from paceline._core.config.schema import Config
from paceline._core.hub import ModelNotFound, model_folder
from paceline._core.runfolder.settings import with_value

ALL_ROLES = ("worker", "trainer")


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
    tries_tasks: bool = False,
    defaults: Mapping[str, Any] = {},
    settings: Mapping[str, Any] = {},
    parent: str | None = None,
) -> Config:
    """Nothing is downloaded for a config that has a mistake. `starts` names the roles for this machine."""

    def on_this_machine(config: Config) -> Iterator[Problem]:
        if for_slurm:
            yield from slurm_problems(config)
        needed = {"worker": config.needs_workers, "trainer": bool(config.train.envs)}
        if len(starts) > 1:  # `paceline worker` starts one whatever the count
            needed["worker"] &= config.inference.workers > 0
        yield from machine_problems(config, [role for role in starts if needed.get(role)])

    parsed = parse_config(
        files,
        assignments or (),
        purpose=purpose,
        needs_model=needs_model,
        defaults=defaults,
        settings=settings,
    )
    config = parsed.checked(on_this_machine)
    is_runner = "runner" in starts
    plays_here = is_runner or config.orchestrator.runners > 0
    # A trainer must know its last step, which may follow from the count of tasks.
    if load_envs or ("trainer" in starts and config.run.epochs):
        parsed.refuse(missing_api_keys(config) if plays_here and load_envs else [])
        will_play = fetch_model and plays_here and load_envs
        inspection = inspect_safely(config, parsed.whole, will_play, tries_tasks)
        parsed.refuse(inspection.problems)
        sys.stderr.writelines(f"{note}\n" for note in inspection.notes)
        parsed = replace(parsed, whole=inspection.completed(parsed.whole))
        if inspection.task_counts:
            parsed = replace(parsed, whole=_with_steps_of_epochs(parsed, inspection.task_counts, parent))
    if fetch_model:
        parsed.refuse(_model_problems(config, is_runner))
    config = parsed.checked()  # the model's context is known by now
    if load_envs and not is_runner:  # once for a run, and not by each of its workers
        parsed.refuse([*tracker_problems(config), *teacher_problems(config, fetch_model)])
        for note in ignored_key_notes(config):
            print(note, file=sys.stderr)
    return config


def _with_steps_of_epochs(parsed: ParsedConfig, task_counts: dict[str, int], parent: str | None) -> Config:
    """A `run.steps` that the config gives can only end the run sooner."""
    steps = last_step(parsed.whole, task_counts, parent)
    if parsed.tree.find(("run", "steps")):
        steps = min(steps, parsed.whole.run.steps)
    return with_value(parsed.whole, ("run", "steps"), steps)


def _model_problems(config: Config, is_runner: bool) -> list[Problem]:
    needs_weights = config.train.envs or config.inference.workers or config.inference.weights == "broadcast"
    try:
        if config.samples_for_itself:
            model_folder(config.model.name, weights=bool(needs_weights) and not is_runner)
    except ModelNotFound as error:
        return [(("model", "name"), str(error))]
    return []
