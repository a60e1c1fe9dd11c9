"""What the embedded engine promises beyond the protocol."""

import asyncio
import random
import threading
import time

import pytest
import torch

from inference.client import WorkerUnavailable
from inference.engine.sampling import sample
from inference.engine.sequence import Sequence
from inference.protocol import GenerateRequest, SamplingParams
from tests.support.models import plain_logprobs, plain_model, save_tiny_model
from tests.support.requests import PROMPT, ask, assert_exact
from tests.support.workers import embedded_worker, eventually


@pytest.fixture
async def worker(tiny_model):
    async with embedded_worker(tiny_model) as both:
        yield both


async def test_a_group_shares_its_prefill_and_a_session_its_earlier_turns(worker):
    client, engine = worker
    first, *_ = await asyncio.gather(*(ask(client, max_tokens=5, seed=n) for n in range(8)))
    assert engine.computed_tokens < len(PROMPT) + 8 * 5
    longer = [*PROMPT, *first.choices[0].token_ids, 1, 2]
    assert (await ask(client, longer)).usage.prompt_tokens_details.cached_tokens == len(PROMPT) + 4
    assert (await ask(client, longer, salt="other")).usage.prompt_tokens_details.cached_tokens == 0


async def test_a_cache_too_small_for_all_changes_no_result(tiny_model):
    rng, models = random.Random(0), {"default": plain_model(tiny_model)}
    prompts = [PROMPT[: rng.randint(1, 30)] + rng.choices(range(3), k=rng.randint(0, 9)) for _ in range(40)]
    tokens = []
    for cache_tokens in (80, 8000):
        async with embedded_worker(tiny_model, 80, cache_tokens) as (client, engine):
            replies = await asyncio.gather(
                *(ask(client, p, max_tokens=30, seed=n) for n, p in enumerate(prompts))
            )
            assert (engine.scheduler.preemptions > 0) == (cache_tokens == 80)
            assert engine.scheduler.tree.used == 0
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_exact(models, prompt, reply)
        tokens.append([reply.choices[0].token_ids for reply in replies])
    assert tokens[0] == tokens[1]


async def test_a_probe_goes_before_the_requests_that_fill_the_cache(tiny_model):
    async with embedded_worker(tiny_model, 400, 400) as (client, engine):
        await client.pause("keep")
        replies = [ask(client, [n] * 300, max_tokens=90) for n in range(3)]
        await eventually(lambda: len(engine.scheduler.waiting) == 3)
        probe = asyncio.ensure_future(client.prompt_logprobs(PROMPT[:8]))
        await eventually(lambda: len(engine.scheduler.waiting) == 4)
        await client.resume()
        done, _ = await asyncio.wait([probe, *replies], return_when=asyncio.FIRST_COMPLETED)
        assert probe in done
        await asyncio.gather(*replies)


async def test_a_prompt_longer_than_one_pass(worker, tiny_model):
    client, _ = worker
    prompt, model = random.Random(0).choices(range(300), k=1500), plain_model(tiny_model)
    assert_exact({"default": model}, prompt, await ask(client, prompt))
    expected = plain_logprobs(model, prompt[:1], prompt[1:]).tolist()
    assert await client.prompt_logprobs(prompt) == pytest.approx(expected, abs=2e-4)


async def test_a_failed_load_leaves_the_weights_alone(worker, tmp_path):
    client, _ = worker
    before = await client.checksums()
    for folder in (tmp_path / "missing", save_tiny_model(tmp_path, intermediate_size=48)):
        with pytest.raises(WorkerUnavailable, match="500"):
            await client.load_weights(folder)
    assert await client.checksums() == before


@pytest.mark.parametrize(("lengths", "all_end"), [((3, 8), True), ((3, 90), False)])
async def test_a_pause_lets_replies_end_only_if_all_are_about_to(worker, monkeypatch, lengths, all_end):
    client, engine = worker
    step, may_go_on = engine.step, threading.Event()

    def slow_step():
        step()
        may_go_on.wait()
        time.sleep(0.02)

    def take_commands_twice():
        take_commands()
        time.sleep(0.01)  # so that a pause asks more than once between two passes
        take_commands()

    take_commands = engine._take_commands
    monkeypatch.setattr(engine, "_take_commands", take_commands_twice)
    monkeypatch.setattr(engine, "step", slow_step)
    await client.pause("keep")
    replies = [ask(client, max_tokens=length) for length in lengths]
    await eventually(lambda: len(engine.scheduler.waiting) == 2)
    await client.resume()
    await eventually(lambda: engine.generated_tokens)
    pausing = asyncio.create_task(client.pause("keep"))
    await eventually(lambda: not engine._commands.empty())
    may_go_on.set()
    await pausing
    assert (engine.generated_tokens == sum(lengths)) == all_end
    await client.resume()
    assert [len(each.choices[0].token_ids) for each in await asyncio.gather(*replies)] == list(lengths)


def test_a_draw_does_not_depend_on_the_rows_beside_it():
    logits = torch.randn(11, 50, generator=torch.Generator().manual_seed(0)) * 3

    def sequence(row):
        params = SamplingParams(temperature=(0.0, 0.7)[row % 2], seed=row)
        return Sequence(GenerateRequest(token_ids=[row], sampling_params=params), 9, frozenset(), list)

    for each, token, logprob in sample(logits, [(sequence(row), row) for row in range(11)]):
        (row,) = each.tokens
        assert token == sample(logits[row : row + 1], [(sequence(row), 0)])[0][1]
        expected = (logits[row] / (each.params.temperature or 1)).log_softmax(-1)[token]
        assert logprob == pytest.approx(expected.item(), abs=1e-5)
