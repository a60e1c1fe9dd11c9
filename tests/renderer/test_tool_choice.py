import pytest

from renderer.conversation import Conversation
from renderer.tool_choice import ToolChoice
from tests.renderer.dialogues import TOOLS, call, calling, result, sample, user
from tests.renderer.stand_ins import FAMILIES, encode, for_families, load


@for_families(FAMILIES)
@pytest.mark.parametrize("is_named", [False, True])
def test_a_required_call_is_started_as_the_model_would_write_it(family, is_named):
    renderer, messages, wanted = load(family), [user("Tide?")], call(port="Brest")
    name = wanted["function"]["name"]
    conversation = Conversation(renderer)
    prompt = conversation.prompt(messages, TOOLS, ToolChoice(True, name if is_named else None))
    assert prompt.forced and prompt.ids[: -prompt.forced] == renderer.render(messages, TOOLS)

    forced = renderer.decode(prompt.ids[-prompt.forced :]).rpartition("</think>")[2].lstrip()
    _, found, rest = renderer.decode(sample(family, calling(wanted))).partition(forced)
    assert found and forced.endswith(name) == is_named
    reply = conversation.finish(prompt, encode(family, rest))
    assert [(each.name, each.arguments) for each in reply.tool_calls] == [(name, {"port": "Brest"})]
    assert (reply.content, reply.reasoning, reply.malformed) == ("", "", 0)
    assert (
        conversation.prompt([*messages, reply.message, result(reply.tool_calls[0].id, "High")], TOOLS).parent
        == 0
    )
