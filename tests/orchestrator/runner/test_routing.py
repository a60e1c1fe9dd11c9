"""Routed experts on their way from a real worker to the samples. Middlewares script the faults."""

import asyncio
import base64
import contextlib
import json

import msgspec
import numpy as np
import pytest
from aiohttp import web

from inference.protocol import GENERATE
from inference.routed_experts import encode_routing
from orchestrator.daemon.fleet.handshake import IncompatibleWorker, check_sampling, handshake
from orchestrator.runner.client.router import GroupAffinity
from orchestrator.runner.samples import samples_of
from paceline._core.arrays import ROUTED_EXPERTS, count, ints
from paceline._core.records import EpisodeRecord, GroupRecord, decode_record, encode_record
from tests.support.families import plain_family, save_family
from tests.support.routing import assert_same_experts, plain_routing
from tests.support.stage import QUESTION, env_with, stage
from tests.support.workers import embedded_worker

TRAIN = {"sampling": {"max_tokens": 6}, "envs": {"any": {"env": "-"}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("moe"), "glm4_moe")


@contextlib.asynccontextmanager
async def worker(folder, middleware=None, returns_routing=True):
    async with embedded_worker(folder, middleware=middleware, returns_routing=returns_routing) as (client, _):
        await client.set_label("run-0")
        yield client


@contextlib.asynccontextmanager
async def replaying(folder, *workers):
    model = {"name": str(folder), "max_length": 512}
    async with stage(None, model=model, train=TRAIN, trainer={"router_replay": True}) as on:
        on.router.update({each.url: 0 for each in workers})
        yield on


def editing_choices(edit):
    @web.middleware
    async def middleware(http, handler):
        response = await handler(http)
        if http.path != GENERATE:
            return response
        reply = json.loads(response.body)
        edit(reply["choices"][0], await http.json())
        return web.json_response(reply)

    return middleware


def routed_samples(folder, turns):
    """Checks each sample's routing, after a trip through the stored form."""
    record = GroupRecord(episodes=[EpisodeRecord(advantage=1.0, turns=turns)])
    samples, model = samples_of(decode_record(encode_record(record))), plain_family(folder)
    for sample in samples:
        expected = plain_routing(model, ints(sample.token_ids).tolist()[:-1])
        assert_same_experts(sample.arrays[ROUTED_EXPERTS].values, expected)
    return samples


def after(messages, reply, text):
    return [*messages, reply.message, {"role": "user", "content": text}]


async def test_branches_line_up_and_no_turn_repeats_what_an_ancestor_has(folder):
    async def play(self, episode):
        stem = await episode.chat(QUESTION)
        left, right = (after(QUESTION, stem, text) for text in ("left", "right"))
        reply, _ = await asyncio.gather(episode.chat(left, train=False), episode.chat(right))
        await episode.chat(after(left, reply, "on"))
        await episode.chat([{"role": "user", "content": "a summary, rewritten"}])

    async with worker(folder) as client, replaying(folder, client) as on:
        (episode,) = (await on.play(env_with(play=play))).episodes
    turns = episode.turns
    assert [turn.parent is None for turn in turns] == [True, False, False, False, True]
    assert [bool(turn.arrays) for turn in turns] == [turn.trained for turn in turns]
    assert len(routed_samples(folder, turns)) == 3
    reported = sum(turn.arrays[ROUTED_EXPERTS].shape[0] for turn in turns if turn.trained)
    assert reported == sum(count(turn.new_prompt_ids + turn.token_ids) for turn in turns) - 2


async def test_an_eval_asks_for_none_of_its_prompt_and_keeps_nothing(folder):
    requests = []
    async with (
        worker(folder, editing_choices(lambda choice, request: requests.append(request))) as client,
        replaying(folder, client) as on,
    ):
        session = on.client.open_session(0, GroupAffinity(0))
        await session.chat(QUESTION, None, None, True)
    (request,) = requests
    assert request["sampling_params"]["routed_experts_prompt_start"] == len(request["token_ids"])
    assert not session.turns[0].arrays


async def test_a_reply_that_another_worker_continues_lines_up(folder):
    @web.middleware
    async def leaving(http, handler):
        """Aborts once before any token, and then after two, as it leaves."""
        if http.path != GENERATE:
            return await handler(http)
        body = await http.json()
        requests.append(body)
        body["sampling_params"] |= {"max_tokens": 2, "ignore_eos": True}
        async with second.session.post(second.url + GENERATE, json=body) as response:
            reply = await response.json()
        choice = reply["choices"][0]
        choice["finish_reason"] = "abort"
        if len(requests) == 1:
            choice |= {"token_ids": [], "logprobs": None, "weight_versions": [], "routed_experts": None}
        else:
            on.router.update({first.url: 0, second.url: 0})
            affinity.url = second.url
        return web.json_response(reply)

    requests, affinity = [], GroupAffinity(0)
    async with worker(folder, leaving) as first, worker(folder) as second, replaying(folder, first) as on:
        session = on.client.open_session(0, affinity, is_training=True)
        reply = await session.chat(QUESTION, None, None, True)
        await session.chat(after(QUESTION, reply, "more"), None, None, True)
    assert len(requests) == 2 and count(session.turns[0].token_ids) > 2
    assert len(routed_samples(folder, session.turns)) == 1


def reporting(value):
    data = value if isinstance(value, bytes) else encode_routing(value)
    return editing_choices(lambda choice, _: choice.update(routed_experts=base64.b64encode(data).decode()))


@pytest.mark.parametrize(
    ("middleware", "finding"),
    [
        (None, "returns no routed experts"),
        (reporting(b"no array"), "cannot be read"),
        (reporting(np.zeros((2, 2, 2), np.uint8)), r"uint8 of shape \[2, 2, 2\], not as integers of \[1, "),
        (reporting(np.zeros((1, 2, 2))), "float64"),
        (reporting(np.zeros((1, 1, 2), np.uint8)), "of 1 layers, but the model has 2"),
        (
            reporting(np.zeros((1, 2, 3), np.uint8)),
            "3 routed experts for each token, but the model chooses 2",
        ),
    ],
)
async def test_a_worker_without_the_right_routing_is_refused_at_the_handshake(folder, middleware, finding):
    async with worker(folder, middleware, returns_routing=False) as client, replaying(folder) as on:
        found = await handshake(client, on.config, "run")
        with pytest.raises(IncompatibleWorker, match=f"{finding}.* --enable-return-routed-experts"):
            await check_sampling(client, found.routing)
        only_evals = msgspec.structs.replace(on.config, train=type(on.config.train)())
        await check_sampling(client, (await handshake(client, only_evals, "run")).routing)


async def test_a_worker_that_stops_reporting_fails_the_episode(folder, monkeypatch):
    monkeypatch.setattr("orchestrator.runner.client.router._RETRY_DELAYS_S", ())
    monkeypatch.setattr("orchestrator.runner.group._RETRY_DELAYS_S", ())
    async with worker(folder, returns_routing=False) as client, replaying(folder, client) as on:
        (episode,) = (await on.play(env_with())).episodes
    assert "returns no routed experts" in episode.error and "--enable-return-routed-experts" in episode.error
