"""Anthropic's Messages API."""

import json
import uuid
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.gateway.apis.exchange import Answer, Exchange, event
from orchestrator.runner.gateway.apis.messages_input import InputMessage, messages_of, tools_of
from orchestrator.runner.gateway.errors import LIMIT_CODES, ApiError
from orchestrator.runner.gateway.fields import Body, Json, StopStrings, convert, read_body
from orchestrator.runner.gateway.request import ChatRequest
from orchestrator.runner.gateway.response_store import ResponseStore
from paceline._core.config.schema import Positive
from paceline._core.errors import text_of
from paceline._core.reply import Reply
from renderer.tool_choice import ToolChoice

_HINTS = {"thinking", "cache_control", "context_management", "diagnostics", "inference_geo", "speed"}
_ONLY: dict[str, tuple[Any, ...]] = {"mcp_servers": ([],), "container": ()}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}
_LOST_THREAD = "thread_not_found"
_SIGNATURE = "unsigned"  # some clients drop thinking that has none


class _Choice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(msgspec.Struct):
    format: Json | None = None


class _Thread(msgspec.Struct):
    type: Literal["create", "continue"]
    previous_message_id: str = ""


class _Body(Body, kw_only=True):
    messages: list[InputMessage]
    system: str | list[Json] = ""
    max_tokens: Positive | None = None
    stop_sequences: StopStrings = []
    tools: list[Json] = []
    tool_choice: _Choice = msgspec.field(default_factory=_Choice)
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: Json | None = None
    thread: _Thread | None = None


class Message(Exchange):
    """A request to /v1/messages."""

    def __init__(
        self, fields: Json, client: RendererClient, store: ResponseStore, is_count: bool = False
    ) -> None:
        body = read_body(fields, _Body, _HINTS, _ONLY)
        if body.thread and body.thread.type == "continue":
            _continue_thread(body, body.thread.previous_message_id, store)
        if not body.messages:
            raise ApiError("messages must have at least one message.")
        if body.messages[-1].role == "assistant" and not is_count:
            raise ApiError("Prefill is not supported: the last message must be a user's.")
        request = ChatRequest(
            body,
            messages_of(body.system, body.messages),
            tools_of(body.tools) or None,
            token_limit=body.max_tokens,
            tool_choice=_tool_choice(body.tool_choice),
            response_format=body.output_config.format or body.output_format,
            stop=body.stop_sequences,
        )
        super().__init__(request, client)
        self._body, self._store = body, store

    def whole(self, answers: list[Answer]) -> Json:
        (answer,) = answers
        body, reason = self._body, _stop_reason(answer.turn.reply)
        message_id, content = f"msg_{uuid.uuid4().hex}", _blocks(answer.message())
        if body.thread:
            opening = {"system": body.system, "tools": body.tools}
            reply = {"role": "assistant", "content": content}
            self._store.add(message_id, [opening, *msgspec.to_builtins(body.messages), reply])
        return {
            "id": message_id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": answer.turn.reply.stop_string if reason == "stop_sequence" else None,
            "usage": {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens},
        }

    def events(self, whole: Json) -> Iterator[bytes]:
        ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
        usage = whole["usage"] | {"output_tokens": 0}
        empty = {**whole, **dict.fromkeys(ending), "content": [], "usage": usage}
        yield event({"type": "message_start", "message": empty})
        for index, block in enumerate(whole["content"]):
            start, deltas = _in_deltas(block)
            yield event({"type": "content_block_start", "index": index, "content_block": start})
            for delta in deltas:
                yield event({"type": "content_block_delta", "index": index, "delta": delta})
            yield event({"type": "content_block_stop", "index": index})
        yield event({"type": "message_delta", "delta": ending, "usage": whole["usage"]})
        yield event({"type": "message_stop"})

    def keep_alive(self) -> bytes:
        return event({"type": "ping"})

    def error_event(self, error: ApiError) -> bytes:
        return event(anthropic_error(error))


def anthropic_error(error: ApiError) -> Json:
    """Most of its errors have no code, so ours goes in the message."""
    message = f"{text_of(error)} ({error.code})" if error.code else text_of(error)
    if error.code == LIMIT_CODES["context"]:
        message = f"prompt is too long: {message}"  # the words that clients look for
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    details = {"details": {"error_code": error.code}} if error.code == _LOST_THREAD else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}


def _continue_thread(body: _Body, message_id: str, store: ResponseStore) -> None:
    """Put back what the client has left out. If that is lost, the SDK sends it all again."""
    if not message_id.startswith("msg_") or (held := store.history(message_id)) is None:
        raise ApiError(f"No thread ends with {message_id!r:.100}.", status=404, code=_LOST_THREAD)
    if body.system or body.tools:
        raise ApiError("A thread keeps the system prompt and the tools that it was created with.")
    opening, *earlier = held
    body.system, body.tools = opening["system"], opening["tools"]
    body.messages = convert(earlier, list[InputMessage]) + body.messages


def _tool_choice(choice: _Choice) -> ToolChoice:
    if choice.type == "none":
        return ToolChoice(max_calls=0)
    name = choice.name if choice.type == "tool" else None
    return ToolChoice(choice.type != "auto", name, 1 if choice.disable_parallel_tool_use else None)


def _stop_reason(reply: Reply) -> str:
    if reply.finish == "length":
        return "max_tokens"
    if reply.tool_calls or reply.malformed:
        return "tool_use"
    return "stop_sequence" if reply.stop_string else "end_turn"


def _blocks(message: Json) -> list[Json]:
    blocks: list[Json] = []
    calls = message.get("tool_calls", ())
    if reasoning := message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": _SIGNATURE})
    if message["content"] or not calls:
        blocks.append({"type": "text", "text": message["content"]})
    for call in calls:
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return blocks


def _in_deltas(block: Json) -> tuple[Json, list[Json]]:
    """Return the block as it starts, and the deltas that fill it."""
    if block["type"] == "tool_use":
        arguments = json.dumps(block["input"], ensure_ascii=False)
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments}]
    fields = ("thinking", "signature") if block["type"] == "thinking" else ("text",)
    deltas = [{"type": f"{field}_delta", field: block[field]} for field in fields]
    return block | dict.fromkeys(fields, ""), deltas
