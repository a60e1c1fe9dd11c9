import pytest
import torch

from paceline.config.schema import LossConfig
from paceline.models.loading import load_model
from paceline.role import Fatal
from tests.support.models import plain_model, save_tiny_model
from tests.support.samples import random_samples, sample, unpacked_loss
from trainer.loss import policy_loss, token_logprobs
from trainer.packing import pack, packed_size, split
from trainer.rounds import last_rounds

CPU = torch.device("cpu")
ARCHITECTURES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt2": {},
}


def assert_same_as_unpacked(folder, samples):
    ours, plain = load_model(folder, torch.float32), plain_model(folder)
    packed = pack(samples, CPU)
    sums = policy_loss(token_logprobs(ours, packed), packed.sampler_logprobs, packed.advantages, LossConfig())
    loss, expected = sums.loss / len(packed.targets), unpacked_loss(plain, samples)
    torch.testing.assert_close(loss, expected, atol=1e-5, rtol=1e-4)
    loss.backward()
    expected.backward()
    gradients = [{name: each.grad for name, each in model.named_parameters()} for model in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_packed_tree_has_the_loss_and_gradients_of_unpacked_samples(tmp_path, kind):
    folder = save_tiny_model(tmp_path, kind=kind, **ARCHITECTURES[kind])
    for seed in range(3):
        assert_same_as_unpacked(folder, random_samples(seed))


def test_so_has_one_that_spans_many_attention_blocks(tiny_model):
    assert_same_as_unpacked(tiny_model, random_samples(1, count=8, longest=900))


def test_shared_tokens_are_computed_once_and_logits_only_for_loss():
    prompt = list(range(30))
    packed = pack([sample([*prompt, 40 + n, 50, 51], [30, 31, 32]) for n in range(4)], CPU)
    assert (len(packed.token_ids), len(packed.logit_rows), len(packed.targets)) == (30 + 4 * 2, 1 + 4 * 2, 12)


@pytest.mark.parametrize("seed", range(20))
def test_micro_batches_keep_every_sample_and_the_limit(seed):
    samples = random_samples(seed, count=30)
    limit = max(packed_size([each]) for each in samples) + seed
    rounds = last_rounds(samples, 3, limit)
    assert all(len(each) == 3 for each in rounds)
    for batches in (split(samples, limit), [batch for each in rounds for batch in each]):
        assert sorted(id(each) for batch in batches for each in batch) == sorted(map(id, samples))
        assert all(packed_size(batch) <= limit for batch in batches)


def test_a_token_far_off_policy_keeps_a_bounded_gradient():
    logprobs = torch.tensor([-1.0, -1.0, -1.0], requires_grad=True)
    sums = policy_loss(logprobs, torch.tensor([-9999.0, -1.0, -0.0]), torch.ones(3), LossConfig(max_ratio=2))
    sums.loss.backward()
    assert logprobs.grad.tolist() == pytest.approx([-2, -1, -0.36788], abs=1e-5)
    assert sums.capped == 1 and sums.mismatch.isfinite()


def test_a_model_that_trees_would_get_wrong_is_refused(tmp_path):
    folder = save_tiny_model(tmp_path, kind="mamba")
    with pytest.raises(Fatal, match="mamba models are not supported"):
        load_model(folder, torch.float32)
