"""Writes the version of a folder's newest checkpoint, alone and without training: `python -m ... CONFIG`."""

import functools

from paceline._core.config.schema import Config
from paceline._core.hub import model_folder
from paceline._core.models.precision import compute_dtype
from paceline._core.process.role import run_role
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import StepResult, newest_checkpoint
from trainer.checkpoints import Checkpoints
from trainer.learner import Learner
from trainer.model.policy import Policy
from trainer.publishing import Publisher
from trainer.ranks import Ranks


def main(config: Config) -> None:
    folder, ranks = RunFolder(config.run.dir), Ranks()
    step = newest_checkpoint(folder)
    restore = functools.partial(Checkpoints(folder, ranks, keep=1).load, step=step)
    if config.trainer.lora:
        policy = Learner(config, ranks, restore).policy
    else:  # without a learner, whose optimizer would take twice the memory again
        base, dtype = model_folder(config.model.name), compute_dtype(config.model, ranks.device)
        policy = Policy(base, config, ranks, dtype, restore=lambda weights: restore({"model": weights}))
    publisher = Publisher(policy, config, ranks, lambda version: None)
    publisher.publish(step, StepResult())
    publisher.wait()


if __name__ == "__main__":
    run_role(main)
