"""How far the real trainer and the embedded engine are from plain transformers, on any checkpoint."""

import asyncio
import random
from typing import NamedTuple

import torch
from msgspec.structs import replace

from paceline._core.runfolder.layout import RunFolder
from tests.support.formulas import sample_logprobs, step_loss
from tests.support.learners import config_of
from tests.support.models import VOCABULARY, plain_logprobs
from tests.support.requests import ask
from tests.support.samples import sample
from tests.support.workers import embedded_worker
from trainer.learner import Learner
from trainer.packing import split
from trainer.publishing import Publisher

LOGPROB_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 1e-4
MAX_LENGTH, LEARNING_RATE = 128, 0.01


def _ragged_tree():
    """Two prompts. Replies fork at once and later, one is another's prefix, and one is of a single token."""
    rng = random.Random(0)
    prompt, other, stem, long, short, tail = (rng.sample(range(3, 256), n) for n in (21, 2, 9, 50, 1, 7))
    tail[3] = VOCABULARY - 4  # in a wrapper this stands for an image, yet a model may sample it
    replies = [(prompt, each) for each in (stem, stem + long, stem[:5] + tail, short)] + [
        (other, tail + stem)
    ]
    return [
        sample(start + reply, list(range(len(start), len(start + reply))), rng.uniform(-1, 1))
        for start, reply in replies
    ]


TREE = _ragged_tree()


class Step(NamedTuple):
    is_fast: bool
    logprobs: list  # of each sample of TREE, under the base model
    gradients: dict


def take_step(folder, run_dir, ranks, **settings):
    """Trains one step on TREE, and publishes it as version 1. Every rank must call it."""
    config = config_of(folder, run_dir, **settings)
    config = replace(config, model=replace(config.model, max_length=MAX_LENGTH))
    learner = Learner(config, ranks)
    logprobs = [learner.policy.logprobs([each]) for each in TREE]
    batches = [each.samples for each in split(TREE[ranks.rank :: ranks.count], learner.policy.budget)]
    rounds = torch.tensor(len(batches))
    torch.distributed.all_reduce(rounds, torch.distributed.ReduceOp.MAX)
    for batch in batches + [[]] * (rounds.item() - len(batches)):
        learner.accumulate(batch)
    publisher = Publisher(learner.policy, config, ranks, lambda version: None)
    publisher.publish(1, learner.step(LEARNING_RATE))
    publisher.wait()
    # After one step, Adam's first moment is a fixed share of the gradient that it was given.
    share = 1 - config.trainer.betas[0]
    gradients = {name: _whole(each["exp_avg"]) / share for name, each in learner.state()["optimizer"].items()}
    return Step(learner.policy.takes_trees, logprobs, gradients)


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@torch.no_grad()
def logprob_gap(step, plain):
    return _largest(
        ours - sample_logprobs(plain, each) for ours, each in zip(step.logprobs, TREE, strict=True)
    )


def gradient_gap(step, plain):
    """The worst tensor's gap and its name.

    A gap is relative to the tensor's own largest gradient, so that a small tensor such as a sink counts.
    The least divisor is a tenth of the model's largest, since rounding errors do not shrink with a gradient.
    """
    plain.zero_grad()
    step_loss(plain, TREE).backward()
    expected = {name: each.grad for name, each in plain.named_parameters() if each.grad is not None}
    floor, gaps = _largest(expected.values()) / 10, []
    for name in expected.keys() | step.gradients.keys():
        ours, theirs = (each.get(name, torch.zeros(1)) for each in (step.gradients, expected))
        gaps.append((_largest([ours - theirs]) / max(_largest([theirs]), floor), name))
    return max(gaps)


def not_updated(plain, trained):
    """The tensors of `trained` that are not one step from `plain`. Call `gradient_gap` first.

    Adam's first step moves each weight by the learning rate, unless its gradient is near zero.
    """
    after, names = trained.state_dict(), []
    for name, before in plain.state_dict(keep_vars=True).items():
        if before.grad is None:
            is_right = torch.equal(after[name], before)
        else:
            gap = after[name] - (before - LEARNING_RATE * before.grad.sign())
            is_right = _largest([gap[before.grad.abs() > 1e-4]]) < LEARNING_RATE / 100
        if not is_right:
            names.append(name)
    return names


async def engine_gaps(folder, plain, run_dir, trained):
    """Of sampled logprobs: under the base model, and then after loading version 1, which `trained` is."""
    async with embedded_worker(folder, MAX_LENGTH, cache_tokens=1024) as (client, _):
        before = await _sampling_gap(client, plain, "base")
        await client.load_weights(RunFolder(run_dir).version(1))
        return before, await _sampling_gap(client, trained, "trained", max_tokens=3)


async def _sampling_gap(client, plain, salt, max_tokens=10):
    """A group, beside a prompt that forks from theirs. Then a second turn."""
    prompt = random.Random(1).sample(range(3, 256), 21)

    async def gap(prompt, seed, max_tokens):
        (choice,) = (await ask(client, prompt, salt, seed=seed, max_tokens=max_tokens)).choices
        with torch.no_grad():
            expected = plain_logprobs(plain, prompt, choice.token_ids)
        return torch.tensor([each.logprob for each in choice.logprobs.content]) - expected, choice.token_ids

    turns = await asyncio.gather(gap(prompt, 0, max_tokens), gap(prompt, 1, 3), gap([*prompt[:5], 9], 2, 3))
    turns.append(await gap([*prompt, *turns[0][1], 7, 8], 3, 2))
    return _largest(each for each, _ in turns)


def _largest(tensors):
    return max((each.abs().nan_to_num(torch.inf).max().item() for each in tensors if each.numel()), default=0)
