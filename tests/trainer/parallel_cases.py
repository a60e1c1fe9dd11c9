"""The cases of test_parallel.py, and the step that one rank and many take alike. torchrun runs this file."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import asdict, replace

from paceline._core.arrays import ROUTED_EXPERTS, TokenArray, count
from paceline._core.runfolder.layout import RunFolder
from tests.support.agreement import TREE
from tests.support.learners import config_of, one_rank
from tests.support.samples import mixed_samples, random_samples, sample
from trainer.checkpoints import Checkpoints
from trainer.learner import Learner
from trainer.publishing import Publisher

# A ragged tree, a batch of one token, which leaves most experts idle, and an empty one.
RAGGED = [TREE, [sample([5, 6], [1])], [], random_samples(0), random_samples(1, count=3)]
MIXED = [mixed_samples(0), random_samples(1), mixed_samples(2)[:2]]
ONE_TOKEN = [[sample([5, 6], [1])]]
BY_SEQUENCE = {"name": "gspo", "clip_low": 0.9, "clip_high": 2.0, "kl": 0.1}
LORA = {"lora": {"rank": 2}}


class Case(NamedTuple):
    family: str
    ranks: int
    layout: dict
    settings: dict = {}  # noqa: RUF012
    batches: list = RAGGED


def layout(context=1, experts=1, replicas=1):
    return {"context_parallel": context, "expert_parallel": experts, "replicas": replicas}


CASES = {
    "dense, context": Case("qwen3", 2, layout(context=2)),
    "dense, more context than key heads": Case("qwen3", 4, layout(context=4), {"loss": BY_SEQUENCE}),
    "dense, context across replicas": Case("qwen3", 4, layout(context=2, replicas=4), {"recompute": True}),
    "dense, LoRA that one rank holds": Case("qwen3", 2, layout(context=2), {"lora": {"rank": 1}}),
    "dense, every objective": Case("qwen3", 4, layout(context=2), {"loss": {"kl": 0.1}}, MIXED),
    "MoE, experts": Case("glm4_moe", 2, layout(experts=2)),
    "MoE, context": Case("glm4_moe", 2, layout(context=2)),
    "MoE, experts that are also sharded": Case("glm4_moe", 4, layout(experts=2), {"max_grad_norm": 0.01}),
    "MoE, one token": Case("glm4_moe", 4, layout(context=4, experts=4), batches=ONE_TOKEN),
    "MoE, everything": Case(
        "glm4_moe", 4, layout(2, 2, 2), {"offload_activations": True, "cpu_offload": True}
    ),
    "MoE, LoRA": Case("glm4_moe", 4, layout(context=2, experts=2), LORA),
    "MoE, replay": Case("glm4_moe", 4, layout(context=2, experts=4), {"router_replay": True}),
    "MoE, experts that shard unevenly": Case("six_experts", 4, layout(experts=2)),
    "sinks, windows and biased experts": Case("gpt_oss", 2, layout(context=2, experts=2)),
    "hybrid, context": Case("qwen3_5", 2, layout(context=2), {"recompute": True}),
    "hybrid MoE, both": Case("qwen3_5_moe", 4, layout(context=2, experts=4)),
    "hybrid MoE, LoRA": Case("qwen3_5_moe", 2, layout(context=2, experts=2), LORA),
    "Mamba and experts": Case("nemotron_h", 2, layout(context=2, experts=2)),
    "no trees, experts": Case("glm_moe_dsa", 2, layout(experts=2), batches=[[each] for each in TREE]),
}


def with_routing(each):
    """Experts that follow from the token, so that samples agree on those that they share."""
    tokens = np.frombuffer(each.token_ids, np.int32)[: count(each.token_ids) - 1, None, None]
    experts = (tokens + np.arange(2)[:, None] + np.arange(2)) % 4
    return replace(each, arrays={ROUTED_EXPERTS: TokenArray.of(experts.astype(np.uint8))})


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def whole_state(learner):
    state = learner.state()
    return {
        name: (whole(each), whole(state["optimizer"][name]["exp_avg"]))
        for name, each in state["model"].items()
    }


def accumulate(learner, case):
    parallel = learner.policy.parallel
    batches = [list(map(with_routing, each)) for each in case.batches]
    batches += [[]] * (-len(batches) % parallel.groups + parallel.groups)  # and a round with no sample at all
    for batch in batches[parallel.group :: parallel.groups]:
        learner.accumulate(batch)


def first_step(case, config):
    """The learner, and the result and the gradients of a step, which it has yet to take."""
    learner = Learner(config, one_rank())
    if "lora" in case.settings:  # or half of the factors would have no gradient
        accumulate(learner, case)
        learner.step(1e-3)
    accumulate(learner, case)
    result = asdict(learner.finish_gradients()[0])
    result["held_out_loss"] = learner.cross_entropy(learner.balancer.last_rounds(case.batches[0]))
    result = {key: each for key, each in result.items() if each is not None}
    named = learner.policy.model.named_parameters()
    return learner, {
        "result": result,
        "gradients": {name: whole(x.grad) for name, x in named if x.grad is not None},
    }


def run(name, scratch):
    """Also publishes a whole version and a patch, and loads its checkpoint under another layout."""
    case, ranks = CASES[name], one_rank()
    config = config_of(scratch / case.family, scratch / name, deltas=True, **case.settings | case.layout)
    if ranks.is_first:
        RunFolder(config.run.dir).claim(config)
    learner, outcome = first_step(case, config)
    publisher = Publisher(learner.policy, config, ranks, lambda version: None)
    for version in (1, 2):
        accumulate(learner, case)
        publisher.publish(version, learner.step(1e-9))
        publisher.wait()
    checkpoints = Checkpoints(RunFolder(scratch / name), ranks, keep=1)
    checkpoints.save(learner.state(), 2)
    outcome["state"] = whole_state(learner)
    outcome["kept_tokens"] = [None] * ranks.count
    torch.distributed.all_gather_object(outcome["kept_tokens"], learner.policy.kept_tokens)
    other = layout(
        experts=1 if case.family in ("qwen3", "qwen3_5") else 3 - min(2, case.layout["expert_parallel"])
    )
    resumed = Learner(
        replace(config, trainer=replace(config.trainer, **other)), ranks, lambda x: checkpoints.load(x, 2)
    )
    outcome["resumed"] = whole_state(resumed)
    if ranks.is_first:
        torch.save(outcome, scratch / f"{name}.pt")


if __name__ == "__main__":
    for name, case in CASES.items():
        if case.ranks == one_rank().count and name in sys.argv[2:]:
            run(name, Path(sys.argv[1]))
    one_rank().barrier()
    torch.distributed.destroy_process_group()
