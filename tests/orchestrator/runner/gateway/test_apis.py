"""The Responses and Messages APIs, and streams in all three, against a scripted worker."""

import asyncio
import contextlib
import json

import aiohttp
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from orchestrator.runner.client.router import GroupAffinity
from orchestrator.runner.gateway import sessions, streaming
from orchestrator.runner.gateway.routes import open_gateway
from tests.support.stage import QUESTION, env_with, in_turn, said, stage

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
CALL = '<think>Hm.</think>Wait.<tool_call>{"name":"step",  "arguments":{"n":1}}</tool_call>'
BODIES = {
    "chat/completions": {"messages": QUESTION},
    "responses": {"input": "go"},
    "messages": {"messages": QUESTION, "max_tokens": 99},
}


@contextlib.asynccontextmanager
async def connected(script):
    async with stage(script, 1000) as on:
        with on.session() as session:
            async with aiohttp.ClientSession(
                f"{session.base_url}/", headers={"x-api-key": session.api_key}
            ) as http:
                yield on, session, http


async def post(http, route, **fields):
    async with http.post(route, json=BODIES.get(route, {}) | fields) as response:
        return response.status, await response.json()


async def test_a_response_goes_on_from_its_id_its_items_or_references_to_them():
    async with connected(in_turn(CALL, "done")) as (on, session, _):
        async with openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
            tools = [{"type": "function", "name": "step", "parameters": SCHEMA}]
            request = {
                "model": "m",
                "instructions": "Be brief.",
                "tools": tools,
                "reasoning": {"effort": "low"},
            }
            events = [
                each async for each in await client.responses.create(**request, input="go", stream=True)
            ]
            for number, each in enumerate(events):
                checked = pydantic.TypeAdapter(ResponseStreamEvent).validate_python(each.to_dict())
                assert checked.sequence_number == number
            first = events[-1].response
            assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
            assert (first.usage.output_tokens, first.output_text) == (len(said(CALL)), "Wait.")

            result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "ok"}
            references = [{"type": "item_reference", "id": item.id} for item in first.output]
            for history in (
                {"input": [result], "previous_response_id": first.id},
                {"input": [*QUESTION, *first.output, result]},
                {"input": [*QUESTION, *references, result], "store": False},
            ):
                last = await client.responses.create(**request, **history)
                assert Response.model_validate(last.to_dict()).output_text == "done"
            with pytest.raises(openai.BadRequestError, match="not found"):
                await client.responses.create(model="m", input="go", previous_response_id=last.id)
        with on.session() as other:
            async with openai.AsyncOpenAI(base_url=other.base_url, api_key=other.api_key) as client:
                with pytest.raises(openai.BadRequestError, match="not found"):
                    await client.responses.create(model="m", input="go", previous_response_id=first.id)
    opening, *following = (request["token_ids"] for request in on.worker.requests)
    assert following == following[:1] * 3
    assert following[0][: len(opening) + len(said(CALL))] == opening + said(CALL)


async def test_messages_extend_the_sampled_ids_though_the_billing_header_changes():
    def request(count, messages):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={count};"}
        system = [header, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        return {"system": system, "messages": messages, "tools": [{"name": "step", "input_schema": SCHEMA}]}

    async with connected(in_turn(CALL, "done")) as (on, session, http):
        _, first = await post(http, "messages", **request(1, QUESTION), thinking={"type": "adaptive"})
        assert [block["type"] for block in first["content"]] == ["thinking", "text", "tool_use"]
        result = {
            "type": "tool_result",
            "tool_use_id": first["content"][2]["id"],
            "content": "no",
            "is_error": True,
        }
        history = [
            *QUESTION,
            {"role": "assistant", "content": first["content"]},
            {"role": "user", "content": [result]},
        ]
        _, counted = await post(http, "messages/count_tokens", **request(2, history))
        _, second = await post(http, "messages", **request(3, history))
    prompt = on.worker.requests[1]["token_ids"]
    assert (first["stop_reason"], second["stop_reason"], session.turns[1].parent) == (
        "tool_use",
        "end_turn",
        0,
    )
    assert counted["input_tokens"] == second["usage"]["input_tokens"] == len(prompt)
    text = on.renderer.decode(prompt)
    assert "Be brief." in text and "Error: no" in text and "cch" not in text


async def test_a_thread_keeps_the_system_prompt_the_tools_and_the_history():
    async with connected(in_turn(CALL, "done")) as (_, session, http):
        opening = {"system": "Be brief.", "tools": [{"name": "step", "input_schema": SCHEMA}]}
        _, first = await post(http, "messages", **opening, thread={"type": "create"})
        _, second = await post(
            http, "messages", thread={"type": "continue", "previous_message_id": first["id"]}
        )
        status, lost = await post(
            http, "messages", thread={"type": "continue", "previous_message_id": "msg_0"}
        )
    assert (second["content"][0]["text"], session.turns[1].parent) == ("done", 0)
    assert (status, lost["error"]["details"]) == (404, {"error_code": "thread_not_found"})


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("responses", {"input": []}, "at least one message"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ("responses", {"input": [{"type": "function_call"}]}, "input[0]: Object missing required field"),
        ("responses", {"input": [{"type": ["x"]}]}, "input[0]: an item of type"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"background": True}, "background"),
        ("responses", {"instruction": "x"}, "did you mean instructions?"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
        ("messages", {"messages": [*QUESTION, {"role": "assistant", "content": "A"}]}, "Prefill"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("messages", {"tool_choice": {"type": "any"}}, "tool_choice"),
        ("messages", {"system": "z" * 2000}, "prompt is too long"),
    ],
)
async def test_a_bad_request_is_refused_in_its_apis_form(route, fields, words):
    async with connected(in_turn("hi")) as (_, session, http):
        status, body = await post(http, route, **fields)
    assert (status, body["error"]["type"], session.turns) == (400, "invalid_request_error", [])
    assert words in body["error"]["message"]
    assert body.get("type") == ("error" if route == "messages" else None)


@pytest.mark.parametrize("route", BODIES)
async def test_a_stream_shows_life_before_the_reply_is_made(route, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_S", 0.01)
    may_reply = asyncio.Event()

    async def slow(prompt):
        await may_reply.wait()
        return said("late")

    async with (
        connected(slow) as (_, session, http),
        http.post(route, json=BODIES[route] | {"stream": True}) as response,
    ):
        for _ in range(3):
            assert json.loads((await response.content.readuntil(b"\n\n")).partition(b"data: ")[2])
        assert session.turns == []
        may_reply.set()
        assert b'"late"' in await response.content.read()


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_a_limit_in_a_stream_that_has_begun_reaches_the_agent_and_is_scored(api, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_S", 0.01)
    has_begun = asyncio.Event()

    async def play(self, episode):
        history = [{"role": "user", "content": "z" * 900}]
        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
            if api == "chat":
                events = await client.chat.completions.create(model="m", messages=history, stream=True)
            else:
                events = await client.responses.create(model="m", input=history, stream=True)
            async for _ in events:
                has_begun.set()
        raise AssertionError("the SDK did not raise")

    async with stage(in_turn("hi"), 500) as on:
        monkeypatch.setattr(on.router, "admit_chat", lambda deadline: has_begun.wait())
        (episode,) = (await on.play(env_with(play=play))).episodes
    assert (episode.error, episode.stop) == (None, "context")


async def test_a_prompt_too_long_to_count_is_a_limit_and_is_scored():
    async def play(self, episode):
        async with aiohttp.ClientSession(
            f"{episode.base_url}/", headers={"x-api-key": episode.api_key}, raise_for_status=True
        ) as http:
            await post(http, "messages/count_tokens", messages=QUESTION, system="z " * 200_000)

    async with stage(in_turn("hi"), 300) as on:
        (episode,) = (await on.play(env_with(play=play))).episodes
    assert (episode.error, episode.stop) == (None, "context")


async def test_a_served_session_that_only_counts_tokens_is_let_go_too(monkeypatch):
    monkeypatch.setattr(sessions, "_MAX_TURNS", 2)
    opened = []

    def new_session():
        opened.append(on.client.open_session(0, GroupAffinity(0)))
        return opened[-1]

    async with (
        stage(in_turn("hi")) as on,
        open_gateway(on.client, sessions.OpenSessions(new_session, None)) as url,
        aiohttp.ClientSession(f"{url}/", raise_for_status=True) as http,
    ):
        for number in range(5):
            await post(http, "messages/count_tokens", messages=QUESTION, system=str(number))
    assert len(opened) == 3


async def test_a_stop_string_that_no_text_can_hold_stops_nothing():
    async with connected(in_turn("Why? So.")) as (_, _, http):
        _, body = await post(http, "messages", stop_sequences=["\ud800"])
    assert body["content"][0]["text"] == "Why? So."


def with_one_value_replaced(value, odd):
    yield odd
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: each} for each in with_one_value_replaced(item, odd))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from (
                [*value[:index], each, *value[index + 1 :]] for each in with_one_value_replaced(item, odd)
            )


async def test_no_odd_value_in_any_place_is_a_server_error():
    text, typed = [{"type": "text", "text": "a"}], {"type": "json_schema", "schema": {}}
    use = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": text}
    requests = {
        "chat/completions": {
            "messages": QUESTION,
            "tools": [{"type": "function", "function": {"name": "f"}}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "response_format": typed,
            "stop": ["x"],
        },
        "responses": {
            "instructions": "a",
            "input": [
                {"role": "user", "content": text},
                {"type": "reasoning", "id": "r", "content": text},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "ok"},
            ],
            "tools": [{"type": "function", "name": "f"}],
            "tool_choice": {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "f"}],
            },
            "text": {"format": typed},
        },
        "messages": {
            "system": text,
            "messages": [
                *QUESTION,
                {"role": "assistant", "content": [use]},
                {"role": "user", "content": [result]},
            ],
            "tools": [{"name": "f", "input_schema": {}}],
            "tool_choice": {"type": "tool", "name": "f"},
            "thread": {"type": "create"},
        },
    }
    async with connected(in_turn("hi")) as (_, _, http):
        for route, request in requests.items():
            assert (await post(http, route, **request))[0] == 200
            for odd in (None, 3, "\ud800", [], {}):
                for body in with_one_value_replaced(request, odd):
                    async with http.post(route, json=body) as response:
                        assert response.status in (200, 400, 404), (body, await response.text())
