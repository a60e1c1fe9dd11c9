"""Makes a model call a tool by ending its prompt with the start of a call.

Constrained decoding would change the distribution that the loss assumes. Text in the prompt takes no loss.
"""

import re
from typing import NamedTuple

from renderer.chat_template.probe import QUESTION, TOOLS, tool_round, try_writing
from renderer.chat_template.writer import PromptWriter


class ToolChoice(NamedTuple):
    """What a caller asks of a reply's tool calls."""

    required: bool = False
    name: str | None = None
    """The tool that is required, if it is a particular one."""
    max_calls: int | None = None
    """Calls beyond this many are left out of the reply."""


AUTO = ToolChoice()


def call_opening(writer: PromptWriter, name: str | None) -> str:
    """Return the text that leads from a prompt into a call, or "" if the template does not show it."""
    before_name = _text_before_name(writer)
    if name is not None:
        return before_name and before_name + writer.vocabulary.shield(name)
    # The model writes the rest, since a name's first token often includes the character before it.
    opener = re.search(getattr(writer.dialect, "opener", "(?!)"), before_name)
    return before_name[: opener.end()] if opener and opener[0] else before_name.rstrip()


def _text_before_name(writer: PromptWriter) -> str:
    turn = tool_round("probe0001")[0]
    prompt = try_writing(writer, [QUESTION], TOOLS)
    text = try_writing(writer, [QUESTION, turn], TOOLS, ask_for_reply=False)
    start, end = writer.dialect.reasoning_tags
    if text.startswith(prompt):
        reply = text.removeprefix(prompt)
    elif start in prompt and text.startswith(before_reasoning := prompt.rpartition(start)[0]):
        # The prompt has reasoning tags that the history lacks.
        closing = end if prompt.rstrip().endswith(start) else ""
        reply = closing + text.removeprefix(before_reasoning).rpartition(end)[2]
    else:
        return ""
    before_name, found, _ = reply.partition(turn.calls[0].name)
    return before_name if found else ""
