"""Opens the weights of a run's step. A step that has only its checkpoint left is published again from that.

The run's own folder is only read.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from msgspec.structs import replace

from paceline._core.config.resolved import to_toml
from paceline._core.config.schema import Config, RunConfig, TrainerConfig
from paceline._core.errors import FatalError
from paceline._core.model_description import read_object
from paceline._core.process.children import describe_exit, python_command, raise_descriptor_limit
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.open_files import OpenFiles, copy_file, link_or_copy, open_all, open_version
from paceline._core.runfolder.settings import recorded_config
from paceline._core.runfolder.versions import ADAPTER_FILES, newest_version

# The GPUs may be training, and one of them might not hold the model.
_ON_THIS_CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def open_step(folder: RunFolder, step: int, stack: ExitStack) -> list[OpenFiles]:
    """The files of a whole version, then those of each patch from there to the step. Empty if it is gone."""
    raise_descriptor_limit()
    if chain := open_version(folder, step, stack):
        return chain
    try:
        checkpoint = open_all(folder.checkpoint(step), stack)
    except FileNotFoundError:
        return []
    scratch = RunFolder(stack.enter_context(scratch_beside(folder)))
    for name, source in checkpoint.items():
        link_or_copy(source, scratch.checkpoint(step) / name)
    _publish_again(folder, step, scratch, stack)
    return [open_all(scratch.version(step), stack)]


def scratch_beside(folder: RunFolder) -> tempfile.TemporaryDirectory[str]:
    """On the run's own disk if we may write there, so that links can stand in for copies."""
    try:
        return tempfile.TemporaryDirectory(prefix=".paceline-model-", dir=folder.path.resolve().parent)
    except OSError:
        return tempfile.TemporaryDirectory(prefix="paceline-model-")


def _publish_again(folder: RunFolder, step: int, scratch: RunFolder, stack: ExitStack) -> None:
    problem = (
        f"{folder.path} has only the checkpoint of step {step}, and its weights cannot be made from that"
    )
    if not (recorded := recorded_config(folder)):
        raise FatalError(f"{problem}: resolved.toml is missing")
    model = recorded.model
    # The newest version tells what `auto` stood for, and which layers an adapter has.
    if newest := open_version(folder, newest_version(folder), stack):
        example = scratch.version(step + 1)
        copy_file(newest[0]["config.json"], example / "config.json")
        for name in ADAPTER_FILES.keys() & newest[-1].keys():
            link_or_copy(newest[-1][name], example / name)
        model = replace(model, dtype=read_object(example / "config.json").get("dtype", model.dtype))
    run = RunConfig(dir=str(scratch.path), seed=recorded.run.seed)
    config = Config(run=run, model=model, trainer=TrainerConfig(lora=recorded.trainer.lora))
    scratch.resolved_config.write_bytes(to_toml(config).encode())
    command = python_command("trainer.republishing", scratch.resolved_config)
    ended = subprocess.run(command, capture_output=True, env=os.environ | _ON_THIS_CPU, check=False)
    if ended.returncode:
        said = (
            ended.stderr.decode(errors="replace").strip().rpartition("\n")[2] if ended.returncode > 0 else ""
        )
        raise FatalError(f"{problem}: {said or f'the trainer {describe_exit(ended.returncode)}'}")
