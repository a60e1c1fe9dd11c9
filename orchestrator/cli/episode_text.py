"""An episode as text for a terminal, for `paceline play` and `paceline rollouts --text`.

What a model or an env wrote is indented and escaped, so it cannot pose as a heading or act on the terminal.
"""

import json
from collections.abc import Iterator
from typing import Any

from orchestrator.cli.columns import figure, in_one_line, printable
from paceline._core.arrays import count
from paceline._core.records import EpisodeRecord, Turn
from paceline._core.reply import Message, ToolSchema
from renderer import RenderError
from renderer.messages import ChatMessage, read_message


def block(heading: str, text: str) -> list[str]:
    return [f"{in_one_line(heading)}:", *_indented(text)]


def message_lines(message: Message) -> list[str]:
    try:
        read = read_message(message, 0)
    except RenderError:  # an endpoint takes more than the renderer does, such as images
        fields = message if isinstance(message, dict) else {}
        return block(str(fields.get("role", "message")), _as_text(fields.get("content", message)))
    return ["tool result:" if read.role == "tool" else f"{read.role}:", *_body(read)]


def tools_line(tools: list[ToolSchema]) -> str:
    return in_one_line("tools: " + ", ".join(tool["function"]["name"] for tool in tools))


def reply_lines(number: int, turn: Turn) -> list[str]:
    reply = turn.reply
    tokens = turn.outside.completion_tokens if turn.outside else count(turn.token_ids)
    facts = [f"turn {number}", f"{tokens} tokens"]
    if turn.role:
        facts.append(f"role {turn.role}")
    if turn.hook != "play":
        facts.append(f"asked by {turn.hook}")
    if reply.finish == "length":
        facts.append("cut off")
    if reply.stop_string:
        facts.append(f"stopped at {reply.stop_string!r}")
    if reply.malformed:
        facts.append(f"unreadable tool calls: {reply.malformed}")
    return [in_one_line(f"assistant ({', '.join(facts)}):"), *_body(ChatMessage.of_reply(reply))]


def outcome_lines(episode: EpisodeRecord, answer: Any) -> Iterator[str]:
    """How the episode ended and what it earned, beside the task's answer."""
    if episode.error:
        yield from block(
            "failed" + (f" at {episode.error_place}" if episode.error_place else ""), episode.error
        )
    else:
        yield "reward: " + ("none" if episode.reward is None else f"{episode.reward:g}")
    for name, value in episode.metrics.items():
        yield f"  {in_one_line(name)}: {value:g}"
    for role, reward in episode.role_rewards.items():
        yield f"  role {in_one_line(role)}: {reward:g}"
    for number, turn in enumerate(episode.turns, 1):
        if turn.reward is not None:
            yield f"  turn {number}: {turn.reward:g}"
    if episode.advantage is not None and episode.reward is not None:
        yield f"advantage: {figure(episode.advantage)}"
    if not episode.error:
        yield f"stop: {episode.stop}"
    for heading, text in (
        ("judge", episode.explanation),
        ("note", episode.note),
        ("expected answer", answer),
    ):
        if text is not None:
            yield from block(heading, _as_text(text))


def _body(message: ChatMessage) -> Iterator[str]:
    if message.reasoning:
        yield "  reasoning:"
        yield from _indented(message.reasoning)
        if message.content:
            yield "  text:"
    if message.content:
        yield from _indented(message.content)
    for call in message.calls:
        yield in_one_line(f"  tool call: {call.name}({_as_text(call.arguments)})")


def _indented(text: str) -> list[str]:
    return [f"    {line}" for line in printable(text).split("\n")]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
