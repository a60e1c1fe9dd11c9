"""Histories that some templates would refuse or print only in part, or that look alike."""

import pytest

from renderer.conversation import Conversation
from tests.renderer.dialogues import TOOLS, user
from tests.renderer.stand_ins import FAMILIES, encode, for_families, load
from tests.renderer.templates import HERMES


@for_families(FAMILIES)
@pytest.mark.parametrize(
    "roles",
    ["system developer user", "system user assistant system user", "user user", "user assistant user user"],
)
def test_every_message_reaches_the_prompt(family, roles):
    messages = [{"role": role, "content": f"Text{n}."} for n, role in enumerate(roles.split())]
    text = load(family).decode(load(family).render(messages))
    assert [message for message in messages if message["content"] not in text] == []


def test_call_ids_tell_apart_replies_that_differ_only_in_reasoning():
    conversation, call = Conversation(load(HERMES)), '<tool_call>{"name": "tide"}</tool_call><|im_end|>'
    prompt = conversation.prompt([user("go")], TOOLS)
    replies = [
        conversation.finish(prompt, encode(HERMES, f"<think>plan {n}</think>{call}")) for n in range(2)
    ]
    for number, reply in enumerate(replies):
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "ok"}
        history = [user("go"), reply.message | {"reasoning_content": ""}, result]
        assert conversation.prompt(history, TOOLS).parent == number
