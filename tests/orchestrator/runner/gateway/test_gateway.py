"""The real `openai` client through the gateway, against a scripted worker."""

import asyncio
import itertools
import json

import openai
import pytest

from orchestrator.runner.samples import samples_of
from paceline._core.arrays import count, ints
from paceline._core.records import decode_record, encode_record, prompt_ids
from paceline._core.reply import MALFORMED_NOTICE
from tests.support.stage import MODEL, QUESTION, env_with, in_turn, said, stage
from tests.support.workers import eventually

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}, "tag": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "step", "parameters": PARAMETERS}}]
TEN_TURNS = [
    *(
        f"<think>at {n}</think>"
        f'<tool_call>\n{{"name":"step",  "arguments":{{"tag":"é {n}","n":{n}}}}}\n</tool_call>'
        for n in range(9)
    ),
    "the end",
]


def client_for(holder, kind=openai.AsyncOpenAI):
    return kind(base_url=holder.base_url, api_key=holder.api_key)


def respond(messages, message):
    """As agents do, it drops the reasoning and rewrites the arguments. False after the last reply."""
    calls = []
    for call in message.tool_calls or ():
        arguments = json.dumps(json.loads(call.function.arguments), sort_keys=True, indent=1)
        calls.append(
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function.name, "arguments": arguments},
            }
        )
    messages.append({"role": "assistant", "content": message.content, "tool_calls": calls})
    messages += [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in calls]
    return bool(calls)


def blocking_agent(streamed):
    def play(self, episode):
        messages, more = list(QUESTION), True
        with client_for(episode, openai.OpenAI) as client:
            while more:
                request = {"model": "any", "messages": messages, "tools": TOOLS, "temperature": 0}
                if streamed:
                    with client.chat.completions.stream(**request) as stream:
                        completion = stream.get_final_completion()
                else:
                    completion = client.chat.completions.create(**request)
                more = respond(messages, completion.choices[0].message)

    return play


def async_agent(streamed):
    async def play(self, episode):
        messages, more = list(QUESTION), True
        async with client_for(episode) as client:
            while more:
                request = {"model": "any", "messages": messages, "tools": TOOLS, "temperature": 0}
                if streamed:
                    async with client.chat.completions.stream(**request) as stream:
                        completion = await stream.get_final_completion()
                else:
                    completion = await client.chat.completions.create(**request)
                more = respond(messages, completion.choices[0].message)

    return play


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("agent", [blocking_agent, async_agent])
async def test_each_prompt_of_ten_turns_extends_the_last_and_its_sampled_ids(agent, streamed):
    async with stage(in_turn(*TEN_TURNS)) as on:
        record = await on.play(env_with(play=agent(streamed)))
    (episode,) = record.episodes
    assert (episode.error, episode.stop, episode.turns[-1].reply.content) == (None, "done", "the end")
    prompts = [request["token_ids"] for request in on.worker.requests]
    assert prompts == [ints(prompt_ids(episode.turns, n)).tolist() for n in range(10)]
    for (before, after), text in zip(itertools.pairwise(prompts), TEN_TURNS, strict=False):
        assert after[: len(before) + len(said(text))] == before + said(text)
    assert {request["sampling_params"]["temperature"] for request in on.worker.requests} == {0.7}
    episode.advantage = 1.0
    (sample,) = samples_of(record)
    assert count(sample.loss_positions) == sum(len(said(text)) for text in TEN_TURNS)


@pytest.fixture
async def open_episode():
    async with stage(in_turn(*TEN_TURNS), 600, gateway={"max_body_bytes": 20_000}) as on:
        with on.session() as session:
            async with client_for(session) as client:
                yield on, session, client


async def test_a_completion_has_reasoning_usage_logprobs_and_token_ids(open_episode):
    on, session, client = open_episode
    extra = {"return_token_ids": True, "session_id": "s1"}
    request = {"model": "m", "messages": QUESTION, "tools": TOOLS, "logprobs": True, "extra_body": extra}
    whole = await client.chat.completions.create(**request, extra_headers={"X-Session-ID": "s1"})
    prompt, sampled, (choice,) = on.worker.requests[0]["token_ids"], said(TEN_TURNS[0]), whole.choices
    assert (whole.prompt_token_ids, choice.token_ids, session.turns[0].session_id) == (prompt, sampled, "s1")
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (
        "at 0",
        None,
        "tool_calls",
    )
    assert [each.logprob for each in choice.logprobs.content] == [-each / 512 for each in sampled]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), len(sampled))

    stream = await client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    first, *middle, last, usage = [chunk async for chunk in stream]
    assert (first.prompt_token_ids, last.choices[0].token_ids) == (prompt, sampled)
    assert (middle[0].choices[0].delta.reasoning_content, last.choices[0].logprobs.content) == (
        "at 0",
        choice.logprobs.content,
    )
    assert (usage.choices, usage.usage) == ([], whole.usage)
    assert [model.id async for model in client.models.list()] == [MODEL]


async def test_a_retry_and_a_rewrite_become_branches(open_episode):
    _, session, client = open_episode
    message = (
        (await client.chat.completions.create(model="m", messages=QUESTION, tools=TOOLS)).choices[0].message
    )
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
    rewritten = {"role": "assistant", "content": "something else"}
    for history in ([message, result], [message, result], [rewritten, *QUESTION]):
        await client.chat.completions.create(model="m", messages=[*QUESTION, *history], tools=TOOLS)
    assert [turn.parent for turn in session.turns] == [None, 0, 0, None]


async def test_an_agent_may_shorten_a_reply_but_not_change_how_it_is_drawn(open_episode):
    on, _, client = open_episode
    for most in (3, 9999):
        sampling = {
            "top_p": 0.5,
            "temperature": 2,
            "seed": 1,
            "presence_penalty": 1,
            "max_completion_tokens": most,
        }
        await client.chat.completions.create(model="m", messages=QUESTION, **sampling)
    first, second = (request["sampling_params"] for request in on.worker.requests)
    assert (first["max_tokens"], second["max_tokens"], second["top_p"], second["temperature"]) == (
        3,
        200,
        1,
        0.7,
    )
    assert first["seed"] != second["seed"]


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"messages": [{"role": "user", "content": "x" * 700}]}, 400, "maximum context length is 600 tokens"),
        ({"messages": [{"role": "user", "content": "x" * 30_000}]}, 413, "over 20000 bytes"),
        ({"messages": []}, 400, "at least one message"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ({"messages": [{"role": "robot"}]}, 400, "role must be one of"),
        ({"tools": [3]}, 400, "tools[0]"),
        ({"n": 129}, 400, "<= 128"),
        ({"stop": ["x"] * 17}, 400, "length <= 16"),
        ({"tool_choice": "required"}, 400, "tool_choice requires a tool"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, 400, "'x'"),
        ({"response_format": {"type": "grammar"}}, 400, "response format"),
        ({"logit_bias": {"1": 5}}, 400, "logit_bias = "),
        ({"chat_template_kwargs": {"enable_thinking": False}}, 400, "renderer.template_args"),
        ({"max_tokns": 3}, 400, "did you mean max_tokens?"),
        ({"max_tokens": 0}, 400, "max_tokens"),
    ],
)
async def test_a_bad_request_is_refused_by_name_and_leaves_no_turn(open_episode, fields, status, message):
    _, session, client = open_episode
    with pytest.raises(openai.APIStatusError) as raised:
        await client.chat.completions.create(model="m", messages=QUESTION, stream=True, extra_body=fields)
    assert raised.value.status_code == status and message in raised.value.body["message"]
    assert session.turns == []


async def test_a_wrong_or_spent_key_is_401(open_episode):
    on, _, client = open_episode
    with on.session() as ended:
        pass
    for key in ("sk-wrong", ended.api_key):
        with pytest.raises(openai.AuthenticationError):
            await client.with_options(api_key=key).chat.completions.create(model="m", messages=QUESTION)
        with pytest.raises(openai.AuthenticationError):
            await client.with_options(api_key=key).models.list()


async def test_an_overflow_that_ends_the_agent_is_scored_as_context():
    async with stage(in_turn(*TEN_TURNS), 500) as on:
        (episode,) = (
            await on.play(env_with(play=blocking_agent(False), score=lambda self, episode: 0.25))
        ).episodes
    assert episode.stop in ("context", "length") and episode.reward == 0.25

    async def overflow(self, episode):
        async with client_for(episode) as client:
            await client.chat.completions.create(model="m", messages=QUESTION * 500)

    async with stage(in_turn("hi"), 500) as on:
        (episode,) = (await on.play(env_with(play=overflow))).episodes
    assert (episode.stop, episode.reward) == ("context", 1.0)


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_unreadable_call_is_not_passed_off_as_a_final_answer(streamed):
    async with stage(in_turn('<tool_call>\n{"name": "step", "arguments": {\n</tool_call>', "sorry")) as on:
        (episode,) = (await on.play(env_with(play=blocking_agent(streamed)))).episodes
        first, second = episode.turns
        assert (first.reply.malformed, second.parent, second.reply.content) == (1, 0, "sorry")
        told = on.renderer.decode(ints(second.new_prompt_ids).tolist())
        assert MALFORMED_NOTICE in told and "unreadable" not in told and "ok" not in told


@pytest.mark.parametrize("tries_again", [False, True])
async def test_a_swallowed_refusal_is_a_failure_and_not_a_reward(tries_again):
    async def play(self, episode):
        async with client_for(episode) as client:
            with pytest.raises(openai.BadRequestError):
                await client.chat.completions.create(model="m", messages=QUESTION, top_logprobs=3)
            if tries_again:
                await client.chat.completions.create(model="m", messages=QUESTION, top_p=0)

    async with stage(in_turn("hi")) as on:
        (episode,) = (await on.play(env_with(play=play))).episodes
    assert episode.reward == (1.0 if tries_again else None)
    assert tries_again or "top_logprobs" in episode.error


async def test_an_overflow_beside_a_slower_chat_is_still_scored():
    async def slow(prompt):
        await asyncio.sleep(0.3)
        return said("hi")

    async def play(self, episode):
        async with client_for(episode) as client:
            histories = (QUESTION, [{"role": "user", "content": "z" * 900}])
            chats = (client.chat.completions.create(model="m", messages=each) for each in histories)
            raise (await asyncio.gather(*chats, return_exceptions=True))[1]

    async with stage(slow, 600) as on:
        (episode,) = (await on.play(env_with(play=play))).episodes
    assert (episode.reward, episode.stop) == (1.0, "context")


async def test_huge_integers_and_lone_surrogates_can_be_stored():
    huge = -123456789012345678901234567890
    async with stage(
        in_turn(f'<tool_call>{{"name": "step", "arguments": {{"n": {huge}}}}}</tool_call>')
    ) as on:
        record = await on.play(env_with())
    record.episodes[0].turns[0].session_id = "\ud800"
    (turn,) = decode_record(encode_record(record)).episodes[0].turns
    assert (turn.reply.tool_calls[0].arguments, turn.session_id) == ({"n": huge}, "\\ud800")
    assert turn.token_ids == record.episodes[0].turns[0].token_ids


async def test_a_client_that_hangs_up_frees_the_worker():
    states = []

    async def hang(prompt):
        try:
            await asyncio.Event().wait()
        finally:
            states.append("freed")

    async with stage(hang) as on:
        with on.session() as session:
            async with client_for(session).with_options(timeout=0.5, max_retries=0) as client:
                with pytest.raises(openai.APITimeoutError):
                    await client.chat.completions.create(model="m", messages=QUESTION)
            await eventually(lambda: states)
    assert session.turns == []


async def test_the_address_given_to_agents_can_be_set():
    async with stage(in_turn("hi"), gateway={"public_host": "host.containers.internal"}) as on:
        with on.session() as session:
            assert session.base_url.startswith("http://host.containers.internal:")
