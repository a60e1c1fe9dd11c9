"""Stop strings, tool_choice, n and formats, then mistakes and branches, against a scripted worker."""

import contextlib
import json

import openai
import pytest

from orchestrator.runner.samples import samples_of
from paceline._core.arrays import count, ints
from paceline._core.records import prompt_ids
from tests.support.stage import QUESTION, env_with, in_turn, said, stage

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": "step", "parameters": SCHEMA}}]
CALL = '<tool_call>\n{"name": "step", "arguments": {"n": 1}}\n</tool_call>'


@contextlib.asynccontextmanager
async def asking(holder):
    async def ask(messages=QUESTION, **fields):
        return (await client.chat.completions.create(model="m", messages=messages, **fields)).choices

    async with openai.AsyncOpenAI(base_url=holder.base_url, api_key=holder.api_key) as client:
        yield ask


@contextlib.asynccontextmanager
async def chatting(script):
    async with stage(script) as on:
        with on.session() as session:
            async with asking(session) as ask:
                yield on, session, ask


def with_results(message):
    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls]
    return [*QUESTION, message, *results]


@pytest.mark.parametrize("sent_back", ["ab", "ab </x>", "ab</x>"])
async def test_a_stop_string_is_sampled_but_not_shown_and_the_next_prompt_extends_it(sent_back):
    async with chatting(in_turn("ab </x>cd", "fine")) as (on, session, ask):
        (choice,) = await ask(stop=["never", "</x>"])
        await ask([*QUESTION, {"role": "assistant", "content": sent_back}, *QUESTION])
    assert (choice.message.content, choice.finish_reason) == ("ab", "stop")
    assert on.worker.requests[0]["sampling_params"]["stop"] == ["never", "</x>"]
    assert (session.turns[1].parent, count(session.turns[0].logprobs)) == (0, 7)
    assert "ab </x><|im_end|>\n<|im_start|>user" in on.renderer.decode(on.worker.requests[1]["token_ids"])


async def test_a_stop_string_that_spans_an_aborted_request_still_ends_the_reply():
    pieces = iter([(said("ab</")[:-1], "abort"), said("x>cd")])
    async with stage(lambda prompt: next(pieces)) as on:
        (episode,) = (await on.play(env_with(), sampling={"stop": ["</x>"]})).episodes
    (turn,) = episode.turns
    assert on.renderer.decode(ints(turn.token_ids).tolist()) == "ab</x>"
    assert (episode.stop, turn.reply.content, turn.reply.stop_string) == ("done", "ab", "</x>")


async def test_a_worker_gets_no_more_stop_strings_than_vllm_takes_and_all_of_them_hold():
    async with chatting(in_turn("ab;cd")) as (on, session, ask):
        (choice,) = await ask(stop=["1", "1", "2", "3", "4", ";"])
    assert on.worker.requests[0]["sampling_params"]["stop"] == ["1", "2", "3", "4"]
    assert (choice.message.content, count(session.turns[0].logprobs)) == ("ab", 3)


async def test_a_stop_string_may_close_a_call():
    async with chatting(in_turn(CALL + CALL)) as (_, _, ask):
        (choice,) = await ask(tools=TOOLS, stop="</tool_call>")
    assert [call.function.name for call in choice.message.tool_calls] == ["step"]


@pytest.mark.parametrize(
    ("choice", "forced"),
    [
        ("required", "<tool_call>"),
        ({"type": "function", "function": {"name": "step"}}, '<tool_call>\n{"name": "step'),
    ],
)
async def test_the_start_of_a_required_call_is_in_the_prompt_and_takes_no_loss(choice, forced):
    rest, texts = CALL.removeprefix(forced), []

    async def play(self, episode):
        async with asking(episode) as ask:
            (first,) = await ask(tools=TOOLS, tool_choice=choice)
            texts.append(episode.full_reply.strip())
            await ask(with_results(first.message), tools=TOOLS)

    async with stage(in_turn(rest, "done")) as on:
        record = await on.play(env_with(play=play))
    (episode,) = record.episodes
    assert on.renderer.decode(ints(prompt_ids(episode.turns, 0)).tolist()).endswith(forced)
    assert (texts, episode.turns[0].reply.tool_calls[0].arguments) == ([CALL], {"n": 1})
    episode.advantage = 1.0
    (sample,) = samples_of(record)
    assert count(sample.loss_positions) == len(said(rest)) + len(said("done"))


async def test_calls_beyond_those_allowed_are_withheld_and_the_history_still_extends():
    async with chatting(in_turn("Well." + CALL + CALL)) as (_, session, ask):
        (first,) = await ask(tools=TOOLS, parallel_tool_calls=False)
        (second,) = await ask(with_results(first.message), tools=TOOLS, tool_choice="none")
    assert (len(first.message.tool_calls), session.turns[1].parent) == (1, 0)
    assert (second.message.tool_calls, second.message.content, second.finish_reason) == (
        None,
        "Well.",
        "stop",
    )


async def test_n_replies_are_n_turns_with_seeds_of_their_own():
    texts = iter("abcd")
    async with chatting(lambda prompt: said(next(texts))) as (on, session, ask):
        choices = await ask(n=3)
        await ask([*QUESTION, choices[1].message, *QUESTION])
    assert sorted(choice.message.content for choice in choices) == ["a", "b", "c"]
    assert len({request["sampling_params"]["seed"] for request in on.worker.requests}) == 4
    assert session.turns[session.turns[3].parent].reply.content == choices[1].message.content
    assert not any(turn.branch_reason for turn in session.turns)


async def test_hints_leave_the_prompt_alone_and_a_format_is_told_to_the_model():
    async with chatting(in_turn("{}")) as (on, _, ask):
        await ask()
        await ask(reasoning_effort="high", verbosity="low", response_format={"type": "text"})
        await ask(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}})
    plain, hinted, typed = (request["token_ids"] for request in on.worker.requests)
    assert plain == hinted and json.dumps(SCHEMA) in on.renderer.decode(typed)


@pytest.mark.parametrize(
    ("reply", "error", "is_scored"),
    [
        ("<tool_call>{</tool_call>", KeyError("unreadable_tool_call"), True),
        (CALL.replace("step", "leap"), KeyError("leap"), True),
        (CALL.replace('"n"', '"m"'), TypeError("step() got an unexpected keyword argument 'm'"), True),
        ("x" * 300, json.JSONDecodeError("bad", "", 0), True),
        (CALL.replace("step", "leap"), OSError("the database is down"), False),
        (CALL, KeyError("step"), False),
        (CALL, json.JSONDecodeError("bad", "", 0), False),
        ("Sure!", json.JSONDecodeError("bad", "Sure!", 0), True),
        ("Sure!", json.JSONDecodeError("bad", "<html>", 0), False),
        ("Done.", OSError("cannot save the earlier call to unreadable_tool_call"), False),
    ],
)
async def test_an_exception_is_scored_only_if_the_reply_explains_it(reply, error, is_scored):
    async def play(self, episode):
        async with asking(episode) as ask:
            await ask(tools=TOOLS)
        raise error

    async with stage(in_turn(reply)) as on:
        (episode,) = (await on.play(env_with(play=play))).episodes
    assert (episode.reward, episode.metrics.get("agent_raised")) == (
        (1.0, 1.0) if is_scored else (None, None)
    )


OPEN_TOOLS = [{"name": "step", "parameters": {"properties": {}, "additionalProperties": True}}]
AS_JSON = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("replies", "fields", "error", "reward"),
    [
        (["{"], AS_JSON, json.JSONDecodeError("bad", "", 0), 1.0),
        (["{}"], AS_JSON, json.JSONDecodeError("bad", "<html>", 0), None),
        ([CALL], {"tools": OPEN_TOOLS}, KeyError("n"), None),
        ([CALL, CALL.replace("step", "leap")], {"tools": TOOLS, "n": 2}, KeyError("leap"), 1.0),
    ],
)
async def test_a_mistake_depends_on_the_request_and_outlasts_a_tools_own_chat(replies, fields, error, reward):
    texts = iter([*replies, "a simulated user's words"])

    async def play(self, episode):
        async with asking(episode) as ask:
            await ask(**fields)
        await episode.chat(QUESTION, train=False)
        raise error

    async with stage(lambda prompt: said(next(texts))) as on:
        (episode,) = (await on.play(env_with(play=play))).episodes
    assert (episode.reward, len(episode.turns)) == (reward, len(replies) + 1)


@pytest.mark.parametrize(
    ("clocks", "branched", "reason"),
    [("111", 0, None), ("112", 1, None), ("123", 2, "messages[0] (system) differs from the last turn's")],
)
async def test_branches_are_counted_and_explained_if_every_turn_is_one(clocks, branched, reason):
    async def play(self, episode):
        history = list(QUESTION)
        for clock in clocks:
            reply = await episode.chat([{"role": "system", "content": f"It is {clock}."}, *history])
            history += [reply.message, *QUESTION]

    async with stage(in_turn("hi")) as on:
        await on.play(env_with(play=play))
    assert (on.summary.branched_turns, on.summary.branch_reason) == (branched, reason)
