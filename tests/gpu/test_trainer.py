"""The trainer on the device."""

import random

import pytest
import torch

from paceline._core.models.logits import float32_logits
from paceline._core.runfolder.layout import RunFolder
from tests.gpu.comparing import BFLOAT16_ERROR, assert_plain_gradients, group, tokens, whole, with_loss_from
from tests.gpu.small_model import SHAPE, save_small_model
from tests.support.learners import learner_of, one_rank
from trainer.checkpoints import Checkpoints
from trainer.model import varlen

pytestmark = pytest.mark.gpu

# Every expert takes every token: with a choice, rounding would now and then change it.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
CASES = {
    "float32": ({}, {"dtype": "float32"}),
    "recomputed": ({}, {"recompute": True}),
    "offloaded": ({}, {"cpu_offload": True}),
    "activations offloaded": ({}, {"recompute": True, "offload_activations": True}),
    "sliding window": ({"kind": "mistral", "sliding_window": 5}, {}),
    "experts": ({"kind": "qwen3_moe"} | EXPERTS, {}),
    "soft cap": ({"kind": "gemma2", "attn_logit_softcapping": 2.0}, {}),
    "sinks": ({"kind": "gpt_oss", "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2}, {}),
    "no trees": ({"kind": "nemotron"}, {}),
}
# The kernels take heads of these sizes.
HYBRIDS = {
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]}
    | {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    },
    "nemotron_h": {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 8, "mamba_head_dim": 16}
    | {"ssm_state_size": 16, "n_groups": 1, "chunk_size": 64},
}


def uncompiled(folder, **settings):
    return learner_of(folder, **{"dtype": "bfloat16", "compile": False} | settings)


def test_logits_are_float32_and_take_no_copy_of_the_head(device):
    hidden, weight = (torch.randn(rows, 256, device=device).bfloat16() for rows in (3, 50_000))
    logits = float32_logits(hidden, weight, None)
    assert (logits - hidden.double() @ weight.double().T).abs().max() < 2e-3  # bfloat16 would give 0.25
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        float32_logits(hidden, weight, None)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < weight.nbytes


def test_a_gpu_gets_attention_without_masks(small_model, device, caplog):
    lay_out = uncompiled(small_model).policy._lay_out
    if device.type == "cuda":
        assert getattr(lay_out, "keywords", None) == {"uses_cudnn": True}, caplog.text
    else:
        assert lay_out is varlen.tree_layout


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_those_of_plain_transformers(tmp_path, case):
    changes, settings = CASES[case]
    folder = save_small_model(tmp_path, initializer_range=0.05, **changes)
    learner, samples = uncompiled(folder, **settings), group(0)
    for batch in [samples] if learner.policy.takes_trees else [[each] for each in samples]:
        learner.accumulate(batch)
    learner.accumulate([])
    assert_plain_gradients(learner, folder, samples, **{"error": 1e-3} if case == "float32" else {})


def test_loras_gradients_for_experts_are_those_of_float32_and_zero_for_idle_ones(tmp_path):
    folder = save_small_model(tmp_path / "all", initializer_range=0.05, kind="qwen3_moe", **EXPERTS)
    found = []
    for dtype in ("bfloat16", "float32"):
        learner = uncompiled(folder, dtype=dtype, lora={"rank": 4})
        learner.accumulate(group(0))
        found.append(
            [whole(each.grad) for name, each in learner.policy.named_parameters() if "lora_B" in name]
        )
    assert all(
        (ours - exact).norm() < BFLOAT16_ERROR * exact.norm() for ours, exact in zip(*found, strict=True)
    )

    sparse = EXPERTS | {"num_experts": 8, "num_experts_per_tok": 1}
    learner = uncompiled(save_small_model(tmp_path / "one", kind="qwen3_moe", **sparse), lora={"rank": 4})
    learner.accumulate([with_loss_from(1, [5, 6])])
    gradient = whole(learner.policy.model.model.layers[0].mlp.experts.lora_B.default.weight.grad)
    assert gradient.unflatten(1, (4, 8)).abs().sum((0, 1)).count_nonzero() == 1


@pytest.mark.timeout(900)
def test_so_are_compiled_ones_for_any_shape_of_batch(small_model, device, monkeypatch):
    monkeypatch.setattr("trainer.model.head._CHUNK_LOGITS", SHAPE["vocab_size"] * 200)
    learner = learner_of(small_model, dtype="bfloat16", compile=True, recompute=True)
    length = varlen._LONG_SEQUENCE + 100 if device.type == "cuda" else 450
    long_sequence = [with_loss_from(1, tokens(random.Random(0), length))]
    in_sections = group(1, prompt_length=300, size=16)
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for batch in (group(0), long_sequence, in_sections):
        learner.accumulate(batch)
        assert_plain_gradients(learner, small_model, batch)
    assert 3 < torch._dynamo.utils.counters["stats"]["unique_graphs"] - before < 16


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrids_branches_start_from_the_prompts_states(tmp_path, kind, caplog):
    """With the `kernels` extra if it is installed, and compiled if that is the device's default."""
    folder = save_small_model(tmp_path, kind=kind, initializer_range=0.05, **HYBRIDS[kind])
    learner, samples = learner_of(folder, dtype="bfloat16", recompute=True), group(0, prompt_length=400)
    assert learner.policy.takes_trees, caplog.text
    assert set(learner.policy.fast_path.mixers.continues.values()) == {True}, caplog.text
    learner.accumulate(samples)
    assert_plain_gradients(learner, folder, samples)


def test_experts_without_tokens_get_no_gradient(tmp_path):
    experts = EXPERTS | {"num_experts": 16, "num_experts_per_tok": 2}
    learner = uncompiled(save_small_model(tmp_path, kind="qwen3_moe", **experts))
    learner.accumulate(group(0))  # so that freed memory is not all zeros
    learner.policy.model.zero_grad()
    learner.accumulate([with_loss_from(1, [5, 6])])
    stacked = [whole(each.grad) for each in learner.policy.model.parameters() if each.ndim == 3]
    assert [int(each.flatten(1).any(1).sum()) for each in stacked] == [2, 2, 2, 2]


@pytest.mark.parametrize("cpu_offload", [False, True], ids=["on the device", "offloaded"])
def test_a_checkpoint_brings_back_weights_and_optimizer(small_model, tmp_path, cpu_offload):
    trained, fresh = (uncompiled(small_model, cpu_offload=cpu_offload) for _ in range(2))
    trained.accumulate(group(0))
    assert trained.step(0.01).changed_weights
    checkpoints = Checkpoints(RunFolder(tmp_path), one_rank(), keep=1)
    checkpoints.save_in_background(trained.state(), 1)
    checkpoints.wait()
    checkpoints.load(fresh.state(), 1)
    saved, loaded = (torch.utils._pytree.tree_map(whole, each.state()) for each in (trained, fresh))
    torch.testing.assert_close(loaded, saved, atol=0, rtol=0)
