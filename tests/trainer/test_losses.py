import msgspec
import pytest
import torch

from paceline._core.config.losses import PRESETS
from paceline._core.config.schema import LossConfig, TrainerConfig
from paceline._core.errors import FatalError
from tests.support.formulas import sample_logprobs, sequence_losses, step_loss
from tests.support.learners import gradients_of, learner_of
from tests.support.models import plain_model
from tests.support.samples import random_samples, sample
from trainer.learning_rate import learning_rate
from trainer.loss import Tokens, token_loss

VARIANTS = [
    *({"name": name} for name in PRESETS),
    {"name": "cispo", "min_ratio": 0.8, "max_ratio": 5.0},
    {"name": "dapo", "dual_clip": 1.5},
    {"name": "truncated_is", "ratio_of": "sequence"},
    {"name": "masked_is", "ratio_of": "sequence"},
]


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_each_loss_and_its_gradient_follow_the_formula(settings):
    torch.manual_seed(0)
    logp = (-torch.rand(40, 4) * 2).requires_grad_()
    log_mu, advantages = (logp.detach() + torch.randn(40, 4) * 0.7).clamp(max=0), torch.randn(40)
    sequences = torch.arange(40).repeat_interleave(4)
    tokens = Tokens(logp.flatten(), log_mu.flatten(), advantages[sequences], sequences)
    ours, clipped = token_loss(LossConfig(**settings))(tokens)
    rows = zip(logp, log_mu, advantages.tolist(), strict=True)
    expected = torch.stack([term for row in rows for term in sequence_losses(*row, **settings)])
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), logp) for each in (ours, expected)))
    assert 0 < clipped.sum() < len(clipped)


@pytest.mark.parametrize("name", PRESETS)
def test_a_token_far_off_policy_keeps_a_finite_gradient(name):
    logprobs = torch.tensor([-1.0, -1.0, -200.0], requires_grad=True)
    tokens = Tokens(
        logprobs, torch.tensor([-9999.0, -100.0, 0.0]), torch.tensor([1.0, -1, 1]), torch.arange(3)
    )
    token_loss(LossConfig(name=name))(tokens)[0].sum().backward()
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize("name", PRESETS)
def test_a_whole_step_is_normalised_as_its_loss_says_and_held_to_the_reference(tiny_model, name):
    learner, samples = learner_of(tiny_model, loss={"name": name, "kl": 0.04}), random_samples(2)
    reference, model = plain_model(tiny_model), plain_model(tiny_model)
    with torch.no_grad():
        for each in (model, learner.policy.model):
            each.model.norm.weight.mul_(1.1)
    learner.accumulate(samples[:5])
    learner.accumulate(samples[5:])
    result, expected = learner.finish_gradients()[0], step_loss(model, samples, name, 0.04, reference)
    expected.backward()
    assert result.loss == pytest.approx(expected.item(), rel=1e-4) and result.reference_kl > 0
    torch.testing.assert_close(gradients_of(learner.policy.model), gradients_of(model), atol=2e-5, rtol=1e-3)


def test_an_episode_in_two_branches_counts_as_one_sequence(tiny_model):
    tokens, losses = list(range(20, 32)), []
    halves = [
        msgspec.structs.replace(sample(tokens, part), episode_tokens=6) for part in ([1, 2], [6, 7, 8, 9])
    ]
    for episode in ([sample(tokens, [1, 2, 6, 7, 8, 9])], halves):
        learner = learner_of(tiny_model, loss={"name": "grpo"})
        learner.accumulate([*episode, sample([4, 5], [1], advantage=-1.0)])
        losses.append(learner.step(0.0).loss)
    assert losses[0] == pytest.approx(losses[1])


def test_a_step_reports_entropy_and_throughput(tiny_model):
    learner, tokens = learner_of(tiny_model), [4, 5, 6]
    learner.accumulate([sample(tokens, [1, 2], temperatures=[0.6, 0.6])] * 2)
    result = learner.step(0.0)
    logits = plain_model(tiny_model)(torch.tensor([tokens])).logits[0, :2] / 0.6
    assert result.entropy == pytest.approx(
        torch.distributions.Categorical(logits=logits).entropy().mean().item()
    )
    assert (result.sample_tokens, result.computed_tokens) == (6, 2)
    assert result.tokens_per_s == 6 / result.train_s and result.memory_gib > 0


def test_a_users_loss_gets_the_tokens_and_its_arguments(tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def plain(tokens, size):\n    return -size * tokens.advantages * tokens.logprobs\n"
        "def summed(tokens):\n    return tokens.logprobs.sum()\n"
    )
    learner, one = (
        learner_of(tiny_model, loss={"name": f"{tmp_path}/mine.py:plain", "args": {"size": 3}}),
        sample([4, 5, 6], [1, 2]),
    )
    learner.accumulate([one])
    assert learner.step(0.0).loss == pytest.approx(
        -3 * sample_logprobs(plain_model(tiny_model), one).mean().item()
    )
    with pytest.raises(FatalError, match="one loss per token"):
        learner_of(tiny_model, loss={"name": f"{tmp_path}/mine.py:summed"}).accumulate([one])


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"warmup_steps": 2, "decay": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup_steps": 4, "decay": "cosine", "final_share": 0.2}, [0.25, 0.5, 0.75, 1, 1, 0.6]),
    ],
)
def test_learning_rate_schedules(schedule, expected):
    config = msgspec.convert({"lr": 1.0, "schedule": schedule}, TrainerConfig)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx(expected)


@pytest.mark.parametrize("max_grad_norm", [1e9, 0.01])
def test_the_optimizer_gets_the_divided_and_clipped_gradients(tiny_model, max_grad_norm):
    learner, model = (
        learner_of(tiny_model, loss={"name": "grpo"}, max_grad_norm=max_grad_norm),
        plain_model(tiny_model),
    )
    plain = torch.optim.AdamW(model.parameters(), 0.0)
    for samples in (random_samples(0), random_samples(1, count=3)):
        learner.accumulate(samples)
        learner.step(0.0)
        plain.zero_grad()
        step_loss(model, samples, "grpo").backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        plain.step()
    # The moments, since Adam's update would hide a wrong scale.
    for name, weight in model.named_parameters():
        for moment in ("exp_avg", "exp_avg_sq"):
            expected, found = plain.state[weight][moment], learner.state()["optimizer"][name][moment]
            assert (found - expected).norm() <= 1e-3 * expected.norm()
