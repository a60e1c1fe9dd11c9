"""One suite for both engines, each started by `paceline worker`. `make test-vllm` runs it on real vLLM."""

import asyncio
import shutil
from collections import Counter

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from inference.client import RequestRefused, WorkerClient, WorkerUnavailable
from inference.protocol import EXTENSION, INITIAL_LABEL
from orchestrator.daemon.fleet.handshake import check_sampling
from orchestrator.daemon.fleet.transports import BroadcastTransport, FileTransport
from orchestrator.runner.client.deadline import EpisodeDeadline
from orchestrator.runner.client.router import GroupAffinity, Router
from orchestrator.runner.client.session import TurnOptions
from paceline._core.config.schema import Sampling
from paceline._core.http_session import http_session
from paceline._core.models.checkpoint.files import mapped_tensors
from paceline._core.models.checksums import checksum, weights_digest
from paceline._core.tokenizer_files import read_tokenizer
from tests.support.models import plain_logprobs, plain_model, save_tiny_model
from tests.support.requests import PROMPT, ask, assert_exact
from tests.support.servers import MAX_LENGTH

LONG_PROMPT = PROMPT * 8  # vLLM caches whole blocks of 128


@pytest.fixture
async def client(server, tiny_model):
    async with http_session() as http:
        client = WorkerClient(http, server.url)
        yield client
        await client.pause("abort")
        await client.load_weights(tiny_model)
        await client.set_label(INITIAL_LABEL)
        await client.resume()


@pytest.fixture(scope="module")
def models(server, tiny_model):
    """Versions 1 and 2 in the server's run folder, and all as plain models by label."""
    folders = {
        str(version): save_tiny_model(server.folder.version(version), seed=version) for version in (1, 2)
    }
    yield {label: plain_model(folder) for label, folder in ({INITIAL_LABEL: tiny_model} | folders).items()}
    shutil.rmtree(server.folder.weights)


@pytest.fixture(params=["files", "broadcast", "vLLM's own reload"])
def update(request, server, client, tiny_model):
    transport = (
        BroadcastTransport(server.folder)
        if request.param == "broadcast"
        else FileTransport(server.folder, str(tiny_model))
    )

    async def update(version, is_fresh=False):
        ranks = [] if "own" in request.param else await client.rank_facts()
        load = await transport.prepare_whole(client, ranks, version, is_fresh)
        await client.pause("keep")
        await load()
        if ranks:
            tensors = mapped_tensors(server.folder.version(version))
            digest = weights_digest({name: checksum(tensor) for name, tensor in tensors.items()})
            assert await client.received() == [digest]
        await client.set_label(str(version))
        await client.resume()

    return update


async def metric(client, name):
    async with client.session.get(f"{client.url}/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    return sum(
        sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}"
    )


async def more_tokens(client, count):
    enough = await metric(client, "generation_tokens_total") + count
    while await metric(client, "generation_tokens_total") < enough:
        await asyncio.sleep(0.002)


@pytest.mark.parametrize("temperature", [0.6, 1.3])
async def test_an_update_in_flight_labels_each_token_with_its_weights(client, update, models, temperature):
    await update(2)  # opens the channel, so that the later updates are quick
    prompts = [PROMPT, PROMPT, PROMPT[:20], [3]]
    replies = [
        ask(client, each, max_tokens=450, temperature=temperature, seed=n) for n, each in enumerate(prompts)
    ]
    for version in (1, 2):
        await more_tokens(client, 20)
        await update(version)
    for prompt, reply in zip(prompts, await asyncio.gather(*replies), strict=True):
        assert [span.version for span in reply.choices[0].weight_versions][-2:] == ["1", "2"]
        assert_exact(models, prompt, reply, temperature)


async def test_a_request_that_comes_during_the_pause_gets_only_the_new_weights(client, update, models):
    await update(2)
    await client.pause("keep")
    reply = ask(client)
    await asyncio.sleep(0.2)
    await update(1)
    assert [span.version for span in (await reply).choices[0].weight_versions] == ["1"]
    assert_exact(models, PROMPT, await reply)


async def test_no_cached_prefix_outlives_its_weights(client, update, models):
    await ask(client, LONG_PROMPT)
    assert (await ask(client, LONG_PROMPT)).usage.prompt_tokens_details.cached_tokens > 0
    await update(1)
    assert_exact(models, LONG_PROMPT, await ask(client, LONG_PROMPT))


async def test_an_episode_is_prefilled_once_after_an_update(client, update, models, monkeypatch):
    replies, generate = [], WorkerClient.generate

    async def recorded(worker, request):
        request.sampling_params.ignore_eos = True
        replies.append(await generate(worker, request))
        return replies[-1]

    monkeypatch.setattr(WorkerClient, "generate", recorded)
    await update(1)
    router = Router(client.session, "", [], lambda url: None)  # with no run id, a label is a bare version
    affinity = GroupAffinity(1)
    router.update({client.url: 1})
    prompt = LONG_PROMPT[:130]
    first_turn = asyncio.create_task(
        router.generate(prompt, TurnOptions(Sampling(max_tokens=360), 0, EpisodeDeadline()), affinity)
    )
    await more_tokens(client, 5)
    await update(2)
    router.update({client.url: 2})
    sampled = await first_turn
    assert set(sampled.versions) == {1, 2}
    prompt += [*sampled.token_ids, 1, 2]
    await router.generate(prompt, TurnOptions(Sampling(max_tokens=8), 0, EpisodeDeadline()), affinity)
    assert replies[-1].usage.prompt_tokens_details.cached_tokens >= 384
    assert_exact(models, prompt, replies[-1])


async def test_a_salt_keeps_caches_apart(client):
    await ask(client, LONG_PROMPT, salt="a")
    assert (await ask(client, LONG_PROMPT, salt="b")).usage.prompt_tokens_details.cached_tokens == 0


async def test_an_update_that_was_left_open_is_mended_by_the_next(client, update, models):
    await client.pause("abort")
    await client.start_update()
    await client.abandon_update()
    await update(1, is_fresh=True)
    assert_exact(models, PROMPT, await ask(client))


async def test_a_failed_load_is_an_error_and_the_next_one_mends_it(client, update, models, tmp_path):
    await client.pause("keep")
    with pytest.raises(WorkerUnavailable, match="No such file"):
        await client.load_staged(tmp_path)
    await update(1, is_fresh=True)
    assert_exact(models, PROMPT, await ask(client))


async def test_live_weights_have_a_fingerprint(client, update, models):
    seen = []
    for version in (1, 2, 1):
        await update(version)
        seen.append((await client.checksums(), await client.fingerprints()))
    assert seen[0] == seen[2] and all(first != second for first, second in zip(*seen[:2], strict=True))


async def test_it_passes_the_check_of_its_logprobs_and_scores_a_prompt(client, tiny_model):
    await check_sampling(client)
    expected = plain_logprobs(plain_model(tiny_model), PROMPT[:1], PROMPT[1:]).tolist()
    assert await client.prompt_logprobs(PROMPT) == pytest.approx(expected, abs=2e-4)


async def test_closing_the_connection_cancels_the_request(client):
    before, request = await metric(client, "generation_tokens_total"), ask(client, max_tokens=450)
    await more_tokens(client, 1)
    request.cancel()
    await asyncio.sleep(0.2)
    await client.pause("wait")
    assert await metric(client, "generation_tokens_total") - before < 450


async def test_an_abort_returns_the_tokens_so_far_and_refuses_new_requests(client, models):
    request = ask(client, max_tokens=450)
    await more_tokens(client, 2)
    await client.pause("abort")
    assert (await request).choices[0].finish_reason == "abort" and await client.is_paused()
    assert_exact(models, PROMPT, await request)
    with pytest.raises(WorkerUnavailable, match="503"):
        await ask(client)


async def test_tokens_are_drawn_as_their_logprobs_say(client, tiny_model):
    replies = await asyncio.gather(
        *(ask(client, max_tokens=1, top_k=3, temperature=0.6, seed=n) for n in range(300))
    )
    top = (plain_model(tiny_model)(torch.tensor([PROMPT])).logits[0, -1] / 0.6).topk(3)
    chances = dict(zip(top.indices.tolist(), top.values.softmax(-1).tolist(), strict=True))
    drawn = [reply.choices[0].logprobs.content[0] for reply in replies]
    shares = {token: count / 300 for token, count in Counter(each.token_id for each in drawn).items()}
    assert shares == pytest.approx(chances, abs=0.09)
    assert {each.token_id: torch.e**each.logprob for each in drawn} == pytest.approx(chances, abs=1e-4)


async def test_greedy_equals_generate_and_stops_at_a_stop_token(client, tiny_model):
    expected = plain_model(tiny_model).generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)
    expected = expected[0, len(PROMPT) :].tolist()
    assert (await ask(client, temperature=0)).choices[0].token_ids == expected
    (choice,) = (await ask(client, temperature=0, stop_token_ids=[expected[5]])).choices
    assert (choice.token_ids, choice.finish_reason) == (expected[: expected.index(expected[5]) + 1], "stop")


async def test_nothing_is_sampled_after_a_stop_string(client, tiny_model):
    tokenizer = read_tokenizer(tiny_model)
    (free,) = (await ask(client, max_tokens=100, seed=1)).choices
    texts = [tokenizer.decode(free.token_ids[:end], skip_special_tokens=False) for end in range(101)]
    ends = (
        end for end in range(3, 100) if texts[end][-3:].isascii() and texts[end][-3:] not in texts[end - 1]
    )
    stop = texts[end := next(ends)][-3:]
    (choice,) = (await ask(client, max_tokens=100, seed=1, stop=["never written", stop])).choices
    assert (choice.token_ids, choice.finish_reason) == (free.token_ids[:end], "stop")
    assert len(choice.logprobs.content) == end


@pytest.mark.parametrize(
    ("prompt", "params"),
    [
        ([], {}),
        ([1] * MAX_LENGTH, {}),
        ([9999], {}),
        ([-1], {}),
        ([1], {"temperature": -1}),
        ([1], {"max_tokens": 0}),
    ],
)
async def test_a_bad_request_is_400_and_harms_nothing(client, prompt, params):
    with pytest.raises(RequestRefused, match="400"):
        await ask(client, prompt, **params)
    assert len((await ask(client)).choices[0].token_ids) == 12


async def test_its_ranks_are_known(client, request):
    assert len(await client.rank_facts()) == await client.world_size() == 1
    if request.node.get_closest_marker("vllm"):
        assert await client.extension() == EXTENSION
