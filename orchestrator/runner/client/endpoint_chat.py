"""Evals at an outside endpoint."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import aiohttp
import msgspec

from orchestrator.runner.client.deadline import EpisodeDeadline
from orchestrator.runner.client.rendering import PolicyModel
from orchestrator.runner.client.session import ModelFailed, TurnOptions
from paceline._core.config.schema import EndpointConfig
from paceline._core.endpoint.client import ContextFull, EndpointClient, EndpointFailed
from paceline._core.endpoint.completion import Completion, Usage
from paceline._core.records import OutsideTurn, Turn
from paceline._core.reply import Message, ToolSchema
from paceline._core.sizes import check_size
from paceline.episode import EpisodeLimit
from renderer.messages import check_history
from renderer.tool_choice import ToolChoice


class EndpointChat:
    """One session's chats at an OpenAI-compatible endpoint, which renders and parses for itself."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        endpoint: EndpointConfig,
        template_args: dict[str, Any],
        policy: PolicyModel,
    ) -> None:
        self._client = EndpointClient(http, endpoint.url, endpoint.api_key_env)
        self._model, self._template_args = endpoint.model, template_args
        self._policy = policy

    async def answer(
        self, messages: Sequence[Message], tools: list[ToolSchema] | None, options: TurnOptions
    ) -> Turn:
        sampling = options.sampling
        check_history(messages)
        check_size([*messages, *(tools or ())], "a chat's messages and tools", math.inf)
        history = msgspec.to_builtins(list(messages), enc_hook=_sdk_object)
        optional = {"tools": tools, "chat_template_kwargs": self._template_args}
        limits = {"max_tokens": sampling.max_tokens, "top_k": sampling.top_k, "stop": sampling.stop}
        body = {"model": self._model, "messages": history, "temperature": sampling.temperature}
        body |= {name: value for name, value in (*optional.items(), *limits.items()) if value}
        if sampling.top_p < 1:
            body["top_p"] = sampling.top_p
        if tools:
            body |= _choice_fields(options.tool_choice)
        try:
            completion = await self._complete(body, options.deadline)
        except ContextFull as error:
            raise EpisodeLimit("context", str(error)) from None
        except EndpointFailed as error:
            raise ModelFailed(str(error)) from None
        replies = [index for index, message in enumerate(history) if message.get("role") == "assistant"]
        new_messages = history[max(replies, default=-1) + 1 :]
        usage = completion.usage or Usage()
        outside = OutsideTurn(new_messages, usage.prompt_tokens, usage.completion_tokens)
        return Turn(temperature=sampling.temperature, reply=completion.reply, outside=outside)

    def full_text(self, turn: Turn) -> str:
        """An endpoint returns the reasoning apart, so put it back in the most common tags."""
        reply = turn.reply
        return f"<think>\n{reply.reasoning}\n</think>\n{reply.content}" if reply.reasoning else reply.content

    def count_tokens(
        self, messages: Sequence[Message], tools: list[ToolSchema] | None, choice: ToolChoice
    ) -> int:
        """An endpoint counts only as it answers, so this is by the tokenizer of `model.name`."""
        return self._policy.count_tokens(messages, tools)

    async def _complete(self, body: dict[str, Any], deadline: EpisodeDeadline) -> Completion:
        left_s = deadline.left_s

        def backing_off() -> AbstractContextManager[None]:
            deadline.refund(max(0.0, left_s - deadline.left_s))  # the request that failed
            return deadline.paused()

        return await self._client.complete(body, backing_off)


def _choice_fields(choice: ToolChoice) -> dict[str, Any]:
    fields: dict[str, Any] = {"parallel_tool_calls": False} if choice.max_calls == 1 else {}
    if choice.name:
        fields["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
    elif choice.required or choice.max_calls == 0:
        fields["tool_choice"] = "required" if choice.required else "none"
    return fields


def _sdk_object(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"a message cannot hold a {type(value).__name__}")
    return value.model_dump(exclude_none=True)
