"""OpenAI's Responses API."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any

import msgspec

from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.gateway.apis.exchange import Answer, Exchange, event
from orchestrator.runner.gateway.apis.responses_input import messages_of, tools_of
from orchestrator.runner.gateway.errors import ApiError, openai_error
from orchestrator.runner.gateway.fields import Body, Json, read_body
from orchestrator.runner.gateway.request import ChatRequest, openai_tool_choice
from orchestrator.runner.gateway.response_store import ResponseStore
from paceline._core.config.schema import Positive

# max_tool_calls is for the tools that OpenAI runs itself.
_HINTS = {"reasoning", "include", "stream_options", "truncation", "max_tool_calls", "client_metadata"}
_ONLY: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "top_logprobs": (0,),
    "context_management": ([],),
    "conversation": (),
    "prompt": (),
}


class _Text(msgspec.Struct):
    format: Json | None = None


class _Body(Body, kw_only=True):
    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = msgspec.field(default_factory=_Text)
    max_output_tokens: Positive | None = None


class Response(Exchange):
    """A request to /v1/responses."""

    def __init__(self, fields: Json, client: RendererClient, store: ResponseStore) -> None:
        self._body = body = read_body(fields, _Body, _HINTS, _ONLY)
        given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        earlier = _history(store, body.previous_response_id) if body.previous_response_id else []
        self._items = earlier + [
            store.item(str(item["id"])) if _is_reference(item) else item for item in given
        ]
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        request = ChatRequest(
            body,
            system + messages_of(self._items),
            tools_of(body.tools) or None,
            token_limit=body.max_output_tokens,
            tool_choice=openai_tool_choice(body.tool_choice, body.parallel_tool_calls),
            response_format=body.text.format,
        )
        super().__init__(request, client)
        self._store, self._sequence, self._has_started = store, itertools.count(), False
        echoed = (
            "instructions",
            "previous_response_id",
            "tools",
            "tool_choice",
            "parallel_tool_calls",
            "max_output_tokens",
        )
        self._started: Json = {name: getattr(body, name) for name in echoed} | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
        }

    def whole(self, answers: list[Answer]) -> Json:
        (answer,) = answers
        reply, output = answer.turn.reply, _output_items(answer.message())
        if self._body.store:
            self._store.add(self._started["id"], self._items, output)
        reasoning_tokens = 0
        if reply.reasoning and not answer.turn.outside:
            reasoning_tokens = min(len(self._client.renderer.encode(reply.reasoning)), answer.output_tokens)
        usage = {
            "input_tokens": answer.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.output_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": answer.input_tokens + answer.output_tokens,
        }
        whole = self._started | {"status": "completed", "output": output, "usage": usage}
        if reply.finish == "length":
            whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return whole

    def events(self, whole: Json) -> Iterator[bytes]:
        yield self.keep_alive()
        for index, item in enumerate(whole["output"]):
            yield from self._item_events(index, item)
        yield self._event(whole["status"], response=whole)

    def keep_alive(self) -> bytes:
        created = b"" if self._has_started else self._event("created", response=self._started)
        self._has_started = True
        return created + self._event("in_progress", response=self._started)

    def error_event(self, error: ApiError) -> bytes:
        """The SDK raises on the `error` key. Other clients wait for the response to fail."""
        described = openai_error(error)["error"]
        fields = described | {"type": "error", "error": described, "sequence_number": next(self._sequence)}
        failed = self._started | {
            "status": "failed",
            "error": described | {"code": error.code or "server_error"},
        }
        return event(fields) + self._event("failed", response=failed)

    def _item_events(self, index: int, item: Json) -> Iterator[bytes]:
        is_call = item["type"] == "function_call"
        empty: Json = {"arguments": ""} if is_call else {"content": []}
        started = item | empty | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=index, item=started)
        place = {"item_id": item["id"], "output_index": index}
        if is_call:
            yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
            yield self._event(
                "function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"]
            )
        else:
            (part,) = item["content"]
            place["content_index"] = 0
            yield self._event("content_part.added", **place, part=part | {"text": ""})
            yield self._event(f"{part['type']}.delta", **place, delta=part["text"], logprobs=[])
            yield self._event(f"{part['type']}.done", **place, text=part["text"], logprobs=[])
            yield self._event("content_part.done", **place, part=part)
        yield self._event("output_item.done", output_index=index, item=item)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return event({"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields})


def _history(store: ResponseStore, response_id: str) -> list[Json]:
    if not response_id.startswith("resp_") or (items := store.history(response_id)) is None:
        message = f"Previous response with id {response_id!r:.100} not found."
        raise ApiError(message, code="previous_response_not_found", param="previous_response_id")
    return items


def _is_reference(item: Json) -> bool:
    return "id" in item and item.get("type") in ("item_reference", None) and "role" not in item


def _output_items(message: Json) -> list[Json]:
    items: list[Json] = []
    calls = message.get("tool_calls", ())
    if reasoning := message.get("reasoning_content"):
        content: list[Json] = [{"type": "reasoning_text", "text": reasoning}]
        items.append({"id": _new_id("rs"), "type": "reasoning", "summary": [], "content": content})
    if message["content"] or not calls:
        content = [{"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}]
        items.append({"id": _new_id("msg"), "type": "message", "role": "assistant", "content": content})
    for call in calls:
        items.append(
            {"id": _new_id("fc"), "type": "function_call", "call_id": call["id"], **call["function"]}
        )
    return [item | {"status": "completed"} for item in items]


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
