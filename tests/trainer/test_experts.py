"""Experts without tokens, under a scripted `grouped_mm` that leaves garbage there, and replayed experts."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from paceline._core.arrays import ROUTED_EXPERTS, TokenArray
from tests.support.families import LATENT
from tests.support.learners import gradients_of, learner_of
from tests.support.models import save_tiny_model
from tests.support.samples import sample
from trainer.parallel.layout import local

EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def plant_kernel(monkeypatch, garbage):
    real = torch.nn.functional.grouped_mm

    def scripted(rows, weights, *, offs):
        is_idle = offs.diff(prepend=offs.new_zeros(1)) == 0
        if weights.requires_grad:
            weights.register_hook(lambda gradient: gradient.masked_fill(is_idle[:, None, None], garbage))
        return real(rows, weights, offs=offs)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", scripted)


def gradients(folder, **settings):
    """Of two short passes that choose different experts, and a filler pass."""
    learner = learner_of(folder, **settings)
    for batch in ([sample([5, 6], [1])], [], [sample([7, 8, 9], [1, 2])]):
        learner.accumulate(batch)
    return {name: local(each) for name, each in gradients_of(learner.policy.model).items()}


@pytest.mark.parametrize("garbage", [3.0, torch.nan])
@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16", "recompute": True}], ids=["plain", "FSDP"])
def test_their_gradient_is_zero_and_no_other_changes(tmp_path, monkeypatch, garbage, settings):
    folder = save_tiny_model(tmp_path, kind="qwen3_moe", **EXPERTS)
    with monkeypatch.context() as unguarded:
        unguarded.setattr("trainer.model.policy.guard_idle_experts", lambda model: None)
        expected = gradients(folder, **settings)
        plant_kernel(monkeypatch, garbage)
        spoiled = gradients(folder, **settings)
    name = "model.layers.0.mlp.experts.down_proj"
    is_idle = ~expected[name].flatten(1).any(1)
    assert 10 <= is_idle.sum() < 16 and spoiled[name][is_idle].all()
    torch.testing.assert_close(gradients(folder, **settings), expected, atol=0, rtol=0)


def test_replay_weighs_an_expert_of_a_group_that_the_router_passed_over(tmp_path):
    groups = {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 1, "n_routed_experts": 8}
    sizes = LATENT | {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 0}
    learner = learner_of(save_tiny_model(tmp_path, kind="deepseek_v2", **groups | sizes), router_replay=True)
    weights, routing = [], TokenArray.of(np.tile(np.uint8([0, 1]), (8, 2, 1)))
    learner.policy.model.model.layers[0].mlp.experts.register_forward_pre_hook(
        lambda _, x: weights.append(x[2])
    )
    learner.accumulate([replace(sample(list(range(9)), [8]), arrays={ROUTED_EXPERTS: routing})])
    assert learner.finish_gradients()[0].rerouted_share > 0.5 and (weights[0] > 0).all()
