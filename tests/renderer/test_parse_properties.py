import json
import re
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from renderer.dialects import cursor
from tests.renderer.dialogues import TOOLS, answer, call, calling, sample, user
from tests.renderer.stand_ins import FAMILIES, encode, for_families, load
from tests.renderer.templates import OWN_FAMILIES, QWEN3_XML

quick = settings(derandomize=True, deadline=None, database=None, max_examples=25)

FRAGMENTS = [
    "</parameter>",
    "</arg_value>",
    "</tool_call>",
    "<b>",
    "}",
    '"',
    "'",
    "\\",
    "\n",
    " ",
    "7",
    "null",
    "&amp;",
]
texts = st.lists(
    st.sampled_from(FRAGMENTS) | st.text(st.characters(codec="utf-8"), max_size=3), max_size=5
).map("x".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("abc"), inner, max_size=2),
    max_leaves=4,
)
arguments = st.fixed_dictionaries(
    {}, optional={"text": texts, "flag": st.booleans(), "data": st.fixed_dictionaries({"a": values})}
)


def parse(family, ids):
    renderer = load(family)
    return renderer.parse(ids, TOOLS, renderer.render([user("Go")], TOOLS))


def written_call(family):
    return sample(family, calling(call(name="save", text="some text", data={"a": [1]})))


PYTHON_VALUES = replace(
    QWEN3_XML, name="python_values", template=QWEN3_XML.template.replace("v | tojson", "v | string")
)


@for_families([*FAMILIES, PYTHON_VALUES])
@quick
@given(arguments=arguments)
def test_parsing_returns_the_call_that_the_template_wrote(family, arguments):
    reply = parse(family, sample(family, calling(call(name="save", **arguments))))
    assert (reply.content, reply.malformed, reply.finish) == ("", 0, "stop")
    assert [call.name for call in reply.tool_calls] == ["save"]
    assert json.dumps(reply.tool_calls[0].arguments, sort_keys=True) == json.dumps(arguments, sort_keys=True)


@for_families(FAMILIES)
@settings(quick, max_examples=10)
@given(text=texts)
def test_parsing_returns_the_answer_that_the_template_wrote(family, text):
    reply = parse(family, sample(family, answer(f"So {text}.")))
    assert (reply.content, reply.tool_calls, reply.malformed) == (f"So {text}.", [], 0)


@for_families(FAMILIES)
@settings(quick, max_examples=10)
@given(text=texts, count=st.integers(0, 2))
def test_parsing_returns_the_reasoning_text_and_calls_of_one_turn(family, text, count):
    thought = f"Hm {text}."
    count = min(count, 1) if family.dialect in ("llama3_json", "harmony") else count
    said = "" if count and family.dialect == "harmony" else "Wait."  # gpt-oss prints it as reasoning
    parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": said}]
    calls = [call(f"call0000{days}", days=days) for days in range(count)]
    if count and family.dialect == "llama3_json":  # its call is the whole reply
        parts = []
    ids = sample(family, answer(parts, tool_calls=calls))
    reply, written = parse(family, ids), load(family).decode(ids)
    assert reply.reasoning == (thought if "Hm " in written else "")
    assert reply.content == (said if "Wait." in written else "")
    assert [call.arguments for call in reply.tool_calls] == [{"days": days} for days in range(count)]


@for_families(FAMILIES)
def test_a_call_cut_anywhere_in_its_arguments_is_malformed(family):
    renderer, ids = load(family), written_call(family)
    cuts = [ids[:length] for length in range(len(ids))]
    inside = [
        cut for cut in cuts if "save" in renderer.decode(cut) and "some text" not in renderer.decode(cut)
    ]
    assert inside
    for cut in inside:
        reply = renderer.parse(cut, TOOLS, renderer.render([user("Go")]))
        assert (reply.content, reply.tool_calls, reply.malformed, reply.finish) == ("", [], 1, "length")


@for_families(OWN_FAMILIES)
@settings(quick, max_examples=60)
@given(data=st.data())
def test_parsing_never_raises(family, data):
    ids = written_call(family)
    places = st.integers(0, len(ids))
    pieces = st.tuples(places, places).map(lambda span: ids[min(span) : max(span)])
    noise = st.lists(st.integers(-1, 500) | st.just(2**40), max_size=3)
    soup = [token for piece in data.draw(st.lists(pieces | noise, max_size=8)) for token in piece]
    reply = parse(family, soup)
    assert msgspec.json.decode(msgspec.json.encode(reply), type=type(reply)) == reply
    assert len({call.id for call in reply.tool_calls}) == len(reply.tool_calls)


@for_families(OWN_FAMILIES)
def test_endless_nesting_is_not_a_call(family):
    text = load(family).decode(written_call(family)).replace("[1]", "[" * 3000 + "]" * 3000)
    reply = parse(family, encode(family, text))
    assert reply.malformed == 1 or isinstance(reply.tool_calls[0].arguments["data"], str)


@pytest.fixture
def work(monkeypatch):
    """Counts the characters that the cursor's searches and matches pass over."""
    tally = SimpleNamespace(characters=0)

    class Counting:
        def __init__(self, pattern):
            self._pattern = re.compile(pattern)

        def search(self, text, position):
            found = self._pattern.search(text, position)
            tally.characters += 1 + (found.end() if found else len(text)) - position
            return found

        def match(self, text, position):
            found = self._pattern.match(text, position)
            tally.characters += 1 + (found.end() - position if found else 0)
            return found

    monkeypatch.setattr(cursor, "re", SimpleNamespace(compile=Counting))
    monkeypatch.setattr(cursor, "_TO_NEXT_BRACKET", Counting(cursor._TO_NEXT_BRACKET))
    return tally


@for_families(OWN_FAMILIES)
def test_work_is_linear_on_hostile_input(family, work):
    renderer = load(family)
    whole = renderer.decode(written_call(family)[:-1])

    def work_per_character(text):
        work.characters = 0
        renderer._writer.dialect.parse(text, TOOLS, in_reasoning=False)
        return work.characters / len(text)

    for length in range(12, len(whole), 5):
        for ending in ("", whole):  # a closing tag that is missing, or as far away as can be
            short, long = (work_per_character(whole[:length] * repeats + ending) for repeats in (20, 120))
            assert long < 2 * short + 1
