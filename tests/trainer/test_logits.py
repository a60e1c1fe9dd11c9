"""In bfloat16, logits are still float32: in the trainer, by both its paths, and in the engine's model."""

import pytest
import torch

from paceline._core.models import logits as logits_module
from paceline._core.models.loading import load_model
from paceline._core.models.logits import float32_logits
from paceline._core.models.trees.attention import tree_logits
from paceline._core.models.trees.blocks import tree_layout
from paceline._core.models.trees.fast_path import choose_path
from tests.support.learners import learner_of
from tests.support.models import save_tiny_model
from trainer.packing import pack, whole_sequence

CPU = torch.device("cpu")
PACKED = pack([whole_sequence(list(range(40, 60)))], CPU)


def head_inputs(model):
    """A list that each pass adds its last hidden states and the head's weights to, in float64."""
    seen, head = [], model.get_output_embeddings()
    model.base_model.register_forward_hook(
        lambda module, args, output: seen.extend([output[0][0].double(), head.weight.double()])
    )
    return seen


def test_logits_and_gradients_agree_with_float64(monkeypatch):
    monkeypatch.setattr(logits_module, "_CPU_BLOCK_ROWS", 30)
    torch.manual_seed(0)
    ours = [torch.randn(shape).bfloat16().requires_grad_() for shape in ((2, 5, 64), (100, 64), (100,))]
    exact = [each.detach().double().requires_grad_() for each in ours]
    logits, expected = float32_logits(*ours), torch.nn.functional.linear(*exact)
    assert logits.dtype == torch.float32
    assert (logits - expected).abs().max() < 1e-4 < 0.03 < (logits.bfloat16() - expected).abs().max()
    for each in (logits, expected):
        each.log_softmax(-1)[..., 0].sum().backward()
    for one, other in zip(ours, exact, strict=True):
        assert (one.grad - other.grad).norm() < 0.01 * other.grad.norm()


def test_a_pass_with_no_rows_gives_no_logits():
    assert float32_logits(torch.ones(1, 0, 8).bfloat16(), torch.ones(5, 8).bfloat16(), None).shape == (
        1,
        0,
        5,
    )


@pytest.mark.parametrize(("kind", "scaling"), [("llama", 1.0), ("granite", 0.3)])
def test_the_trainer_does_not_round_them(tmp_path, monkeypatch, kind, scaling):
    monkeypatch.setattr("trainer.model.head._CHUNK_LOGITS", 320 * 8)
    policy = learner_of(save_tiny_model(tmp_path, kind=kind, logits_scaling=scaling), dtype="bfloat16").policy
    assert policy._has_plain_head == (kind == "llama")
    seen = head_inputs(policy.model)
    logprobs, _ = policy.score(PACKED)
    hidden, weight = seen
    expected = (hidden @ weight.T / scaling).log_softmax(-1)[PACKED.reads.logit_of, PACKED.reads.targets]
    assert (logprobs - expected).abs().max() < 2e-5


@torch.inference_mode()
def test_nor_does_the_engines_model(tiny_model):
    model = load_model(tiny_model, torch.bfloat16)
    choose_path(model, CPU)
    seen = head_inputs(model)
    logits = tree_logits(
        model, PACKED.token_ids, tree_layout(PACKED.runs, CPU), torch.from_numpy(PACKED.reads.rows)
    )
    hidden, weight = seen
    assert (logits - hidden @ weight.T).abs().max() < 2e-5
