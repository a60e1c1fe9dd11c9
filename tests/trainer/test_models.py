"""Each model family, through the real learner and publisher, against plain transformers."""

from concurrent.futures import CancelledError

import pytest
import torch

from inference.engine.weights import LiveWeights
from orchestrator.cli.export import export_weights
from paceline._core.errors import FatalError
from paceline._core.models.checkpoint.files import mapped_tensors
from paceline._core.models.loading import load_model
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import StepResult, newest_version
from tests.support.formulas import sample_logprobs, step_loss
from tests.support.learners import config_of, gradients_of, learner_of, one_rank
from tests.support.models import plain_model, save_tiny_model
from tests.support.requests import PROMPT, ask, assert_exact
from tests.support.samples import random_samples
from tests.support.workers import embedded_worker
from trainer.packing import split
from trainer.publishing import Publisher

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
TREES = {
    "llama": {"sliding_window": 5},  # which it ignores
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 5,
        "global_head_dim": 64,
        "vocab_size_per_layer_input": 320,
        "hidden_size_per_layer_input": 8,
    },
    "phimoe": {"sliding_window": 5, "num_local_experts": 3},
    "qwen2_moe": EXPERTS
    | {
        "num_experts": 4,
        "use_sliding_window": True,
        "sliding_window": 5,
        "shared_expert_intermediate_size": 16,
    },
    "granite": {"logits_scaling": 4.0},
    "gpt2": {},
    "bert": {"is_decoder": True},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 5,
        "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0],
        "vocab_size_per_layer_input": 320,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 4,
    },
    "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gemma2": {"attn_logit_softcapping": 2.0, "sliding_window": 5},
}
FLAT = {"nemotron": {}, "bloom": {}}
FAMILIES = TREES | FLAT


def accumulate(learner, samples):
    for batch, _, _ in split(samples, learner.policy.budget):
        learner.accumulate(batch)


def assert_same_as_unpacked(folder, samples, **settings):
    learner, plain = learner_of(folder, **settings), plain_model(folder)
    accumulate(learner, samples)
    expected = step_loss(plain, samples)
    expected.backward()
    assert learner.finish_gradients()[0].loss == pytest.approx(expected.item(), abs=1e-5, rel=1e-4)
    tolerance = 1e-4 * max(each.abs().max() for each in gradients_of(plain).values())
    torch.testing.assert_close(
        gradients_of(learner.policy.model), gradients_of(plain), atol=tolerance, rtol=1e-3
    )
    return learner


def train_and_publish(folder, run_dir, **settings):
    learner = learner_of(folder, **settings)
    publisher = Publisher(
        learner.policy, config_of(folder, run_dir, **settings), one_rank(), lambda version: None
    )
    for version in (1, 2):
        accumulate(learner, random_samples(version))
        publisher.publish(version, learner.step(0.01))
        publisher.wait()
    return learner


@torch.no_grad()
def assert_same_logprobs(learner, model):
    (one,) = random_samples(5, count=1)
    torch.testing.assert_close(
        learner.policy.logprobs([one]).cpu(), sample_logprobs(model, one), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_packed_batch_has_the_loss_and_gradients_of_unpacked_samples(tmp_path, kind, caplog):
    folder = save_tiny_model(tmp_path, kind=kind, **FAMILIES[kind])
    for seed in range(2):
        learner = assert_same_as_unpacked(folder, random_samples(seed), recompute=bool(seed))
    assert learner.policy.takes_trees == (kind in TREES) == ("would be wrong" not in caplog.text)


@pytest.mark.parametrize("kind", ["gemma3n_text", "gemma4_text"])
def test_so_has_one_whose_layers_share_keys_across_sharded_and_recomputed_layers(tmp_path, kind):
    folder = save_tiny_model(tmp_path, kind=kind, **TREES[kind])
    assert_same_as_unpacked(folder, random_samples(0), recompute=True, cpu_offload=True)


def test_so_has_one_that_spans_many_attention_blocks_and_chunks_of_the_head(tiny_model, monkeypatch):
    monkeypatch.setattr("trainer.model.head._CHUNK_LOGITS", 320 * 100)
    assert_same_as_unpacked(tiny_model, random_samples(1, count=8, longest=900))


@pytest.mark.parametrize("kind", FAMILIES)
def test_it_round_trips_through_training_publishing_and_export(tmp_path, kind):
    base = save_tiny_model(tmp_path / "base", kind=kind, **FAMILIES[kind])
    learner = train_and_publish(base, tmp_path / "run")
    export_weights(RunFolder(tmp_path / "run"), tmp_path / "out")
    before, after = mapped_tensors(base), mapped_tensors(tmp_path / "out")
    assert before.keys() == after.keys() and not all(
        torch.equal(before[name], after[name]) for name in before
    )
    assert_same_logprobs(learner, plain_model(tmp_path / "out"))
    served = load_model(base, torch.float32)
    LiveWeights(served).load(str(tmp_path / "out"))
    torch.testing.assert_close(
        served.state_dict(), plain_model(tmp_path / "out").state_dict(), atol=0, rtol=0
    )


@pytest.mark.parametrize("kind", [*FLAT, "gemma2", "gemma3n_text"])
async def test_the_engine_samples_exactly_from_an_unusual_model(tmp_path, kind):
    folder = save_tiny_model(tmp_path, kind=kind, **FAMILIES[kind])
    async with embedded_worker(folder, cache_tokens=None) as (client, _):
        assert_exact({"default": plain_model(folder)}, PROMPT, await ask(client, temperature=0.6), 0.6)


def test_non_finite_weights_are_never_published(tmp_path):
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=False)
    learner = learner_of(base)
    learner.policy.model.get_input_embeddings().weight.data[0, 0] = torch.inf  # a token that the probe lacks
    publisher = Publisher(learner.policy, config_of(base, tmp_path), one_rank(), lambda version: None)
    publisher.publish(1, StepResult(loss_tokens=1))
    with pytest.raises(FatalError, match=r"embed_tokens\.weight non-finite"):
        publisher.wait()
    assert newest_version(RunFolder(tmp_path)) == 0


def test_finite_weights_with_a_non_finite_output_are_never_published(tmp_path, tiny_model):
    learner = learner_of(tiny_model)
    learner.policy.model.model.norm.weight.data[0] = 3e38
    publisher = Publisher(learner.policy, config_of(tiny_model, tmp_path), one_rank(), lambda version: None)
    with pytest.raises(FatalError, match="output non-finite"):
        publisher.publish(1, StepResult(loss_tokens=1))
    with pytest.raises(CancelledError):
        publisher.wait()
    assert newest_version(RunFolder(tmp_path)) == 0


def test_in_bfloat16_a_routers_bias_is_published_unrounded(tmp_path):
    base = save_tiny_model(tmp_path / "base", kind="glm4_moe", **TREES["glm4_moe"])
    learner, name = learner_of(base, dtype="bfloat16"), "model.layers.1.mlp.gate.e_score_correction_bias"
    bias = learner.policy.model.get_buffer(name).copy_(torch.tensor([20.01, 20.05, 19.97, 20.03]))
    publisher = Publisher(learner.policy, config_of(base, tmp_path), one_rank(), lambda version: None)
    publisher.publish(1, StepResult(loss_tokens=1))
    publisher.wait()
    published = mapped_tensors(RunFolder(tmp_path).version(1))
    assert torch.equal(published[name], bias) and published["model.norm.weight"].dtype == torch.bfloat16
