"""The embedded engine, over HTTP, against plain transformers."""

import asyncio
import random
from collections import Counter

import pytest
import torch

from inference.client import RequestRefused, WorkerUnavailable
from inference.protocol import GenerateRequest, SamplingParams
from tests.support.models import plain_logprobs, plain_model, save_tiny_model
from tests.support.workers import embedded_worker, eventually

PROMPT = list(range(10, 50))


@pytest.fixture
async def worker(tiny_model):
    async with embedded_worker(tiny_model) as both:
        yield both


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("other"), seed=1)


def ask(client, prompt=PROMPT, salt=None, **params):
    params = SamplingParams(**{"max_tokens": 12, "logprobs": 0, "ignore_eos": True} | params)
    return asyncio.ensure_future(
        client.generate(GenerateRequest(token_ids=prompt, sampling_params=params, cache_salt=salt))
    )


@torch.no_grad()
def assert_exact(models, prompt, reply, temperature=1.0):
    (choice,) = reply.choices
    got = torch.tensor([each.logprob for each in choice.logprobs.content])
    assert sum(span.end - span.start for span in choice.weight_versions) == len(choice.token_ids) > 0
    for span in choice.weight_versions:
        fresh = plain_logprobs(models[span.version], prompt, choice.token_ids, temperature)
        torch.testing.assert_close(
            got[span.start : span.end], fresh[span.start : span.end], atol=2e-4, rtol=0
        )


@pytest.mark.parametrize("temperature", [0.6, 1.3])
async def test_an_update_in_flight_labels_each_token_with_its_weights(
    worker, tiny_model, other_model, temperature
):
    client, engine = worker
    prompts = [PROMPT, PROMPT, PROMPT[:20], [3]]
    replies = [
        ask(client, each, max_tokens=400, temperature=temperature, seed=n) for n, each in enumerate(prompts)
    ]
    for label, folder in (("1", other_model), ("2", tiny_model)):
        enough = engine.generated_tokens + 20
        await eventually(lambda: engine.generated_tokens > enough)  # noqa: B023
        await client.pause("keep")
        await client.load_weights(folder)
        await client.set_label(label)
        await client.resume()
    models = {"default": plain_model(tiny_model), "1": plain_model(other_model), "2": plain_model(tiny_model)}
    for prompt, reply in zip(prompts, await asyncio.gather(*replies), strict=True):
        assert [span.version for span in reply.choices[0].weight_versions][-2:] == ["1", "2"]
        assert_exact(models, prompt, reply, temperature)


async def test_no_cached_prefix_outlives_its_weights(worker, other_model):
    client, _ = worker
    await ask(client)
    await client.load_weights(other_model)
    assert_exact({"default": plain_model(other_model)}, PROMPT, await ask(client))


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


async def test_a_prompt_longer_than_one_pass(worker, tiny_model):
    client, _ = worker
    prompt, model = random.Random(0).choices(range(300), k=1500), plain_model(tiny_model)
    assert_exact({"default": model}, prompt, await ask(client, prompt))
    expected = plain_logprobs(model, prompt[:1], prompt[1:]).tolist()
    assert await client.prompt_logprobs(prompt) == pytest.approx(expected, abs=2e-4)


async def test_tokens_are_drawn_as_their_logprobs_say(worker, tiny_model):
    client, _ = worker
    replies = await asyncio.gather(
        *(ask(client, max_tokens=1, top_k=3, temperature=0.6, seed=n) for n in range(600))
    )
    top = (plain_model(tiny_model)(torch.tensor([PROMPT])).logits[0, -1] / 0.6).topk(3)
    chances = dict(zip(top.indices.tolist(), top.values.softmax(-1).tolist(), strict=True))
    drawn = [reply.choices[0].logprobs.content[0] for reply in replies]
    shares = {token: count / 600 for token, count in Counter(each.token_id for each in drawn).items()}
    assert shares == pytest.approx(chances, abs=0.06)
    assert {each.token_id: torch.e**each.logprob for each in drawn} == pytest.approx(chances, abs=1e-4)


async def test_greedy_equals_generate_and_stops_at_a_stop_token(worker, tiny_model):
    client, _ = worker
    expected = plain_model(tiny_model).generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)
    expected = expected[0, len(PROMPT) :].tolist()
    assert (await ask(client, temperature=0)).choices[0].token_ids == expected
    (choice,) = (await ask(client, temperature=0, stop_token_ids=[expected[5]])).choices
    assert (choice.token_ids, choice.finish_reason) == (expected[: expected.index(expected[5]) + 1], "stop")


async def test_closing_the_connection_cancels_the_request(worker):
    client, engine = worker
    request = ask(client, max_tokens=2000)
    await eventually(lambda: engine.generated_tokens)
    request.cancel()
    await eventually(lambda: not engine.has_requests)
    assert engine.generated_tokens < 2000 and engine.scheduler.tree.used == 0


async def test_an_abort_returns_the_tokens_so_far_and_refuses_new_requests(worker):
    client, engine = worker
    request = ask(client, max_tokens=2000)
    await eventually(lambda: engine.generated_tokens)
    await client.pause("abort")
    (choice,) = (await request).choices
    assert (choice.finish_reason, len(choice.token_ids)) == ("abort", engine.generated_tokens)
    with pytest.raises(WorkerUnavailable, match="503"):
        await ask(client)


@pytest.mark.parametrize(
    ("prompt", "params"),
    [
        ([], {}),
        ([1] * 2048, {}),
        ([320], {}),
        ([-1], {}),
        ([1], {"temperature": -1}),
        ([1], {"max_tokens": 0}),
    ],
)
async def test_a_bad_request_is_400_and_harms_nothing(worker, prompt, params):
    client, _ = worker
    with pytest.raises(RequestRefused, match="400"):
        await ask(client, prompt, **params)
    assert len((await ask(client)).choices[0].token_ids) == 12


async def test_a_failed_load_leaves_the_weights_alone(worker, tmp_path):
    client, _ = worker
    before = await client.checksums()
    for folder in (tmp_path / "missing", save_tiny_model(tmp_path, intermediate_size=48)):
        with pytest.raises(WorkerUnavailable, match="500"):
            await client.load_weights(folder)
    assert await client.checksums() == before
