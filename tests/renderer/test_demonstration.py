"""Written conversations as turns, for every template."""

import re

import pytest

from renderer import Renderer
from renderer.conversation import Conversation
from renderer.demonstration import written_turns
from renderer.errors import FarTooLong, RenderError
from tests.renderer.dialogues import SYSTEM, TOOLS, answer, call, calling, result, sample, user
from tests.renderer.stand_ins import FAMILIES, REAL_FAMILIES, folder, for_families, load
from tests.renderer.templates import GEMMA4, GLM, HERMES, KIMI, LLAMA, PLAIN, QWEN3_XML

CHAT = [SYSTEM, user("Tide?"), answer("High at 12."), user("And then?"), answer("Low.\n\nAt 18.")]
THINKING = [user("Tide?"), answer("High.", reasoning_content="Moon."), user("Why?")]
THINKING += [answer("Gravity.", reasoning_content="Pull, mostly.")]
CALLS = [
    user("Tide?"),
    calling(call("call_7", port="Oslo", days=2)),
    result("call_7", "high"),
    answer("High."),
]


def said(turns):
    return [(each.reply.content, each.reply.reasoning) for each in turns]


@for_families(FAMILIES)
@pytest.mark.parametrize("reasoning", ["keep", "template"])
@pytest.mark.parametrize("messages", [CHAT, THINKING, CALLS], ids=["chat", "thinking", "calls"])
def test_the_turns_are_those_of_an_episode_in_which_the_model_said_the_same(family, reasoning, messages):
    renderer, tools = load(family, reasoning=reasoning), TOOLS if messages is CALLS else None
    replies = [each for each in messages if each["role"] == "assistant"]
    try:
        turns = list(written_turns(renderer, messages, tools))
    except RenderError as error:
        assert messages is THINKING and "the prompt has closed that" in str(error)
        return
    assert said(turns) == [(each["content"], each.get("reasoning_content", "")) for each in replies]

    episode, history, pending = Conversation(renderer), [], iter(turns)
    for message in messages:
        if message["role"] == "assistant":
            turn, prompt = next(pending), episode.prompt(history, tools)
            assert prompt.ids == turn.prompt.ids
            stops = [token in renderer.stop_ids for token in turn.token_ids]
            assert stops.index(True) == len(stops) - 1
            message = episode.finish(prompt, turn.token_ids).message
        elif message["role"] == "tool":
            message = message | {"tool_call_id": history[-1]["tool_calls"][0]["id"]}
        history.append(message)
    if messages is CALLS:
        assert [(each.name, each.arguments) for each in turns[0].reply.tool_calls] == [
            ("tide", {"port": "Oslo", "days": 2})
        ]


@for_families(FAMILIES)
def test_a_reply_is_what_the_template_writes_for_a_last_turn(family):
    (turn,) = written_turns(load(family), [user("Go on."), answer("High at 12.")], TOOLS)
    squeezed = [
        "".join(load(family).decode(ids).split()) for ids in (turn.token_ids, sample(family, CHAT[2]))
    ]
    assert squeezed[0].removeprefix("<think>") == squeezed[1].removeprefix("<think>")


def test_earlier_reasoning_takes_loss_even_where_the_template_drops_it():
    kept, dropped = (
        list(written_turns(load(HERMES, reasoning=how), THINKING)) for how in ("keep", "template")
    )
    text = load(HERMES).decode
    assert text(dropped[0].token_ids) == "<think>Moon.</think>High.<|im_end|>"
    assert dropped[1].prompt.parent is None and "Moon" not in text(dropped[1].prompt.ids)
    assert kept[1].prompt.parent == 0 and "Moon" in text(kept[1].prompt.ids)


def test_what_the_prompt_has_opened_is_not_written_again():
    (turn,) = written_turns(load(QWEN3_XML), [user("Tide?"), answer("<think>\nMoon.\n</think>\n\nHigh.")])
    assert load(QWEN3_XML).decode(turn.token_ids) == "Moon.</think>High.<|im_end|>"


def test_a_model_that_closes_no_turn_stops_with_the_next_role():
    turns = written_turns(load(GLM), CALLS, TOOLS)
    assert [load(GLM).decode(each.token_ids[-1:]) for each in turns] == ["<|observation|>", "<|user|>"]


def test_text_that_spells_a_stop_token_stays_text():
    (turn,) = written_turns(load(PLAIN), [user("Spell it."), answer("It is <|im_end|>, you see.")])
    assert turn.reply.content == "It is <|im_end|>, you see."


def test_what_the_model_could_not_have_said_is_refused_or_marked():
    with pytest.raises(RenderError, match=r"messages\[1\]: .*one call at a time"):
        list(written_turns(load(LLAMA), [user("Go."), calling(call("a"), call("b"))], TOOLS))
    with pytest.raises(RenderError, match="a reply needs a prompt"):
        list(written_turns(load(PLAIN), [answer("Hello.")]))
    with pytest.raises(FarTooLong):
        list(written_turns(load(PLAIN), [user("Go."), answer("a b " * 100_000)], max_length=100))
    (turn,) = written_turns(load(LLAMA), [user("Go."), answer("I look.", tool_calls=[call()])], TOOLS)
    assert turn.lost_text


BY_NAME = REAL_FAMILIES | {f"own {each.name}": each for each in (GEMMA4, KIMI, LLAMA)}


def with_a_template(cases):
    """Leaves out those for real templates, where these are not beside the checkout."""
    return [case for case in cases if case[0] in BY_NAME]


def renderer_of(name, **template_args):
    return Renderer.load(folder(BY_NAME[name]), template_args=template_args)


@pytest.mark.parametrize(
    ("name", "message", "expected"),
    with_a_template(
        [
            ("own gemma4", THINKING[1], "<|channel>thought\nMoon.<channel|>High.<turn|>"),
            ("gemma4", THINKING[1], "<|channel>thought\nMoon.\n<channel|>High.<turn|>"),
            ("minimax_m2", answer("High."), "\n</think>\n\nHigh.[e~["),
            (
                "smollm3",
                answer("<think>\nMoon.\n</think>\nHigh."),
                "<think>\nMoon.\n</think>\nHigh.<|im_end|>",
            ),
        ]
    ),
)
def test_reasoning_is_spaced_as_the_template_or_else_the_data_has_it(name, message, expected):
    renderer = renderer_of(name, enable_thinking=True)
    (turn,) = written_turns(renderer, [user("Tide?"), message])
    assert renderer.decode(turn.token_ids) == expected


WITHOUT_IDS = [user("Go."), calling(call(""), call("", "save")), result("", "high"), result("", "saved")]
WITHOUT_IDS += [calling(call("")), result("", "low"), answer("Done.")]


@pytest.mark.parametrize(
    ("name", "pattern", "expected"),
    with_a_template(
        [
            ("own kimi_k2", r"result \d of functions\.(\w+)", ["tide", "save", "tide"]),
            ("gemma4", r"(?:call|response):(\w+)", ["tide", "save", "tide", "save", "tide", "tide"]),
            ("kimi_k2", r"functions\.\w+:(\d)", list("010122")),
            ("kimi_k2_orig", r"functions\.\w+:(\d)", list("010122")),
        ]
    ),
)
def test_results_answer_their_own_calls_which_are_counted_through_the_episode(name, pattern, expected):
    renderer = renderer_of(name)
    *_, last = written_turns(renderer, WITHOUT_IDS, TOOLS)
    assert re.findall(pattern, renderer.decode(last.prompt.ids)) == expected


@pytest.mark.parametrize("name", sorted({"own llama3_json", "gpt_oss", "llama3_1"} & BY_NAME.keys()))
def test_text_with_no_place_beside_reasoning_and_a_call_is_marked(name):
    message = answer("I look.", reasoning_content="Moon.", tool_calls=[call()])
    (turn,) = written_turns(renderer_of(name), [user("Go."), message], TOOLS)
    assert (turn.lost_text, turn.reply.reasoning, len(turn.reply.tool_calls)) == (True, "Moon.", 1)
