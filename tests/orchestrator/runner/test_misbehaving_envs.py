"""Envs that raise, hang and return odd values at every hook, tool and gateway route. The worker is scripted.

Each group has two sound episodes, which earn 0 and 1, and one with a fault. It runs on a runner's own loop.
The last test is a whole run, with a real runner process and a scripted trainer.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import logging
import random
import threading

import aiohttp
import msgspec
import pytest

from orchestrator.runner.envs import live_envs
from orchestrator.runner.event_loop import run_despite_exits
from orchestrator.runner.messages import Finished
from orchestrator.runner.metrics import group_metrics
from orchestrator.runner.samples import samples_of
from paceline import Episode, Task
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.hooks import call_hook
from paceline._core.records import decode_record, encode_record
from paceline._core.runfolder.faults import recorded_faults
from tests.support import odd
from tests.support.odd import EXCEPTIONS, NOT_NUMBERS, cancel_own_task, nested, raising
from tests.support.scripted_run import ScriptedRun
from tests.support.stage import QUESTION, env_with, in_turn, stage

PLACES = ("setup", "play", "tool", "score", "score_group", "clean-up")
SCRIPT = in_turn('<tool_call>{"name": "tool"}</tool_call>', "done")
SOUND = [(0.0, -0.5), (1.0, 0.5)]
LIMITS = {
    "setup": "setup_timeout_s",
    "play": "timeout_s",
    "tool": "timeout_s",
    "clean-up": "cleanup_timeout_s",
}


@pytest.fixture(autouse=True)
def quick_and_quiet(monkeypatch, caplog):
    monkeypatch.setattr("orchestrator.runner.attempt._GRACE_S", 0.05)
    # The logged errors hold lone surrogates, which xdist cannot pass on.
    for logger in ("asyncio", "orchestrator"):
        caplog.set_level(logging.CRITICAL, logger)


def env_with_fault(place, fault):
    """`fault(episode)` runs at `place` in the first episode, and its result is what that hook returns."""
    numbers = itertools.count()

    async def at(here, episode, usual=None):
        return await call_hook(fault, episode) if here == place and episode.state["number"] == 0 else usual

    async def setup(self, episode):
        episode.state["number"] = next(numbers)
        episode.stack.push_async_callback(at, "clean-up", episode)
        return await at("setup", episode)

    async def tool(episode: Episode):
        return await at("tool", episode, "ok")

    async def play(self, episode):
        await super(type(self), self).play(episode)
        return await at("play", episode)

    async def score(self, episode):
        return await at("score", episode, float(episode.state["number"] == 2))

    async def score_group(self, episodes):
        return await at("score_group", episodes[0])

    return env_with(setup=setup, tools=[tool], play=play, score=score, score_group=score_group)


async def played(on, env, **options):
    """The group's episodes, after all that a runner and the orchestrator do with its record."""
    record = await on.play(env, size=3, **options)
    message = Finished(1, on.summary, encode_record(record), group_metrics(record))
    stored = decode_record(msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=Finished).record)
    msgspec.json.encode(stored)
    assert {each.advantage for each in samples_of(stored)} <= {
        each.advantage for each in stored.episodes if not each.error
    }
    assert all(len(each.error or "") < 20_000 for each in stored.episodes)
    assert not any("pytest-timeout" in (each.error or "") for each in stored.episodes)  # it is caught too
    return stored.episodes


def assert_is_left_out(place, episodes, case):
    faulty, *others = episodes
    if place == "clean-up":  # it has earned its reward by then
        assert (faulty.reward, faulty.metrics) == (0.0, {"cleanup_failed": 1.0}), case
    elif place == "score_group":
        assert all(each.error and each.advantage is None for each in episodes), case
    else:
        assert faulty.advantage is None and (faulty.error or faulty.stalled), case
        assert [(each.reward, each.advantage) for each in others] == SOUND, case


def on_a_runners_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        run_despite_exits(test(*args, **kwargs))

    return run


@pytest.mark.parametrize("place", PLACES)
@on_a_runners_loop
async def test_whatever_is_raised_the_episode_does_not_train(place):
    faults = [raising(each, where) for each in EXCEPTIONS for where in ("loop", "task", "thread")]
    async with stage(SCRIPT) as on:
        for number, fault in enumerate([*faults, cancel_own_task]):
            assert_is_left_out(place, await played(on, env_with_fault(place, fault)), number)


@on_a_runners_loop
async def test_however_it_hangs_the_episode_does_not_train():
    released = threading.Event()

    async def waits(episode):
        await asyncio.Event().wait()

    async def swallows_and_returns(episode):
        with contextlib.suppress(BaseException):
            await waits(episode)
        return 0.0

    async def never_stops(episode):
        while not released.is_set():
            with contextlib.suppress(BaseException):
                await asyncio.sleep(0.1)

    async def check(place, fault):
        async with stage(SCRIPT) as on:
            episodes = await played(
                on, env_with_fault(place, fault), **{LIMITS.get(place, "score_timeout_s"): 1.5}
            )
        assert_is_left_out(place, episodes, (place, fault))

    faults = (waits, swallows_and_returns, never_stops, lambda episode: released.wait())
    try:
        await asyncio.gather(*itertools.starmap(check, itertools.product(PLACES, faults)))
    finally:
        released.set()


@pytest.mark.parametrize("place", ["score", "score_group"])
@on_a_runners_loop
async def test_what_is_no_number_is_no_reward(place):
    values = [*NOT_NUMBERS, lambda: float("nan"), lambda: float("-inf"), lambda: [1.0, None, 0.0]]
    async with stage(SCRIPT) as on:
        for number, make in enumerate(values):
            env = env_with_fault(place, lambda episode, make=make: make())
            assert_is_left_out(place, await played(on, env), number)


@on_a_runners_loop
async def test_an_odd_value_anywhere_else_is_used_or_fails_only_its_episode():
    def handing_over(where, value):
        async def fault(episode):
            if where in ("stop", "metrics", "stack", "reward", "task"):
                setattr(episode, where, value)
            elif where == "metric":
                episode.metrics["\ud800"] = value
            elif where in ("messages", "tools", "sampling", "train"):
                await episode.chat(**{"messages": QUESTION, where: value})
            elif where in ("role", "content", "tool_calls"):
                await episode.chat([{"role": "assistant", "content": "x", where: value}, *QUESTION])
            return value if where == "result" else None

        return fault

    chance = random.Random(0)
    wheres = ["stop", "metrics", "stack", "reward", "task", "metric", "result", "result", "result"]
    wheres += ["messages", "tools", "sampling", "train", "role", "content", "tool_calls"]
    async with stage(SCRIPT) as on:
        for case in range(120):
            place, where = chance.choice(["setup", "play", "tool"]), chance.choice(wheres)
            fault = handing_over(where, chance.choice(NOT_NUMBERS)())
            faulty, *others = await played(on, env_with_fault(place, fault))
            assert [each.reward for each in others] == [0, 1], case
            assert faulty.reward == (None if faulty.error else 0), case
            assert not faulty.error or [(each.reward, each.advantage) for each in others] == SOUND, case
        for make, field in itertools.product(NOT_NUMBERS, ("id", "prompt", "info")):
            task = Task(**{"id": "t", "prompt": "go", field: make()})
            episodes = await played(on, env_with(), task=task)
            assert all(bool(each.error) != (each.reward == 1) for each in episodes)


@on_a_runners_loop
async def test_what_an_env_puts_into_a_reply_does_not_reach_the_record():
    async def meddle(episode):
        reply = await episode.chat(QUESTION, [{"type": "function", "function": {"name": "tool"}}])
        reply.tool_calls[0].arguments["episode"] = episode
        reply.tool_calls.append(3)
        assert episode.reply is reply

    async with stage(SCRIPT) as on:
        meddled, *_ = await played(on, env_with_fault("play", meddle))
    assert meddled.error is None
    assert [call.arguments for call in meddled.turns[-1].reply.tool_calls] == [{}]


@on_a_runners_loop
async def test_an_agent_that_swallows_the_gateways_refusal_does_not_train():
    chance, answers = random.Random(0), []
    values = [-1, 1.5, 10**30, float("inf"), "", "\ud800", [], [3], [{}], {"a": 1}, nested(200), True]
    fields = [
        "messages",
        "tools",
        "model",
        "stream",
        "stream_options",
        "max_tokens",
        "session_id",
        "logprobs",
    ]
    fields += ["tool_choice", "chat_template_kwargs", "temperature", "n", "\ud800"]
    in_message = ["role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content"]

    def body():
        message = {"role": "assistant", "content": "x", chance.choice(in_message): chance.choice(values)}
        return chance.choice(
            [
                json.dumps({"messages": QUESTION, chance.choice(fields): chance.choice(values)}).encode(),
                json.dumps({"messages": [*QUESTION, message, *QUESTION]}).encode(),
                chance.choice([b"", b"\xff\xfe", b"[]", b'{"messages": ', b"[" * 50_000, b" " * 100_001]),
            ]
        )

    async def agent(episode):
        route = chance.choice(["chat/completions"] * 8 + ["models", "models/x", "embeddings"])
        headers = {"Authorization": f"Bearer {episode.api_key}"}
        async with aiohttp.ClientSession(headers=headers) as http:
            for looked_up in ("models", "models/%ff%00", "nothing"):
                assert (await http.get(f"{episode.base_url}/{looked_up}")).status in (200, 404)
            answer = await http.post(f"{episode.base_url}/{route}", data=body())
            answers.append((answer.status, await answer.text()))

    async with stage(SCRIPT, gateway={"max_body_bytes": 100_000}) as on:
        for _ in range(100):
            episodes = await played(on, env_with_fault("play", agent))
            status, text = answers[-1]
            if status == 200:
                assert episodes[0].error is None
            else:
                assert status < 500 and len(json.loads(text)["error"]["message"]) < 500, text
                assert_is_left_out("play", episodes, text)
    assert {status for status, _ in answers} == {200, 400, 404, 405, 413}


STARTS = """
from paceline import Env, Task
from tests.support.odd import EXCEPTIONS

class Mine(Env):
    def __init__(self, place, number):
        self.place, self.number = place, number
        self.at("__init__")
    def at(self, place):
        if place == self.place:
            raise EXCEPTIONS[self.number]()
    async def start(self):
        self.at("start")
    def tasks(self, split):
        return self.at("tasks") or [Task("t")]
    async def close(self):
        self.at("close")
"""


@pytest.mark.parametrize("place", ["__init__", "start", "tasks", "close"])
@on_a_runners_loop
async def test_whatever_an_env_raises_as_it_starts_is_named_and_as_it_closes_is_only_logged(tmp_path, place):
    (tmp_path / "starts.py").write_text(STARTS)
    for number in range(len(EXCEPTIONS)):
        env = {"env": f"{tmp_path}/starts.py:Mine", "args": {"place": place, "number": number}}
        tables = {"run": {"dir": "-"}, "model": {"name": "m"}, "train": {"envs": {"mine": env}}}
        named = pytest.raises(FatalError, match=r"train\.envs\.mine could not start")
        with contextlib.nullcontext() if place == "close" else named:
            async with live_envs(msgspec.convert(tables, Config)) as envs:
                assert len(envs["train", "mine"].tasks) == 1


@pytest.mark.slow
def test_a_run_goes_through_a_fault_in_every_group_without_losing_a_runner(tmp_path):
    limits = [f"train.envs.low.{name}=2" for name in ("timeout_s", "setup_timeout_s", "score_timeout_s")]
    settings = [f"train.envs.low.env={odd.__file__}:Misbehaves", "train.groups_per_step=32"]
    with ScriptedRun(tmp_path, 4, *settings, *limits) as run:
        assert run.start_all().wait() == 0
        groups = [group for group in run.groups() if group["split"] == "train"]
        assert not recorded_faults(run.folder)
        assert all(line["reward"] > 0 for line in run.steps())
    assert len(groups) == 4 * 32
    assert sum(group["status"] == "trained" for group in groups) > len(groups) / 2
    for group in groups:
        faulty, *sound = sorted(group["episodes"], key=lambda each: each["reward"] or 0)
        assert not faulty["reward"] and all(each["reward"] for each in sound), group
        # On a busy machine a reply can miss the limit, which leaves no tokens to train on.
        # It can also take half of the limit, and then a hang after it is no stall.
        usable = [each for each in sound if each["turns"]]
        if faulty["stop"] == "timeout" and faulty["turns"] and not faulty["stalled"]:
            assert faulty["timing"]["model_s"] > 0.9, group
            usable.insert(0, faulty)
        trained = [each for each in (faulty, *sound) if each["advantage"] is not None]
        if len(usable) > 1:
            assert (group["status"], trained) == ("trained", usable), group
        else:
            assert (group["reason"], trained) == ("no_signal", []), group
