"""Turns a written conversation into the token ids of an episode in which the model said just that.

A template's render of the whole conversation will not do: it may drop or rewrite earlier turns, and it does
not say which tokens are the model's. So each assistant message is written as the last of a short
conversation, checked by parsing it, and handed to a `Conversation` as if it had been sampled.
"""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from paceline._core.reply import Message, Reply, ToolCall, ToolSchema
from renderer.chat_template.probe import FOLLOW_UP, QUESTION, try_writing
from renderer.chat_template.writer import PromptWriter
from renderer.conversation import Conversation, Prompt
from renderer.errors import RenderError
from renderer.messages import ChatMessage, check_history, read_message
from renderer.renderer import Renderer


class WrittenTurn(NamedTuple):
    """An assistant message, as the turn in which a model would have sampled it."""

    place: int
    """Its index among the messages."""
    prompt: Prompt
    token_ids: list[int]
    reply: Reply
    lost_text: bool
    """Whether the template has no place for the text that stood beside its tool calls."""


def written_turns(
    renderer: Renderer,
    messages: Sequence[Message],
    tools: Sequence[ToolSchema] | None = None,
    max_length: int | None = None,
) -> Iterator[WrittenTurn]:
    """Raises `RenderError` for a message that this model could not have said."""
    check_history(messages)
    conversation = Conversation(renderer, max_length=max_length)
    history: list[Message] = []
    unanswered: list[tuple[str, str]] = []  # each call's id as given, and as the model has it
    earlier_calls = 0
    for index, given in enumerate(messages):
        message = read_message(given, index)
        if message.role == "tool":
            message = replace(message, call_id=_take_call_id(unanswered, message.call_id))
        if message.role != "assistant":
            history.append(message.in_openai_form())
            continue
        if not history:
            raise RenderError("messages[0] is the assistant's, but a reply needs a prompt")
        renderer._writer.vocabulary.refuse_far_too_long([message.reasoning, message.content], max_length)
        prompt = conversation.prompt(history, tools)
        try:
            token_ids = reply_ids(renderer, message, prompt, earlier_calls)
        except RenderError as error:
            raise RenderError(f"messages[{index}]: {error}") from None
        reply = conversation.finish(prompt, token_ids)
        unanswered = [(old.id, new.id) for old, new in zip(message.calls, reply.tool_calls, strict=False)]
        earlier_calls += len(message.calls)
        history.append(reply.message)
        text = _with_reasoning_apart(renderer, message).content if message.calls else ""
        lost_text = bool(text) and not _holds(renderer, renderer.decode(token_ids), text)
        yield WrittenTurn(index, prompt, token_ids, reply, lost_text)


def _take_call_id(unanswered: list[tuple[str, str]], given: str) -> str:
    """Many data sets have no ids, so a result that names none of the calls answers the next one."""
    if not unanswered:
        return given
    place = next((place for place, (old, _) in enumerate(unanswered) if old == given), 0)
    return unanswered.pop(place)[1]


def reply_ids(renderer: Renderer, message: ChatMessage, prompt: Prompt, earlier_calls: int = 0) -> list[int]:
    """What a model would sample after `prompt` to say `message`, through its stop token."""
    # Some templates print a call's id as it is, in the one form that their models write.
    calls = enumerate(message.calls, earlier_calls)
    named = [ToolCall(f"functions.{call.name}:{n}", call.name, call.arguments) for n, call in calls]
    given = replace(message, calls=named)
    message = _with_reasoning_apart(renderer, given)
    tail = renderer._tail(prompt.ids)
    if message.reasoning and tail.rstrip().endswith(renderer._writer.dialect.reasoning_tags[1]):
        raise RenderError("it has reasoning, but with these template_args the prompt has closed that")
    for text in _ways_to_write(renderer, message, given, prompt.tools, tail):
        text = _with_calls_numbered(text, named)
        ids = _through_stop(renderer, renderer._writer.vocabulary.encode_continuation(text), message)
        if _reads_back(renderer, ids, message, prompt):
            return ids
    if message.calls and message.content and message.reasoning:  # gpt-oss has one place for the two
        return reply_ids(renderer, replace(message, content=""), prompt, earlier_calls)
    raise RenderError("the chat template cannot write it so that it reads back with its reasoning and calls")


def _with_calls_numbered(text: str, calls: list[ToolCall]) -> str:
    """A template that numbers calls itself starts from 0 here, but its model counts through the episode."""
    done = ""
    for number, call in enumerate(calls):
        before, found, after = text.partition(f"functions.{call.name}:{number}<")
        if found:
            done, text = f"{done}{before}{call.id}<", after
    return done + text


def _with_reasoning_apart(renderer: Renderer, message: ChatMessage) -> ChatMessage:
    """Many data sets have the reasoning in the content, between tags."""
    reasoning, content = message.reasoning, message.content
    for start, end in (renderer._writer.dialect.reasoning_tags, ("<think>", "</think>")):
        if not reasoning and content.lstrip().startswith(start) and end in content:
            reasoning, _, content = content.lstrip().removeprefix(start).partition(end)
            content = content.lstrip()
    return replace(message, content=content, reasoning=reasoning.strip(), reasoning_is_part=True)


def _ways_to_write(
    renderer: Renderer, message: ChatMessage, given: ChatMessage, tools: list[ToolSchema], prompt_tail: str
) -> Iterator[str]:
    """`message` is `given` with its reasoning apart. The first way is the template's own."""
    writer = renderer._writer
    start, end = writer.dialect.reasoning_tags
    is_open = renderer._opens_reasoning(prompt_tail)

    def after_question(*turn: ChatMessage) -> str:
        return writer.write([QUESTION, *turn], tools, not turn).partition(QUESTION.content)[2]

    opening = after_question()
    # A template that knows nothing of reasoning prints the content's tags, with the data set's own spacing.
    for each in (message, given) if given.content != message.content else (message,):
        whole = after_question(each)
        if whole.startswith(opening) and renderer._opens_reasoning(opening) == is_open:
            yield whole.removeprefix(opening)
    # This template's prompt and history begin a turn unalike, or it leaves this reasoning out.
    plain = after_question(replace(message, reasoning=""))
    header = os.path.commonprefix([opening.partition(start)[0].partition(end)[0], plain])  # noqa: RUF071
    body = plain.removeprefix(header).lstrip().removeprefix(start).lstrip().removeprefix(end).lstrip()
    before, after, gap = _spacing_of_reasoning(writer)
    closed = f"{writer.vocabulary.shield(message.reasoning)}{after}{end}{gap}{body}"
    if is_open:
        yield closed
    else:
        yield f"{start}{before}{closed}" if message.reasoning else body


def _spacing_of_reasoning(writer: PromptWriter) -> Sequence[str]:
    """The white space that the template puts before reasoning, after it, and after its closing tag."""
    start, end = map(re.escape, writer.dialect.reasoning_tags)
    said = ChatMessage("assistant", "Said.", "Thought.", reasoning_is_part=True)
    calling = replace(said, calls=[ToolCall("functions.look:0", "look", {})])  # Gemma 4 prints it only here
    for message in (said, calling):
        text = try_writing(writer, [QUESTION, message])
        if found := re.search(rf"{start}(\s*)Thought\.(\s*){end}(\s*)", text):
            return found.groups()
    return "", "", ""


def _through_stop(renderer: Renderer, ids: list[int], message: ChatMessage) -> list[int]:
    for index, token in enumerate(ids):
        if token in renderer.stop_ids:
            return ids[: index + 1]
    # The template closes no turn, so the model stops by opening the next role's.
    writer, marked = renderer._writer, ChatMessage("tool", FOLLOW_UP.content)
    following = replace(marked, call_id=message.calls[0].id) if message.calls else FOLLOW_UP
    text = try_writing(writer, [QUESTION, message, following]).partition(FOLLOW_UP.content)[0]
    stops = [token for token in writer.vocabulary.encode(text) if token in renderer.stop_ids]
    return [*ids, stops[-1] if stops else renderer.stop_ids[0]]


def _reads_back(renderer: Renderer, ids: list[int], message: ChatMessage, prompt: Prompt) -> bool:
    parsed = renderer._parse(ids, prompt.tools, prompt.ids)
    if parsed.reasoning_is_open or not _holds(renderer, parsed.reasoning, message.reasoning):
        return False
    if message.calls:
        names = [call.name for call in parsed.calls]
        return not parsed.malformed and names == [call.name for call in message.calls]
    return _holds(renderer, renderer.decode(ids), message.content)


def _holds(renderer: Renderer, written: str, text: str) -> bool:
    """Apart from white space, which templates trim, and from what the tokenizer normalizes."""
    squeezed = "".join(written.split())
    return (
        "".join(text.split()) in squeezed
        or "".join(renderer.decode(renderer.encode(text)).split()) in squeezed
    )
