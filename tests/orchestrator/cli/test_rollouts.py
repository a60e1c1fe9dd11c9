"""`paceline rollouts`, on scripted run folders."""

import contextlib
import json
import tracemalloc

import pytest

from orchestrator.cli.rollouts import print_rollouts, rollouts
from paceline._core.arrays import pack_floats, pack_ints
from paceline._core.config.tree import ConfigError
from paceline._core.records import EpisodeRecord, Turn
from tests.support.scripted_folders import (
    CALL,
    ScriptedRun,
    at_an_endpoint,
    failed,
    played,
    scored,
    varied_run,
)


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    return varied_run(tmp_path_factory.mktemp("varied")).close().path


@pytest.mark.parametrize(
    ("wanted", "ids"),
    [
        ({"env": "maps"}, [6, 9]),
        ({"step": "0"}, [1, 2, 3]),
        ({"step": "1-2", "env": "tides"}, [4, 5, 7, 8]),
        ({"step": "2-"}, [7, 8, 9]),
        ({"task": "oban"}, [7]),
        ({"split": "eval"}, [1, 2, 3]),
    ],
)
def test_filters(varied, capsys, wanted, ids):
    rollouts(varied, **wanted)
    assert [int(line.split()[0]) for line in capsys.readouterr().out.splitlines()] == ids


def test_no_match_is_said(varied, capsys):
    rollouts(varied, env="mapz")
    out, err = capsys.readouterr()
    assert not out and "did you mean maps?" in err


@pytest.mark.parametrize(
    "wrong", [{"step": "x"}, {"step": "3-1"}, {"min_reward": 0}, {"as_json": True, "as_text": True}]
)
def test_wrong_options_are_refused(varied, wrong):
    with pytest.raises(ConfigError):
        rollouts(varied, **wrong)


def test_records_with_only_ids_an_endpoints_turns_or_no_turns_all_give_messages(tmp_path, capsys):
    only_ids = played("High tide?", CALL, "12:40", "At\x1b[2J noon.", note="Close.")
    only_ids.turns[0].teacher_logprobs = pack_floats([-0.5, -1])
    run, asked = ScriptedRun(tmp_path), [{"role": "user", "content": "Never asked?"}]
    run.play([only_ids], answer="12:40")
    run.play([at_an_endpoint("Far?", "Yes.")], split="eval")
    run.play([failed()], prompt=asked)
    run.close()

    rollouts(tmp_path, as_json=True)
    decoded, outside, unplayed = map(json.loads, capsys.readouterr().out.splitlines())
    (episode,) = decoded["episodes"]
    assert [each["role"] for each in episode["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert decoded["prompt"] == episode["messages"][:1] == [{"role": "user", "content": "High tide?"}]
    assert [turn["teacher_logprobs"] for turn in episode["turns"]] == [[-0.5, -1], []]
    assert (decoded["answer"], unplayed["prompt"]) == ("12:40", asked)
    assert outside["episodes"][0]["messages"][1] == {"role": "assistant", "content": "Yes."}

    rollouts(tmp_path, as_text=True)
    text = capsys.readouterr().out
    for expected in ("user:\n    High tide?", 'tool call: tide({"port": "Oban"})', "At\\x1b[2J noon."):
        assert expected in text
    for expected in ("note:\n    Close.\nexpected answer:\n    12:40", "    Far?", "Never asked?\nfailed:"):
        assert expected in text


def test_a_long_group_is_printed_whole_but_never_held_whole(tmp_path):
    reply = scored(1)[0].turns[0].reply
    turns = [
        Turn(
            parent=n - 1 if n else None, new_prompt_ids=pack_ints([1000 + n] * 20), temperature=1, reply=reply
        )
        for n in range(200)
    ]
    run = ScriptedRun(tmp_path / "run")
    run.play([EpisodeRecord(reward=1, turns=turns), failed()])
    run.admit()
    folder, printed = run.close(), tmp_path / "printed"

    tracemalloc.start()
    try:
        with printed.open("w") as file, contextlib.redirect_stdout(file):
            print_rollouts(folder, as_json=True)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    long, waiting = map(json.loads, printed.read_text().splitlines())
    ids = [1000 + n for n in range(200) for _ in range(20)]
    assert [turn["prompt_ids"] for turn in long["episodes"][0]["turns"]] == [
        ids[: 20 * (n + 1)] for n in range(200)
    ]
    assert long["episodes"][1]["turns"] == waiting["episodes"] == []
    assert peak_bytes < printed.stat().st_size
