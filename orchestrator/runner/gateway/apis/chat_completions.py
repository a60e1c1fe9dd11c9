"""OpenAI's chat completions."""

import time
import uuid
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.gateway.apis.exchange import Answer, Exchange, event
from orchestrator.runner.gateway.fields import Body, Json, StopString, StopStrings, read_body
from orchestrator.runner.gateway.request import ChatRequest, openai_tool_choice
from paceline._core.arrays import floats, ints
from paceline._core.config.schema import Positive
from paceline._core.records import Turn
from paceline._core.reply import Reply
from renderer import Renderer

_HINTS = {"store", "prediction", "reasoning_effort", "verbosity"}
_ONLY: dict[str, tuple[Any, ...]] = {
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "min_tokens": (0,),
    "echo": (False,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "functions": (),
    "function_call": (),
}


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Body(Body, kw_only=True):
    messages: list[Any]
    tools: list[Any] | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    stop: StopString | StopStrings = ""
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    logprobs: bool = False
    return_token_ids: bool = False
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None


class ChatCompletion(Exchange):
    """A request to /v1/chat/completions."""

    def __init__(self, fields: Json, client: RendererClient) -> None:
        self._body = body = read_body(fields, _Body, _HINTS, _ONLY)
        request = ChatRequest(
            body,
            body.messages,
            body.tools,
            token_limit=min(filter(None, (body.max_tokens, body.max_completion_tokens)), default=None),
            tool_choice=openai_tool_choice(body.tool_choice, body.parallel_tool_calls),
            response_format=body.response_format,
            stop=[body.stop] if isinstance(body.stop, str) else body.stop,
            n=body.n,
        )
        super().__init__(request, client)
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": self._model}

    def whole(self, answers: list[Answer]) -> Json:
        read, written = answers[0].input_tokens, sum(answer.output_tokens for answer in answers)
        whole: Json = self._head | {
            "object": "chat.completion",
            "choices": [self._choice(index, answer) for index, answer in enumerate(answers)],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }
        if self._body.return_token_ids and not answers[0].turn.outside:
            whole["prompt_token_ids"] = ints(answers[0].prompt_ids).tolist()
        return whole

    def events(self, whole: Json) -> Iterator[bytes]:
        prompt = {"prompt_token_ids": whole["prompt_token_ids"]} if "prompt_token_ids" in whole else {}
        for index, choice in enumerate(whole["choices"]):
            last = dict(choice)
            message = last.pop("message")
            opening = {"role": "assistant", "content": None if message["content"] is None else ""}
            yield self._delta(index, opening, **prompt)
            for part in ("reasoning_content", "content"):
                if message.get(part):
                    yield self._delta(index, {part: message[part]})
            for place, call in enumerate(message.get("tool_calls", ())):
                yield self._delta(index, {"tool_calls": [{"index": place, **call}]})
            yield self._chunk(choices=[last | {"delta": {}}])
        if self._body.stream_options.include_usage:
            yield self._chunk(choices=[], usage=whole["usage"])
        yield b"data: [DONE]\n\n"

    def keep_alive(self) -> bytes:
        return self._delta(0, {})

    def _chunk(self, **fields: Any) -> bytes:
        return event({**self._head, "object": "chat.completion.chunk", **fields})

    def _delta(self, index: int, delta: Json, **fields: Any) -> bytes:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._chunk(choices=[choice], **fields)

    def _choice(self, index: int, answer: Answer) -> Json:
        turn, message = answer.turn, answer.message()
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        has_logprobs = self._body.logprobs and not turn.outside
        choice: Json = {
            "index": index,
            "message": message,
            "logprobs": _logprobs(turn, self._client.renderer) if has_logprobs else None,
            "finish_reason": _finish_reason(turn.reply),
            "stop_reason": turn.reply.stop_string,
            "malformed_tool_calls": turn.reply.malformed,
        }
        if self._body.return_token_ids and not turn.outside:
            choice["token_ids"] = ints(turn.token_ids).tolist()
        return choice


def _finish_reason(reply: Reply) -> str:
    if reply.finish == "length":
        return "length"
    return "tool_calls" if reply.tool_calls or reply.malformed else "stop"


def _logprobs(turn: Turn, renderer: Renderer) -> Json:
    entries = []
    for token_id, logprob in zip(ints(turn.token_ids).tolist(), floats(turn.logprobs).tolist(), strict=True):
        text = renderer.decode([token_id])
        is_part_of_a_character = "\ufffd" in text
        raw = None if is_part_of_a_character else list(text.encode())
        entries.append({"token": text, "logprob": logprob, "bytes": raw, "top_logprobs": []})
    return {"content": entries}
