"""Evals at an outside endpoint, which is scripted here."""

import pytest
from aiohttp import web

from tests.support.stage import MODEL, env_with, stage
from tests.support.workers import serving


def double(n: int) -> int:
    return 2 * n


def completion(content=None, arguments=None):
    calls = arguments and [{"id": "c1", "function": {"name": "double", "arguments": arguments}}]
    choice = {"message": {"content": content, "tool_calls": calls}, "finish_reason": "stop"}
    return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 2}})


@pytest.fixture
def play(monkeypatch):
    monkeypatch.setenv("OUTSIDE_KEY", "sk-secret")

    async def play(*responses, **settings):
        remaining, requests = iter(responses), []

        async def answer(request):
            assert request.headers["Authorization"] == "Bearer sk-secret"
            requests.append(await request.json())
            return next(remaining)

        app = web.Application()
        app.router.add_post("/v1/chat/completions", answer)
        async with serving(app) as url, stage(None) as on:
            endpoint = {"url": f"{url}/v1/", "api_key_env": "OUTSIDE_KEY"}
            (episode,) = (await on.play(env_with(tools=[double]), endpoint=endpoint, **settings)).episodes
        return episode, requests

    return play


async def test_a_tool_episode_goes_through_an_outage_and_a_broken_call(play):
    episode, requests = await play(
        web.Response(status=503),
        completion(arguments='{"n": '),
        completion(arguments='{"n": 21}'),
        completion("42"),
    )
    assert (episode.reward, [turn.reply.malformed for turn in episode.turns]) == (1.0, [1, 0, 0])
    assert episode.turns[2].outside.messages == [{"role": "tool", "tool_call_id": "c1", "content": "42"}]
    sent = requests[-1]
    assert (sent["model"], sent["temperature"], sent["tools"][0]["function"]["name"]) == (
        MODEL,
        0.7,
        "double",
    )


async def test_stop_strings_are_sent(play):
    episode, (sent,) = await play(completion("ab"), sampling={"stop": ["</x>"]})
    assert (sent["stop"], episode.stop) == (["</x>"], "done")


async def test_an_overflow_is_scored(play):
    episode, _ = await play(web.Response(status=400, text="This model's maximum context length is 9 tokens."))
    assert (episode.stop, episode.reward) == ("context", 1.0)


async def test_a_refusal_fails_the_episode_without_recording_the_key(play):
    episode, _ = await play(web.Response(status=401, text="Incorrect key: sk-secret"))
    assert episode.reward is None and episode.error.endswith("HTTP 401: Incorrect key: <key>")
