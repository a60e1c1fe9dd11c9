"""Run under torchrun by test_ranks.py: the real learner takes each case's rounds, and saves the result."""

import sys
from pathlib import Path

import msgspec
import torch

from paceline.config.schema import TrainerConfig
from paceline.models.loading import load_model
from paceline.runfolder.layout import RunFolder
from paceline.wire import Sample
from trainer.checkpoints import load_checkpoint, save_checkpoint
from trainer.learner import Learner
from trainer.ranks import Ranks
from trainer.sharding import shard, whole

model_folder, scratch = map(Path, sys.argv[1:])
ranks, outcomes = Ranks(), {}
cases = msgspec.msgpack.decode((scratch / "cases").read_bytes(), type=dict[str, list[list[Sample]]])


def new_learner(**settings):
    model = load_model(model_folder, torch.float32)
    shard(model, ranks, torch.float32)
    return Learner(model, ranks, TrainerConfig(lr=0.01, **settings))


def accumulate(learner, batches):
    for batch in batches[ranks.rank :: ranks.count]:
        learner.accumulate(batch)


def weights(learner):
    return {name: whole(each).detach().clone() for name, each in learner.model.named_parameters()}


for case, batches in cases.items():
    learner = new_learner(max_grad_norm=0.01 if case == "clipped" else 1e9)
    accumulate(learner, batches)
    result = msgspec.structs.asdict(learner.finish_gradients())
    outcomes[case] = result, {name: whole(each.grad) for name, each in learner.model.named_parameters()}

# Two ranks run first and save; one rank then resumes from that.
learner, folder = new_learner(), RunFolder(scratch / "run")
if ranks.count == 2:
    for case in ("uneven", "not finite"):
        accumulate(learner, cases[case])
        learner.step()
    save_checkpoint(learner.state(), folder, 2, ranks)
else:
    load_checkpoint(learner.state(), folder, 2, ranks)
learner.logprobs([1, 2, 3])
accumulate(learner, cases["in two"])
learner.step()
outcomes["resumed"] = weights(learner)

if ranks.is_first:
    torch.save(outcomes, scratch / f"{ranks.count}.pt")
ranks.meet()
torch.distributed.destroy_process_group()
