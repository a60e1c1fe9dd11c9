"""Real agent frameworks through the gateway, against a scripted worker."""

import importlib.util
import itertools
import json

import pytest

from orchestrator.runner.samples import samples_of
from paceline._core.arrays import count, ints
from paceline._core.records import prompt_ids
from tests.support import frameworks
from tests.support.stage import env_with, in_turn, stage

pytestmark = [
    pytest.mark.library(name="agents"),
    pytest.mark.skipif(not importlib.util.find_spec("smolagents"), reason="needs the agent frameworks"),
]

KEEP_HISTORY = [agent for agent in frameworks.AGENTS if agent is not frameworks.smolagents]
OPENER = "<tool_call>"
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


def call(name="tide", **arguments):
    return f"{OPENER}\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


async def played(agent, *replies, **options):
    answers = []

    async def play(self, episode):
        answers.append(await agent(episode, **options))

    async with stage(in_turn(*replies), 16384) as on:
        record = await on.play(env_with(play=play))
    return on, record, answers


def assert_all_is_trained(on, record):
    (episode,) = record.episodes
    assert (episode.error, episode.stop) == (None, "done")
    prompts = [ints(prompt_ids(episode.turns, n)).tolist() for n in range(len(episode.turns))]
    assert prompts == [request["token_ids"] for request in on.worker.requests]
    episode.advantage = 1.0
    trained = sum(count(sample.loss_positions) for sample in samples_of(record))
    assert trained == sum(count(turn.token_ids) for turn in episode.turns)


@both_ways
@pytest.mark.parametrize("agent", KEEP_HISTORY)
async def test_each_prompt_extends_the_last_turns_sampled_ids(agent, streamed):
    replies = (
        "<think>Ask.</think>Let me see." + call(port="Brest"),
        "<think>Again.</think>" + call(port="Cork") + call(port="Hull"),
        call(port="Vigo"),
        "<think>Done.</think>7 m",
    )
    on, record, answers = await played(agent, *replies, streamed=streamed)
    assert_all_is_trained(on, record)
    turns = record.episodes[0].turns
    assert (answers, [turn.parent for turn in turns], on.summary.branched_turns) == (
        ["7 m"],
        [None, 0, 1, 2],
        0,
    )
    for before, after in itertools.pairwise(range(4)):
        assert prompt_ids(turns, after).startswith(prompt_ids(turns, before) + turns[before].token_ids)
    assert "7 m at Hull" in on.renderer.decode(ints(turns[2].new_prompt_ids).tolist())


@both_ways
async def test_smolagents_gets_its_required_calls_and_its_rewritten_history_is_reported(streamed):
    replies = [each.removeprefix(OPENER) for each in (call(port="Brest"), call("final_answer", answer="7 m"))]
    on, record, answers = await played(frameworks.smolagents, *replies, streamed=streamed)
    assert_all_is_trained(on, record)
    assert (answers, on.summary.branched_turns) == (["7 m"], 1)
    assert on.summary.branch_reason == "messages[2] (assistant) differs from the last turn's"
    assert "Observation:" in on.worker.requests[0]["sampling_params"]["stop"]


@pytest.mark.parametrize("agent", KEEP_HISTORY)
@pytest.mark.parametrize(
    "mistake",
    [f"{OPENER}{{</tool_call>", call("tidal"), call(harbour="Brest"), "x" * 300],
    ids=["unreadable", "unknown tool", "wrong argument", "cut off"],
)
async def test_a_mistake_is_scored_whatever_the_framework_makes_of_it(agent, mistake):
    _, record, _ = await played(agent, mistake, mistake, mistake, "sorry")
    (episode,) = record.episodes
    assert (episode.error, episode.reward) == (None, 1.0)


async def test_a_frameworks_own_turn_limit_is_scored():
    _, record, _ = await played(frameworks.openai_agents, call(port="Brest"))
    (episode,) = record.episodes
    assert (episode.reward, episode.stop, episode.metrics["agent_raised"]) == (1.0, "turns", 1.0)


@pytest.mark.parametrize("metres", [7, "high"])
@pytest.mark.parametrize("framework", ["openai_agents", "pydantic_ai", "langgraph"])
async def test_typed_output_is_read_and_a_wrong_type_is_scored(framework, metres):
    import pydantic

    height = pydantic.create_model("Height", metres=int)
    option, reply = {
        "openai_agents": ("output_type", json.dumps({"metres": metres})),
        "pydantic_ai": ("output_type", call("final_result", metres=metres).removeprefix(OPENER)),
        "langgraph": ("response_format", call("Height", metres=metres).removeprefix(OPENER)),
    }[framework]
    answers = []

    async def play(self, episode):
        answers.append(await getattr(frameworks, framework)(episode, **{option: height}))

    async with stage(in_turn(reply), 16384) as on:
        (episode,) = (await on.play(env_with(play=play, max_turns=3))).episodes
    assert (episode.error, episode.reward) == (None, 1.0)
    assert answers == ([height(metres=7)] if metres == 7 else [])


@both_ways
async def test_the_anthropic_sdk_raises_its_own_errors_and_counts_tokens(streamed):
    import anthropic

    async with stage(in_turn("<think>Hm.</think>high; low"), 300) as on:
        with on.session() as session:
            async with anthropic.AsyncAnthropic(base_url=session.base_url, api_key=session.api_key) as client:
                request = {"model": "m", "messages": [{"role": "user", "content": "Tide?"}]}
                counted = await client.messages.count_tokens(**request)
                message = await client.messages.create(**request, max_tokens=99, stop_sequences=[";"])
                anthropic.types.Message.model_validate(message.to_dict())
                assert (
                    counted.input_tokens
                    == message.usage.input_tokens
                    == len(on.worker.requests[0]["token_ids"])
                )
                assert (message.content[0].thinking, message.content[1].text) == ("Hm.", "high")
                assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ";")

                request |= {"max_tokens": 9, "stream": streamed}
                with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as raised:
                    await client.messages.create(**request, system="z" * 400)
                assert raised.value.body["error"]["type"] == "invalid_request_error"
                with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
                    await client.with_options(api_key="sk-wrong").messages.create(**request)
