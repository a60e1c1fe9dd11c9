"""What the routes need of an API."""

import abc
import json
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.gateway.errors import ApiError, openai_error
from orchestrator.runner.gateway.fields import Json
from orchestrator.runner.gateway.request import ChatRequest
from orchestrator.runner.gateway.unreadable_calls import stand_in_call
from paceline._core.arrays import count
from paceline._core.records import Turn


class Answer(NamedTuple):
    """A turn, and the whole of its prompt."""

    turn: Turn
    prompt_ids: bytes

    @property
    def input_tokens(self) -> int:
        return self.turn.outside.prompt_tokens if self.turn.outside else count(self.prompt_ids)

    @property
    def output_tokens(self) -> int:
        return self.turn.outside.completion_tokens if self.turn.outside else count(self.turn.token_ids)

    def message(self) -> Json:
        """The reply in the form of chat completions, with a stand-in for each unreadable call."""
        message = self.turn.reply.message
        for _ in range(self.turn.reply.malformed):
            message.setdefault("tool_calls", []).append(stand_in_call())
        return message


class Exchange(abc.ABC):
    """One request in one API, and the way to write its reply."""

    def __init__(self, request: ChatRequest, client: RendererClient) -> None:
        self.request, self._client = request, client
        self._model = request.body.model or client.model_name

    @abc.abstractmethod
    def whole(self, answers: list[Answer]) -> Json:
        """The reply's body. There is one answer, unless the request has `n`."""

    @abc.abstractmethod
    def events(self, whole: Json) -> Iterator[bytes]:
        """Split a reply for a stream. It is parsed only when complete, so each part is one delta."""

    @abc.abstractmethod
    def keep_alive(self) -> bytes:
        """An event that adds nothing to the reply."""

    def error_event(self, error: ApiError) -> bytes:
        return event(openai_error(error))


def event(data: Json) -> bytes:
    """A server-sent event, named after the data's type if it has one."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()
