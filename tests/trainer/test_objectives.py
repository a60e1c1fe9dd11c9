"""Demonstrations, teachers and per-token advantages in the learner, against plain transformers."""

import pytest
import torch
import transformers
from msgspec.structs import replace

from orchestrator.runner.demonstrations import demonstration
from orchestrator.runner.samples import samples_of
from paceline import Env, Task
from paceline._core.arrays import count, floats, pack_floats
from paceline._core.config.losses import PRESETS
from renderer import Renderer
from tests.renderer.dialogues import answer, user
from tests.support.formulas import sample_logprobs
from tests.support.learners import gradients_of, learner_of
from tests.support.models import plain_model
from tests.support.samples import mixed_samples, random_samples

CONVERSATIONS = [
    [user("the tide"), answer("is high")],
    [user("the tide"), answer("is at 12"), user("the port"), answer("the port is high")],
    [{"role": "system", "content": "name"}, user("12"), answer("tool")],
]


def labelled(tokenizer, messages):
    """As a plain loop does it: the template's ids, with a label from each reply's start through its stop."""

    def ids(history, **options):
        return tokenizer.apply_chat_template(history, return_dict=False, **options)

    whole, labels = ids(messages), [-100] * len(ids(messages))
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(ids(messages[:index], add_generation_prompt=True))
            end = whole.index(tokenizer.eos_token_id, start) + 1
            labels[start:end] = whole[start:end]
    return torch.tensor([whole]), torch.tensor([labels])


def at_temperature_1(sample):
    return replace(sample, temperatures=pack_floats([1] * count(sample.loss_positions)))


@pytest.mark.parametrize("loss", [name for name in PRESETS if "normalize" not in PRESETS[name]])
def test_sft_has_the_loss_and_gradients_of_a_plain_loop(tiny_model, loss):
    learner, renderer = learner_of(tiny_model, loss={"name": loss, "kl": 0.1}), Renderer.load(tiny_model)
    records = [demonstration(Task("t", each), Env(), renderer, 512) for each in CONVERSATIONS]
    samples = [sample for record in records for sample in samples_of(record)]
    learner.accumulate(samples)
    result = learner.finish_gradients()[0]

    model, tokenizer = plain_model(tiny_model), transformers.AutoTokenizer.from_pretrained(tiny_model)
    rows = [labelled(tokenizer, each) for each in CONVERSATIONS]
    tokens = sum(int((labels != -100).sum()) for _, labels in rows)
    expected = sum(model(ids, labels=labels, num_items_in_batch=tokens).loss for ids, labels in rows)
    expected.backward()
    assert (result.loss_tokens, result.mismatch) == (tokens, 0)
    held_out = learner.cross_entropy(learner.balancer.last_rounds(samples))
    assert [result.loss, result.sft_loss, held_out] == pytest.approx([expected.item()] * 3, abs=1e-5)
    torch.testing.assert_close(gradients_of(learner.policy.model), gradients_of(model), atol=1e-5, rtol=1e-4)


def test_all_objectives_mix_in_one_step(tiny_model):
    learner, model, samples = learner_of(tiny_model), plain_model(tiny_model), mixed_samples(3)
    learner.accumulate(samples[:7])
    learner.accumulate(samples[7:])
    result = learner.finish_gradients()[0]

    losses, gaps = [], []
    for each in samples:
        logp, arrays = sample_logprobs(model, each), each.loss_arrays
        advantage = torch.tensor(floats(arrays["advantages"])) if "advantages" in arrays else each.advantage
        if "teacher_logprobs" in arrays:
            untempered = sample_logprobs(model, at_temperature_1(each)).detach()
            gaps.append(untempered - torch.tensor(floats(arrays["teacher_logprobs"])))
            advantage = advantage - 0.5 * gaps[-1]
        ratio = (logp.detach() - torch.tensor(floats(each.logprobs))).exp().clamp(max=2)
        losses.append(-logp if "supervised" in arrays else -ratio * advantage * logp)
    expected = torch.cat(losses).mean()
    expected.backward()
    assert [result.loss, result.teacher_kl] == pytest.approx(
        [expected.item(), torch.cat(gaps).mean().item()], rel=1e-4
    )
    torch.testing.assert_close(gradients_of(learner.policy.model), gradients_of(model), atol=5e-5, rtol=1e-3)


def test_a_users_loss_gets_every_array_in_every_micro_batch(tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def loss(tokens):\n"
        "    chosen = tokens.arrays['supervised'] + tokens.arrays['teacher_weights']\n"
        "    return chosen + tokens.arrays['teacher_logprobs'] + 0 * tokens.logprobs\n"
    )
    learner, samples = learner_of(tiny_model, loss={"name": f"{tmp_path}/mine.py:loss"}), mixed_samples(0)
    learner.accumulate(samples)
    learner.accumulate(random_samples(0))
    result = learner.finish_gradients()[0]
    given = [
        floats(data).sum()
        for each in samples
        for name, data in each.loss_arrays.items()
        if name != "advantages"
    ]
    assert result.loss * result.loss_tokens == pytest.approx(sum(given), rel=1e-5)
