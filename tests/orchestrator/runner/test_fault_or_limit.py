"""A limit is the model's and is scored, while a fault fails its episode. The worker is scripted."""

import asyncio
import contextlib
import subprocess
import time
import types

import aiohttp
import openai
import pytest

from orchestrator.runner.samples import samples_of
from paceline import Episode, EpisodeLimit, Reply, Task
from paceline._core.arrays import count
from paceline._core.process.calls.pool import ProcessPool
from paceline._core.process.loop_time import usable_timeout
from tests.support.stage import QUESTION, env_with, in_turn, said, stage

TOO_LONG = [{"role": "user", "content": "z" * 900}]


async def post(episode, route="chat/completions", **body):
    headers = {"Authorization": f"Bearer {episode.api_key}"}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as http:
        await http.post(f"{episode.base_url}/{route}", json={"messages": QUESTION} | body)


async def overflow(episode):
    await episode.chat(TOO_LONG)


async def use_up_turns(episode):
    while True:
        await episode.chat(QUESTION)


async def overflow_with_the_sdk(episode):
    async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        await client.chat.completions.create(model="m", messages=TOO_LONG)


async def use_up_turns_over_http(episode):
    while True:
        await post(episode)


async def use_up_time(episode):
    await asyncio.Event().wait()


LIMITS = {
    overflow: "context",
    use_up_turns: "turns",
    overflow_with_the_sdk: "context",
    use_up_turns_over_http: "turns",
    use_up_time: "timeout",
}


@pytest.mark.parametrize("reach", LIMITS)
async def test_a_limit_is_scored_however_it_is_passed_on_but_a_fault_after_it_is_not(reach):
    async def plainly(self, episode):
        await reach(episode)

    async def wrapped(self, episode):
        try:
            await reach(episode)
        except BaseException as error:
            raise RuntimeError("the agent ended") from error

    async def in_a_group(self, episode):
        async with asyncio.TaskGroup() as group:
            group.create_task(reach(episode))

    async def fault_on_the_way_out(self, episode):
        try:
            await reach(episode)
        finally:
            raise ConnectionError("the sandbox died")

    async def fault_later(self, episode):
        with contextlib.suppress(BaseException):
            await reach(episode)
        raise TimeoutError("the sandbox died")

    outcomes = []
    async with stage(in_turn("hi"), 600) as on:
        for play in (plainly, wrapped, in_a_group, fault_on_the_way_out, fault_later):
            limits = {"timeout_s": 0.02} if reach is use_up_time else {}
            (episode,) = (await on.play(env_with(play=play, max_turns=2), **limits)).episodes
            outcomes.append((episode.reward, episode.error or episode.stop))
    assert outcomes == [
        *[(1.0, LIMITS[reach])] * 3,
        (None, "ConnectionError: the sandbox died"),
        (None, "TimeoutError: the sandbox died"),
    ]


async def test_an_agents_process_that_dies_of_a_limit_is_scored():
    async def play(self, episode):
        with contextlib.suppress(aiohttp.ClientError):
            await post(episode, messages=TOO_LONG)
        assert episode.stop == "context"
        raise subprocess.CalledProcessError(1, "agent")

    async with stage(in_turn("hi"), 600) as on:
        (episode,) = (await on.play(env_with(play=play))).episodes
    assert (episode.reward, episode.stop) == (1.0, "context")


@pytest.mark.parametrize("hook", ["setup", "play", "score"])
@pytest.mark.parametrize("request_", [{"route": "embeddings"}, {"top_logprobs": 2}])
async def test_a_swallowed_refusal_fails_the_episode_in_any_hook(hook, request_):
    async def ask(self, episode):
        with contextlib.suppress(aiohttp.ClientError):
            await post(episode, **request_)
        return 0.0

    async with stage(in_turn("hi")) as on:
        (episode,) = (await on.play(env_with(**{hook: ask}))).episodes
    assert episode.reward is None and episode.error.startswith("ApiError")


@pytest.mark.parametrize("tries_again", [False, True])
async def test_a_swallowed_error_of_chat_fails_the_episode_unless_a_later_chat_succeeds(tries_again):
    async def play(self, episode):
        await episode.chat(QUESTION)
        with contextlib.suppress(Exception):
            await episode.chat([{"role": "narrator", "content": "x"}])
        if tries_again:
            await episode.chat(QUESTION)

    async with stage(in_turn("hi")) as on:
        (episode,) = (await on.play(env_with(play=play))).episodes
    assert episode.reward == 1 if tries_again else episode.error.startswith("RenderError")


def test_an_episode_with_a_users_own_policy_has_a_stop():
    policy = types.SimpleNamespace(reply=Reply(), base_url="", api_key="")
    assert Episode(Task("t"), "eval", policy).stop == "done"


async def test_an_agent_that_retries_a_refused_request_until_time_is_up_fails():
    async def play(self, episode):
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                await post(episode, top_logprobs=2)

    async with stage(in_turn("hi")) as on:
        (episode,) = (await on.play(env_with(play=play), timeout_s=0.3)).episodes
    assert episode.reward is None and "top_logprobs = 2" in episode.error


@pytest.mark.parametrize("ask", [post, lambda episode: episode.chat(QUESTION)])
async def test_an_env_that_gives_up_during_an_outage_fails(ask):
    async def play(self, episode):
        with contextlib.suppress(TimeoutError):
            async with usable_timeout(0.3):
                await ask(episode)

    async with stage(in_turn("hi")) as on:
        on.router.update({})
        (episode,) = (await on.play(env_with(play=play))).episodes
    assert episode.reward is None and "gave up on a chat" in episode.error


async def test_a_score_that_answers_its_deadline_with_0_fails():
    async def score(self, episode):
        with contextlib.suppress(BaseException):
            await asyncio.Event().wait()
        return 0.0

    async with stage(in_turn("hi")) as on:
        (episode,) = (await on.play(env_with(score=score), score_timeout_s=0.02)).episodes
    assert episode.error == "TimeoutError: score took longer than 0.02 s"


@pytest.mark.parametrize("hook", ["setup", "play", "score"])
async def test_time_in_which_another_blocks_the_loop_is_not_counted(hook):
    async def wait_through_a_block(self, episode):
        blocked = asyncio.Event()
        asyncio.get_running_loop().call_soon(lambda: (time.sleep(0.35), blocked.set()))
        await blocked.wait()
        await asyncio.sleep(0.01)
        return 1.0

    limit = "timeout_s" if hook == "play" else f"{hook}_timeout_s"
    async with stage(in_turn("hi")) as on:
        (episode,) = (await on.play(env_with(**{hook: wait_through_a_block}), **{limit: 0.25})).episodes
    assert (episode.reward, episode.stop) == (1.0, "done")


async def test_an_episode_that_blocks_the_loop_is_charged_for_it():
    blocks = []

    async def play(self, episode):
        while True:
            blocks.append(time.sleep(0.3))
            await asyncio.sleep(0)

    async with stage(in_turn("hi")) as on:
        (episode,) = (await on.play(env_with(play=play), timeout_s=0.25)).episodes
    assert episode.stop == "timeout" and len(blocks) <= 4


async def test_waiting_for_a_free_process_is_not_counted():
    pool = ProcessPool("time:sleep", processes=1)

    async def play(self, episode):
        await pool.call(60, 0)

    async with stage(in_turn("hi")) as on:
        other = asyncio.create_task(pool.call(60, 0.5))
        (episode,) = (await on.play(env_with(play=play), timeout_s=0.4)).episodes
        await other
    pool.close()
    assert episode.stop == "done"


async def test_a_loop_that_swallows_the_turn_limit_still_times_out():
    async def play(self, episode):
        while True:
            with contextlib.suppress(EpisodeLimit):
                await episode.chat(QUESTION)

    async with stage(in_turn("hi")) as on:
        (episode,) = (await on.play(env_with(play=play, max_turns=1), timeout_s=0.2)).episodes
    assert episode.stop == "timeout"


async def test_a_timeout_trains_unless_the_time_went_on_one_wait_for_the_env():
    roles = iter(["hangs", "rambles", "wins"])

    async def worker(prompt):
        await asyncio.sleep(0.01)
        return said("hi")

    async def play(self, episode):
        role = next(roles)
        await episode.chat(QUESTION)
        while role != "wins":
            await (asyncio.Event().wait() if role == "hangs" else episode.chat(QUESTION))

    async with stage(worker) as on:
        env = env_with(play=play, score=lambda self, episode: float(episode.stop == "done"))
        record = await on.play(env, size=3, timeout_s=0.6)
    seen = [(each.stop, each.reward, each.stalled, each.advantage) for each in record.episodes]
    assert seen == [("timeout", 0, True, None), ("timeout", 0, False, -0.5), ("done", 1, False, 0.5)]


async def test_a_chat_that_scores_within_play_is_not_trained_and_leaves_its_ending_as_it_was():
    async def play(self, episode):
        with contextlib.suppress(EpisodeLimit):
            await use_up_turns(episode)
        with episode._policy.scoring():
            await episode.chat(QUESTION)

    async with stage(in_turn("hi")) as on:
        (episode,) = (await on.play(env_with(play=play, max_turns=1))).episodes
    assert ([turn.trained for turn in episode.turns], episode.stop) == ([True, False], "turns")


async def test_only_chats_of_play_are_trained_or_count_as_its_turns_length_and_reply():
    rewards, replies = iter([0.0, 1.0]), []
    aside = [*QUESTION, {"role": "assistant", "content": "x"}, *QUESTION]

    async def setup(self, episode):
        await episode.chat(aside)

    async def score(self, episode):
        await episode.chat(aside, sampling={"top_p": 0.5})
        await post(episode, messages=aside)
        return next(rewards)

    def score_group(self, episodes):
        replies.extend(each.reply.content for each in episodes)

    played = len(said("play"))
    penalty = {"length_penalty": {"free_tokens": played, "full_tokens": 99}}
    async with stage(in_turn("play", "an aside"), train={"advantage": penalty}) as on:
        record = await on.play(env_with(setup=setup, score=score, score_group=score_group, max_turns=1), 2)
    for episode in record.episodes:
        hooks = [(turn.hook, turn.trained) for turn in episode.turns]
        assert hooks == [("setup", False), ("play", True), ("score", False), ("score", False)]
        assert episode.metrics["length_penalty"] == 0
    assert [count(sample.loss_positions) for sample in samples_of(record)] == [played] * 2
    assert replies == ["play"] * 2
