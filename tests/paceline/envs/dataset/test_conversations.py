"""Data sets of conversations, as SFT reads them and as an eval plays them."""

import json

import pandas as pd
import pytest

from orchestrator.runner.demonstrations import demonstration, held_out_samples
from paceline._core.arrays import ints
from paceline._core.config.tree import ConfigError
from tests.renderer.dialogues import TOOLS, answer, call, calling, result, user
from tests.renderer.stand_ins import load
from tests.renderer.templates import HERMES
from tests.support.playing import envs_of, played, tasks_of, write_jsonl

CALL = '\n<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo"}}\n</tool_call>'
WITH_TOOLS = [user("Tide?"), calling(call("1", port="Oslo")), result("1", "high"), answer("High.")]
SHAREGPT = [
    {"from": "human", "value": "Tide?"},
    {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Oslo"}}'},
    {"from": "observation", "value": "high"},
    {"from": "gpt", "value": "High."},
]
EARLIER = [user("Hi."), answer("Hello."), user("Tide?")]
ROWS = {
    "OpenAI": ({"messages": WITH_TOOLS, "tools": TOOLS}, [CALL, "High."]),
    "as JSON text": ({"messages": json.dumps(WITH_TOOLS), "tools": json.dumps(TOOLS)}, [CALL, "High."]),
    "ShareGPT": ({"conversations": SHAREGPT, "tools": json.dumps(TOOLS), "system": "Sail."}, [CALL, "High."]),
    "ShareGPT, unanswered": ({"conversations": [*SHAREGPT, SHAREGPT[0]]}, [CALL, "High."]),
    "a weight of 0": ({"messages": [user("Hi."), answer("No.", weight=0), *WITH_TOOLS[::3]]}, ["High."]),
    "a completion": ({"prompt": "Tide?", "completion": "High."}, ["High."]),
    "a completion of messages": ({"prompt": EARLIER, "completion": [answer("High.")]}, ["High."]),
    "a completion and an answer": ({"prompt": "Tide?", "completion": "High.", "answer": "1"}, ["High."]),
    "messages and an answer": ({"problem": "Tide?", "answer": "1", "messages": WITH_TOOLS[::3]}, ["High."]),
    "messages and a label": ({"messages": WITH_TOOLS[::3], "label": "sea"}, ["High."]),
    "an option's index": ({"question": "Tide?", "choices": ["low", "high"], "answer": 1}, ["B"]),
    "messages, an answer and a system": (
        {"problem": "Tide?", "answer": "1", "messages": WITH_TOOLS[::3], "system": "Go and Sail."},
        ["High."],
    ),
    "only an answer": ({"question": "Tide?", "answer": 12}, ["12"]),
}


def record_of(live, max_length=4096):
    return demonstration(live.tasks[0], live.env, load(HERMES), max_length)


def trained_text(record):
    assert record.episodes[0].error is None
    turns = [turn for turn in record.episodes[0].turns if turn.trained]
    return [load(HERMES).decode(ints(turn.token_ids).tolist()).removesuffix("<|im_end|>") for turn in turns]


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
async def test_the_assistants_messages_take_the_loss(tmp_path, name, kind):
    row, expected = ROWS[name]
    write_jsonl(tmp_path / "rows.jsonl", [row])
    pd.DataFrame([row]).to_parquet(tmp_path / "rows.parquet")
    async with envs_of(tmp_path, {"path": f"rows.{kind}"}) as envs:
        record = record_of(envs["train"])
    assert trained_text(record) == expected
    prompt = load(HERMES).decode(ints(record.episodes[0].turns[0].new_prompt_ids).tolist())
    assert ("Runs tide." in prompt, "Sail." in prompt) == ("tools" in row, "system" in row)


async def test_a_row_that_is_too_long_is_dropped_by_name(tmp_path):
    rows = [{"id": "long-one", "messages": [user("Tide?"), answer("High. " * 20)]}]
    async with envs_of(tmp_path, {"path": write_jsonl(tmp_path / "rows.jsonl", rows)}) as envs:
        (turn,) = record_of(envs["train"]).episodes[0].turns
        length = len(ints(turn.new_prompt_ids + turn.token_ids))
        fits, too_long = record_of(envs["train"], length), record_of(envs["train"], length - 1)
    assert (fits.drop_reason, too_long.drop_reason, too_long.episodes[0].turns) == (None, "too_long", [])
    assert "task long-one has more than model.max_length" in too_long.episodes[0].error


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([user("Tide?")], "needs a prompt, and then a message of the assistant's"),
        ([{"from": "narrator", "value": "Once."}], "is from 'narrator', none of human"),
        ([SHAREGPT[0], {"from": "function_call", "value": "tide()"}], "must hold a call as JSON"),
        ([user([{"type": "image_url", "image_url": "x"}]), answer("A boat.")], "text only"),
        ([user("Tide?"), answer("High.", weight=0.5)], "weight must be 0 or 1, not 0.5"),
        ([{"role": "User", "content": "Tide?"}], "has the role 'User', none of system"),
        ([user("Tide?"), answer(None)], "has neither content nor tool calls"),
        ("Tide?", "must be a list of messages"),
    ],
)
async def test_a_bad_row_stops_the_start_with_its_line(tmp_path, second, message):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": WITH_TOOLS}, {"messages": second}])
    with pytest.raises(ConfigError, match=f"line 2: .*{message}"):
        async with envs_of(tmp_path, {"path": path}):
            pass


@pytest.mark.parametrize("scorer", [{}, {"scorer": "exact"}])
async def test_an_eval_expects_the_last_reply(tmp_path, scorer):
    rows = [
        {"messages": WITH_TOOLS[:2], "tools": TOOLS},
        {"messages": [user("Sea?"), answer("<think>.</think>Low")]},
    ]
    async with envs_of(tmp_path, held={"path": write_jsonl(tmp_path / "rows.jsonl", rows)} | scorer) as envs:
        tries = [(0, CALL), (0, CALL.replace("Oslo", "Rome")), (0, ""), (1, "Low"), (1, "High")]
        rewards = [(await played(envs["eval"], reply, index=index)).reward for index, reply in tries]
    assert rewards == [1, 0, 0, 1, 0]


async def test_the_held_out_loss_is_never_on_trained_rows(tmp_path, caplog):
    rows = [{"messages": [user(f"Tide {n // 2}?"), answer(f"{n}")]} for n in range(20)]
    args = {"path": write_jsonl(tmp_path / "rows.jsonl", rows)}
    for more, most, expected in (({}, 64, 0), ({"eval_size": 3}, 64, 6), ({"eval_size": 3}, 2, 2)):
        async with envs_of(tmp_path, args | more) as envs:
            assert len(await held_out_samples("mine", envs["train"], most, load(HERMES), 512)) == expected
    assert caplog.text.count("has no held-out loss, since its eval split is trained on too") == 1


async def test_a_call_does_not_get_the_arguments_of_other_rows(tmp_path):
    calls = [call("1", port="Oslo"), call("1", "save", text="x", data={"n": 1})]
    pd.DataFrame([{"messages": [user("Go."), calling(each)]} for each in calls]).to_parquet(
        tmp_path / "a.parquet"
    )
    async with envs_of(tmp_path, {"path": "a.parquet"}) as envs:
        assert trained_text(record_of(envs["train"])) == [CALL]
        assert (await played(envs["train"], CALL)).reward == 1


async def test_a_null_in_json_text_is_kept(tmp_path):
    said = {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": null}}'}
    path = write_jsonl(tmp_path / "rows.jsonl", [{"conversations": [SHAREGPT[0], said]}])
    async with envs_of(tmp_path, {"path": path}) as envs:
        assert trained_text(record_of(envs["train"])) == [CALL.replace('"Oslo"', "null")]


TRIP = '[{"from": "Oslo", "to": "Rome"}]'


@pytest.mark.parametrize(
    ("row", "args", "prompt", "expected"),
    [
        ({"prompt": "Sea?", "messages": WITH_TOOLS[::3]}, {"scorer": "none"}, "Sea?", None),
        ({"prompt": "Sea?", "messages": WITH_TOOLS[::3]}, {"scorer": "none", "answer": ""}, "Sea?", None),
        ({"prompt": TRIP, "answer": "1"}, {}, TRIP, "1"),
        ({"prompt": "Sea?", "chosen": EARLIER}, {"scorer": "none", "answer": "chosen"}, "Sea?", EARLIER),
    ],
)
async def test_rows_that_made_tasks_before_sft_make_the_same(tmp_path, row, args, prompt, expected):
    (task,) = (await tasks_of(tmp_path, {"path": write_jsonl(tmp_path / "a.jsonl", [row])} | args))["train"]
    assert (task.prompt, task.answer) == (prompt, expected)


async def test_the_arguments_apply_to_conversations(tmp_path):
    rows = [{"messages": [user("Tide?"), answer("At noon. #### 12")], "input": "sea", "label": "x"}]
    args = {"path": write_jsonl(tmp_path / "rows.jsonl", rows), "answer_pattern": "#### (.*)"}
    async with envs_of(tmp_path, args) as envs:
        assert envs["train"].tasks[0].answer == "12"
        assert trained_text(record_of(envs["train"])) == ["At noon. #### 12"]
    for argument in ("id", "tools_column", "report_by"):
        with pytest.raises(ConfigError, match=f"no column 'nope' for args.{argument}"):
            await tasks_of(tmp_path, args | {argument: "nope"})


async def test_an_eval_that_expects_another_call_is_another_eval(tmp_path):
    fingerprints = []
    for port in ("Oslo", "Rome"):
        path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": [user("Go."), calling(call(port=port))]}])
        async with envs_of(tmp_path, held={"path": path}) as envs:
            fingerprints.append(envs["eval"].fingerprint)
    assert not fingerprints[0].has_tasks_of(fingerprints[1])
