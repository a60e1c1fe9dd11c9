"""The teacher's stage, against real engines. The student's worker is scripted."""

import asyncio
import json

import pytest
import torch
from aiohttp import web

from inference.protocol import GENERATE
from orchestrator.runner.samples import samples_of
from paceline import Env
from paceline._core.arrays import count, floats, ints
from paceline._core.errors import FatalError
from paceline._core.records import prompt_ids
from tests.support.models import plain_logprobs, plain_model, save_tiny_model
from tests.support.stage import QUESTION, in_turn, stage
from tests.support.workers import embedded_worker, eventually, serving


class Unscored(Env):
    async def play(self, episode):
        first = await episode.chat(QUESTION)
        await episode.chat([*QUESTION, first.message, *QUESTION])
        await episode.chat([{"role": "user", "content": "on the side"}])


def taught_by(url):
    return {"train": {"envs": {"a": {"env": "-", "teacher": {"url": url}}}}}


def assert_scored_by(folder, record):
    model = plain_model(folder)
    for episode in record.episodes:
        for index, turn in enumerate(episode.turns):
            prompt, sampled = ints(prompt_ids(episode.turns, index)).tolist(), ints(turn.token_ids).tolist()
            found = torch.tensor(floats(turn.teacher_logprobs))
            torch.testing.assert_close(found, plain_logprobs(model, prompt, sampled), atol=1e-3, rtol=0)


async def test_a_server_scores_every_sampled_token_and_the_env_needs_no_score(server, tiny_model):
    async with stage(in_turn("high", "low"), 512, **taught_by(server.url)) as on:
        await on.teachers.check()
        record = await on.play(Unscored(), teacher={"url": server.url, "coefficient": 0.5})
    assert_scored_by(tiny_model, record)
    assert (on.summary.drop_reason, on.summary.rewards, on.summary.episodes, on.waits) == (None, [], 1, [])
    for sample in samples_of(record):
        assert floats(sample.loss_arrays["teacher_weights"]).tolist() == [0.5] * count(sample.loss_positions)


@pytest.mark.vllm
@pytest.mark.parametrize("server", ["vllm"], indirect=True)
async def test_a_vllm_without_the_token_route_scores_by_completions(server, tiny_model):
    async with stage(in_turn("high", "low"), 512) as on:

        async def without_token_route(request):
            if request.path == GENERATE:
                raise web.HTTPForbidden
            sent = {"data": await request.read(), "headers": {"Content-Type": "application/json"}}
            async with on.client.http.request(request.method, server.url + request.path, **sent) as reply:
                return web.Response(body=await reply.read(), status=reply.status)

        proxy = web.Application()
        proxy.router.add_route("*", "/{path:.*}", without_token_route)
        async with serving(proxy) as url:
            assert_scored_by(tiny_model, await on.play(Unscored(), teacher={"url": url}))


async def test_a_group_waits_while_its_teacher_is_down(tiny_model):
    answers, paths = [True, False, False, False], []

    @web.middleware
    async def failing(request, handler):
        paths.append(request.path)
        if request.path == GENERATE and not (answers.pop(0) if len(answers) > 1 else answers[0]):
            raise web.HTTPServiceUnavailable
        return await handler(request)

    async with (
        embedded_worker(tiny_model, middleware=failing) as (teacher, _),
        stage(in_turn("a"), 512) as on,
    ):
        playing = asyncio.create_task(on.play(Unscored(), size=2, teacher={"url": teacher.url}))
        await eventually(lambda: on.waits)
        assert "HTTP 503" in on.waits[0] and not playing.done()
        answers[:] = [True]
        assert_scored_by(tiny_model, await playing)
    assert on.waits[-1] is None and paths.count("/detokenize") > 1


async def test_only_the_token_that_fills_the_context_goes_unscored(tiny_model):
    async with embedded_worker(tiny_model, max_length=40) as (teacher, _), stage(in_turn("a" * 99), 40) as on:
        (sample,) = samples_of(await on.play(Env(), teacher={"url": teacher.url}))
    assert count(sample.token_ids) == 40
    assert floats(sample.loss_arrays["teacher_weights"]).tolist() == [1] * (count(sample.logprobs) - 1) + [0]


async def test_a_server_that_cannot_teach_is_refused_at_the_start(tiny_model, tmp_path):
    other = save_tiny_model(tmp_path)
    described = json.loads((other / "tokenizer.json").read_text())
    vocabulary = described["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(described))
    for folder, length, message in (
        (other, 512, "another vocabulary"),
        (tiny_model, 100, "takes 100 tokens"),
    ):
        async with (
            embedded_worker(folder, max_length=length) as (teacher, _),
            stage(in_turn("a"), 512, **taught_by(teacher.url)) as on,
        ):
            with pytest.raises(FatalError, match=f"train.envs.a.teacher: .*{message}"):
                await on.teachers.check()
