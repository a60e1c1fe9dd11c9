"""The routed experts that the embedded engine reports, against plain transformers and vLLM's format."""

import asyncio
import base64
import functools
import io
import os
import subprocess

import numpy as np
import pytest
import torch
from aiohttp import web

from inference.client import RequestRefused, WorkerClient
from inference.engine.engine import Engine
from inference.engine.sequence_executor import SequenceExecutor
from inference.protocol import GENERATE
from inference.routed_experts import encode_routing, read_routing
from paceline._core.errors import FatalError
from paceline._core.http_session import http_session
from paceline._core.models.loading import load_model
from tests.inference.test_engine_states import PROMPT, add, finish
from tests.support.families import plain_family, save_family
from tests.support.requests import ask
from tests.support.routing import assert_same_experts, plain_routing
from tests.support.workers import embedded_worker, serving
from tests.trainer.test_packed_integers import PYTHON as VLLM_PYTHON

ATTENTION, HYBRID, OWN_CACHE = KINDS = ["glm4_moe", "qwen3_5_moe", "glm_moe_dsa"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's folder, and its plain model."""

    @functools.cache
    def save(kind, seed=0):
        folder = save_family(tmp_path_factory.mktemp(kind), kind, seed)
        return folder, plain_family(folder)

    return save


@pytest.fixture
def engine_of(monkeypatch):
    monkeypatch.setattr("inference.engine.cache_choice._BATCH_TOKENS", {"cpu": 16})
    with torch.inference_mode():
        yield lambda folder, tokens=4096: Engine(
            load_model(folder, torch.float32), 64, tokens, 64, returns_routing=True
        )


def assert_routed_as(model, sequence):
    expected = plain_routing(model, sequence.tokens[:-1])[sequence.params.routed_experts_prompt_start :]
    assert_same_experts(np.concatenate(sequence.routing), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_cached_tokens_keep_their_routing(saved, engine_of, kind):
    folder, model = saved(kind)
    engine = engine_of(folder)
    group = [add(engine, PROMPT, max_tokens=4, seed=seed) for seed in range(3)]
    finish(engine)
    later = [
        add(engine, [*group[1].tokens, 1, 2], max_tokens=2, routed_experts_prompt_start=start)
        for start in (0, len(group[1].tokens) - 1, len(group[1].tokens) + 2)
    ]
    fork = add(engine, [*PROMPT[:20], 3, 4], max_tokens=2)
    finish(engine)
    assert all(each.cached_tokens >= len(PROMPT) - 1 for each in (*group[1:], *later))
    for sequence in (*group, *later, fork):
        assert_routed_as(model, sequence)


@pytest.mark.parametrize("kind", KINDS)
def test_preempted_sequences_whose_slots_others_took_keep_their_routing(saved, engine_of, kind):
    folder, model = saved(kind)
    engine = engine_of(folder, tokens=64)
    sequences = [add(engine, PROMPT[start : start + 12], max_tokens=12, seed=0) for start in range(4)]
    finish(engine)
    assert engine.scheduler.preemptions
    for sequence in sequences:
        assert_routed_as(model, sequence)


@pytest.mark.parametrize("kind", KINDS)
def test_after_an_update_each_token_has_the_routing_that_it_was_sampled_with(saved, engine_of, kind):
    (folder, old), (new_folder, new) = saved(kind), saved(kind, seed=1)
    engine = engine_of(folder)
    sequence = add(engine, PROMPT, max_tokens=8)
    while len(sequence.logprobs) < 3:
        engine.step()
    engine.scheduler.forget_cache()
    engine.model.load_state_dict(load_model(new_folder, torch.float32).state_dict())
    finish(engine)
    before, after = (plain_routing(model, sequence.tokens[:-1]) for model in (old, new))
    cut = len(PROMPT) + 2
    assert_same_experts(np.concatenate(sequence.routing), np.concatenate([before[:cut], after[cut:]]))
    next_turn = add(engine, [*sequence.tokens, 1], max_tokens=1)
    finish(engine)
    assert_routed_as(new, next_turn)


@pytest.mark.parametrize("longest_step", [0, 1])
def test_a_model_whose_cache_is_of_less_use_is_routed_alike(saved, engine_of, monkeypatch, longest_step):
    monkeypatch.setattr(
        "inference.engine.cache_choice._sequence_executor",
        lambda model: SequenceExecutor(model, longest_step),
    )
    folder, model = saved(OWN_CACHE)
    engine = engine_of(folder)
    group = [add(engine, PROMPT, max_tokens=3, seed=seed) for seed in range(2)]
    finish(engine)
    for sequence in group:
        assert_routed_as(model, sequence)


def test_ids_beyond_a_byte_take_two(engine_of, tmp_path):
    engine = engine_of(save_family(tmp_path, ATTENTION, n_routed_experts=300, num_experts_per_tok=16))
    sequence = add(engine, PROMPT, max_tokens=1)
    finish(engine)
    assert sequence.routing[0].dtype == np.uint16 and sequence.routing[0].max() > 255


def test_a_model_without_experts_is_refused(engine_of, tiny_model):
    with pytest.raises(FatalError, match="router_replay needs a model with stacks of experts"):
        engine_of(tiny_model)


async def test_the_route_gives_a_base64_npy_file(saved):
    folder, model = saved(ATTENTION)
    async with embedded_worker(folder, returns_routing=True) as (client, engine):
        body = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 3, "routed_experts_prompt_start": 5}}
        async with client.session.post(client.url + GENERATE, json=body) as reply:
            (choice,) = (await reply.json())["choices"]
        reported = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
        assert_same_experts(reported, plain_routing(model, [*PROMPT, *choice["token_ids"]][:-1])[5:])
        with pytest.raises(RequestRefused, match="routed_experts_prompt_start must be from 0 to"):
            await ask(client, routed_experts_prompt_start=len(PROMPT) + 1)

        await client.pause("keep")
        waiting = ask(client)
        while not await engine.ask(engine.abort, lambda sequence: True):
            await asyncio.sleep(0.002)
        assert (await waiting).choices[0].routed_experts is None


QUIET = os.environ | {"VLLM_NO_USAGE_STATS": "1"}
VLLM_REPLIES = """
import json, sys, numpy
from vllm.entrypoints.scale_out.token_in_token_out import protocol
from vllm.utils.serial_utils import numpy2base64

request = protocol.GenerateRequest.model_validate(json.load(sys.stdin))
rows = len(request.token_ids) - request.sampling_params.routed_experts_prompt_start
experts = numpy.arange(rows * 6, dtype="uint16").reshape(rows, 3, 2)
choice = protocol.GenerateTokensChoice(index=0, token_ids=[7], routed_experts=numpy2base64(experts))
usage = {"prompt_tokens": 0, "completion_tokens": 1, "total_tokens": 1}
print(protocol.GenerateTokensResponse(request_id="a", choices=[choice], usage=usage).model_dump_json())
"""


@pytest.mark.vllm
async def test_vllms_own_classes_read_our_request_and_write_what_we_do():
    """Its CPU build cannot report routing, so this scripted server has its protocol and its encoder."""

    async def generate(http):
        command, request = [VLLM_PYTHON, "-c", VLLM_REPLIES], await http.read()
        ended = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True, env=QUIET)
        return web.Response(body=ended.stdout.splitlines()[-1])

    app = web.Application()
    app.router.add_post(GENERATE, generate)
    async with serving(app) as url, http_session() as http:
        (choice,) = (await ask(WorkerClient(http, url), routed_experts_prompt_start=30)).choices
    expected = np.arange(60, dtype=np.uint16).reshape(10, 3, 2)
    np.testing.assert_array_equal(read_routing(choice, 10), expected, strict=True)
    assert choice.routed_experts == encode_routing(expected)
