"""An episode's life, against a scripted worker."""

import asyncio
import contextlib
import itertools
import threading
import time
from typing import Literal

import pytest
from aiohttp import web

from orchestrator.runner.client.router import GroupAffinity
from orchestrator.runner.samples import samples_of
from paceline import Episode, RetryableError, Score, ToolError
from paceline._core.arrays import floats, ints
from paceline._core.tool_schema import tool_schemas
from tests.support.stage import QUESTION, env_with, in_turn, said, stage
from tests.support.workers import eventually


def add(a: int, b: int = 1) -> int:
    """Adds two numbers.

    Args:
        a: The first.
    """
    if a < 0:
        raise ToolError("no negatives")
    return a + b


async def note(colour: Literal["red", "blue"], episode: Episode) -> str:
    episode.state["colour"] = colour
    return "noted"


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def rewards(*values):
    remaining = iter(values)

    async def score(self, episode):
        if isinstance(value := next(remaining), BaseException):
            raise value
        return value

    return score


async def chat_forever(self, episode):
    messages = list(QUESTION)
    while True:
        messages += [(await episode.chat(messages)).message, *QUESTION]


def test_a_typed_function_gives_its_schema():
    adding, noting = (each["function"] for each in tool_schemas([add, note]))
    assert adding == {
        "name": "add",
        "description": "Adds two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "The first."},
                "b": {"type": "integer"},
            },
            "required": ["a"],
        },
    }
    assert noting["parameters"]["properties"] == {"colour": {"type": "string", "enum": ["blue", "red"]}}


async def test_the_default_loop_calls_tools_and_tells_the_model_its_mistakes():
    replies_and_answers = [
        (call("add", '{"a": 40, "b": 2}'), "42"),
        (call("add", '{"a": "x"}'), "Error: bad arguments for add"),
        (call("add", '{"a": -1}'), "Error: no negatives"),
        (call("sub", "{}"), "there is no tool named 'sub'"),
        (call("add", '{"a": '), "could not be read"),
        (call("note", '{"colour": "red"}'), "noted"),
    ]

    def score(self, episode):
        assert threading.current_thread() is not threading.main_thread()
        return Score(float(episode.reply.content == "done"), {"red": episode.state["colour"] == "red"})

    async with stage(in_turn(*(reply for reply, _ in replies_and_answers), "done")) as on:
        (episode,) = (await on.play(env_with(tools=[add, note], score=score))).episodes
    assert (episode.reward, episode.metrics, episode.stop, on.summary.malformed) == (
        1.0,
        {"red": 1.0},
        "done",
        1,
    )
    for turn, (_, answer) in zip(episode.turns[1:], replies_and_answers, strict=True):
        assert answer in on.renderer.decode(ints(turn.new_prompt_ids).tolist())


@pytest.mark.parametrize(
    ("stop", "max_length", "hooks", "limits"),
    [
        ("context", 150, {}, {}),
        ("turns", 4096, {"max_turns": 3}, {}),
        ("timeout", 10**6, {}, {"timeout_s": 0.2}),
    ],
)
async def test_an_episode_that_runs_out_is_still_scored(stop, max_length, hooks, limits):
    async def score(self, episode):
        return float(episode.stop == stop)

    async with stage(in_turn("again"), max_length) as on:
        (episode,) = (await on.play(env_with(play=chat_forever, score=score, **hooks), **limits)).episodes
    assert (episode.stop, episode.reward, episode.error) == (stop, 1.0, None)
    assert all(
        len(each["token_ids"]) + each["sampling_params"]["max_tokens"] <= max_length
        for each in on.worker.requests
    )


@pytest.mark.parametrize(
    "fault", [RuntimeError("down"), SystemExit(1), asyncio.CancelledError(), float("nan"), None]
)
async def test_a_failure_is_no_reward_and_stays_out_of_the_baseline(fault):
    async with stage(in_turn("hi")) as on:
        record = await on.play(env_with(score=rewards(1.0, fault, 0.0)), size=3)
    assert sorted((each.reward, each.advantage) for each in record.episodes if not each.error) == [
        (0, -0.5),
        (1, 0.5),
    ]
    assert [(each.reward, each.stop) for each in record.episodes if each.error] == [(None, "error")]
    assert len(samples_of(record)) == 2 and record.drop_reason is None


@pytest.mark.parametrize(
    ("values", "reason"),
    [([0.95] * 7, "no_signal"), ([1.0, 1.0, OSError()], "no_signal"), ([1.0, OSError()], "errors")],
)
async def test_a_group_that_cannot_teach_says_why(values, reason):
    async with stage(in_turn("hi")) as on:
        record = await on.play(env_with(score=rewards(*values)), size=len(values))
    assert record.drop_reason == reason
    assert not any(each.advantage for each in record.episodes)


async def test_score_group_sees_the_survivors_and_replaces_their_rewards():
    def score_group(self, episodes):
        return [10 * each.reward for each in episodes]

    async with stage(in_turn("hi")) as on:
        await on.play(env_with(score=rewards(1.0, OSError(), 2.0), score_group=score_group), size=3)
    assert set(on.summary.rewards) == {10.0, None, 20.0}


async def test_what_setup_opened_is_closed_after_a_score_that_hangs():
    events = []

    async def setup(self, episode):
        episode.stack.callback(events.append, "closed")

    async def score(self, episode):
        events.append("scoring")
        await asyncio.Event().wait()

    async with stage(in_turn("hi")) as on:
        (episode,) = (await on.play(env_with(setup=setup, score=score), score_timeout_s=0.05)).episodes
    assert (events, episode.error) == (["scoring", "closed"], "TimeoutError: score took longer than 0.05 s")


async def test_a_retryable_error_plays_the_episode_again():
    async with stage(in_turn("hi")) as on:
        (episode,) = (await on.play(env_with(score=rewards(RetryableError(), 0.5)))).episodes
    assert (episode.reward, episode.metrics, len(episode.turns)) == (0.5, {"retries": 1}, 1)


async def test_a_workers_fault_fails_the_episode_even_if_the_env_swallows_it():
    def refuse(prompt):
        raise web.HTTPBadRequest(text="no")

    async def play(self, episode):
        with contextlib.suppress(Exception):
            await episode.chat(QUESTION)

    async with stage(refuse) as on:
        (episode,) = (await on.play(env_with(play=play))).episodes
    assert episode.reward is None and "HTTP 400" in episode.error


async def test_an_abort_is_continued_from_the_tokens_so_far():
    whole = said("hello there")
    answers = iter([(whole[:4], "abort"), ([], "abort"), whole[4:]])
    async with stage(lambda prompt: next(answers)) as on:
        (episode,) = (await on.play(env_with())).episodes
    first, _, last = on.worker.requests
    assert (
        last["token_ids"] == first["token_ids"] + whole[:4] and last["sampling_params"]["max_tokens"] == 196
    )
    assert (ints(episode.turns[0].token_ids).tolist(), episode.turns[0].reply.content) == (
        whole,
        "hello there",
    )


async def test_the_clock_stops_while_no_worker_serves():
    async with stage(in_turn("hi")) as on:
        on.router.update({})
        asyncio.get_running_loop().call_later(1.5, on.router.update, {on.url: 0})
        (episode,) = (await on.play(env_with(), timeout_s=1.0)).episodes
    assert (episode.stop, len(episode.turns)) == ("done", 1)


async def test_each_sampled_token_is_trained_once_across_branches():
    async def play(self, episode):
        stem = [*QUESTION, (await episode.chat(QUESTION)).message]
        forks = [[*stem, {"role": "user", "content": text}] for text in ("left", "right")]
        await asyncio.gather(*map(episode.chat, forks))
        await episode.chat(
            [{"role": "user", "content": "a summary, rewritten"}], sampling={"temperature": 1.3}
        )
        await episode.chat(forks[0], train=False)

    numbers = itertools.count()
    async with stage(lambda prompt: said(f"reply {next(numbers)}")) as on:
        record = await on.play(env_with(play=play, score=rewards(0.0, 1.0)), size=2)
    turns = [turn for episode in record.episodes for turn in episode.turns if turn.trained]
    sampled = [(token, turn.temperature) for turn in turns for token in ints(turn.token_ids)]
    trained = []
    for sample in samples_of(record):
        tokens = ints(sample.token_ids)[ints(sample.loss_positions)]
        assert floats(sample.logprobs).tolist() == (-tokens / 512).tolist()
        trained += zip(tokens, floats(sample.temperatures).astype(float).round(3), strict=True)
    assert (len(turns), len(samples_of(record))) == (8, 6)
    assert sorted(trained) == sorted(sampled)


async def test_the_parts_of_an_episodes_time_add_up():
    async def play(self, episode):
        await episode.chat(QUESTION)
        await asyncio.sleep(0.05)

    async with stage(in_turn("hi")) as on:
        env = env_with(setup=lambda self, episode: time.sleep(0.05), play=play)
        (episode,) = (await on.play(env)).episodes
    timing = episode.timing
    assert min(timing.setup_s, timing.env_s) > 0.04 and timing.overhead_s >= 0
    assert (timing.model_s, timing.env_s) == (episode.turns[0].model_s, episode.turns[0].env_s)
    assert timing.total_s == pytest.approx(
        timing.setup_s + timing.generation_s + timing.scoring_s + timing.overhead_s
    )


async def test_a_clean_up_that_leaks_a_cancellation_costs_only_a_count():
    async def setup(self, episode):
        helper = asyncio.create_task(asyncio.sleep(60))

        async def stop():
            helper.cancel()
            await helper

        episode.stack.push_async_callback(stop)

    async with stage(in_turn("hi")) as on:
        (episode,) = (await on.play(env_with(setup=setup))).episodes
    assert (episode.reward, episode.metrics) == (1.0, {"cleanup_failed": 1.0})


async def test_a_play_that_swallows_its_cancellation_is_abandoned_and_cleaned_up(monkeypatch):
    monkeypatch.setattr("orchestrator.runner.attempt._GRACE_S", 0.05)
    closed = []

    async def play(self, episode):
        episode.stack.callback(closed.append, True)
        while not closed:
            with contextlib.suppress(BaseException):
                await asyncio.sleep(0.2)

    async with stage(in_turn("hi")) as on:
        (episode,) = (await on.play(env_with(play=play), timeout_s=0.05)).episodes
        await asyncio.sleep(0.4)
    assert (episode.reward, closed) == (None, [True])
    assert "play went on after its deadline" in episode.error


@pytest.mark.parametrize("passes", [True, False])
async def test_tokens_of_new_weights_wait_until_the_worker_has_passed_its_checks(passes):
    async with stage(in_turn("hi")) as on:
        on.worker.label = "run-1"
        playing = asyncio.create_task(on.play(env_with()))
        await asyncio.sleep(0.2)
        assert len(on.worker.requests) == 1 and not playing.done()
        if not passes:
            on.worker.label = "run-2"
            on.router.update({})
        on.router.update({on.url: 1 if passes else 2})
        (turn,) = (await playing).episodes[0].turns
    assert set(ints(turn.versions)) == {1 if passes else 2}


async def test_a_request_for_an_arriving_version_is_sent_at_once_and_held_with_the_clock_stopped(monkeypatch):
    monkeypatch.setattr("tests.support.stage.GroupAffinity", lambda _: GroupAffinity(1))
    async with stage(in_turn("hi")) as on:
        on.worker.label = "run-1"
        playing = asyncio.create_task(on.play(env_with(), timeout_s=1))
        await asyncio.sleep(0.1)
        assert not on.worker.requests
        on.router.update({on.url: 0}, arriving={on.url: 1})
        await eventually(lambda: on.worker.requests)
        await asyncio.sleep(1.2)
        assert not playing.done() and len(on.worker.requests) == 1
        on.router.update({on.url: 1})
        (episode,) = (await playing).episodes
    assert episode.stop == "done" and set(ints(episode.turns[0].versions)) == {1}


async def test_a_pause_holds_the_next_turn_and_stops_the_clock():
    async with stage(in_turn("hi")) as on:
        on.router.update({on.url: 0}, is_paused=True)
        playing = asyncio.create_task(on.play(env_with(), timeout_s=1))
        await asyncio.sleep(1.2)
        assert not on.worker.requests
        on.router.update({on.url: 0})
        (episode,) = (await playing).episodes
    assert (episode.stop, episode.turns[0].reply.content) == ("done", "hi")
