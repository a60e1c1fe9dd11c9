"""`paceline plan`. The dry run needs torch, so it is the trainer's code, in a process of its own."""

import os
import subprocess
from collections.abc import Sequence

from orchestrator.cluster.slurm.rules import slurm_problems
from paceline._core.config.loading import parse_config
from paceline._core.config.resolved import to_toml
from paceline._core.config.rules import Problem, trainer_problems
from paceline._core.config.schema import Config
from paceline._core.hub import ModelNotFound, cached_folder, model_folder
from paceline._core.process.children import python_command

_USUAL_SHARE_OF_LENGTH = 1 / 3


def print_plan(
    files: Sequence[str], assignments: Sequence[str], gpu: str, episode_tokens: int | None, as_json: bool
) -> int:
    """Returns the exit code. It loads no env, and fetches no weights."""
    parsed = parse_config(files, assignments)
    name = parsed.checked(_problems).model.name
    try:
        folder = cached_folder(name) or model_folder(name, weights=False)
    except ModelNotFound as error:
        parsed.refuse([(("model", "name"), str(error))])
    config = parsed.checked(_problems)  # the model's shape is known by now
    longest = config.model.max_length
    usual = min(longest, episode_tokens or max(1, int(longest * _USUAL_SHARE_OF_LENGTH)))
    command = python_command("trainer.plan", "--", folder, gpu, usual, "json" if as_json else "text")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, input=to_toml(config).encode(), env=environment).returncode


def _problems(config: Config) -> list[Problem]:
    return [*trainer_problems(config), *slurm_problems(config)]
