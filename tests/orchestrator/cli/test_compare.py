"""`paceline compare` of a sweep, on scripted run folders. test_reports.py has the pairing."""

import json

import msgspec
import pytest

from orchestrator import Run
from orchestrator.cli.compare import compare_evals
from paceline._core.config.resolved import to_toml
from paceline._core.config.schema import Config
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.parent import Origin
from paceline._core.runfolder.settings import record_change
from tests.support.scripted_folders import ScriptedRun, played


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    home, folders = tmp_path_factory.mktemp("sweep"), {}
    trainers = {
        "a": {"lr": 0.1},
        "b": {"lr": 0.1, "lora": {"rank": 4}},
        "c": {"lr": 0.1, "lora": {"rank": 8}},
    }
    for name, rewards in {"a": [0, 1, 0], "b": [0, 0.5], "c": [0, 1], "new": []}.items():
        run = ScriptedRun(home / name)
        for reward in rewards:
            run.evaluate([played("Q", "A", reward=reward, metrics={"tidy": reward / 2}) for _ in range(8)])
            run.step()
        folder = folders[name] = run.close()
        tables = {"run": {"dir": name}, "model": {"name": "m"}, "trainer": trainers.get(name, {})}
        config = msgspec.convert(tables, Config)
        folder.resolved_config.write_text(to_toml(config))
        if name == "c":
            record_change(folder, config, ("trainer", "lr"), 0.01)
    Origin.of(folders["a"], 1).write(folders["c"].parent_file)
    return home


@pytest.fixture
def compare(sweep, capsys, monkeypatch):
    monkeypatch.chdir(sweep)

    def compare(*names, as_json=False):
        compare_evals(list(names), as_json)
        out, compare.errors = capsys.readouterr()
        return json.loads(out) if as_json else [" ".join(line.split()) for line in out.splitlines()]

    return compare


def test_many_runs_give_a_table(compare, sweep):
    lines = compare("a", "b", "new", "c")
    assert "new has no finished eval" in compare.errors
    assert [line.split()[:3] for line in lines[1:4]] == [
        ["a", "2", "0.000"],
        ["b", "1", "0.500"],
        ["c", "1", "1.000"],
    ]
    assert "+1.000" in lines[3]
    assert lines[5:9] == [
        "held_out reply tokens turns tidy",
        "a 2.0 1.0 0.000",
        "b 2.0 1.0 0.250",
        "c 2.0 1.0 0.500",
    ]
    assert lines[lines.index("Settings that differ:") + 1 :] == [
        "trainer.lora trainer.lr trainer.lora.rank",
        "a unset 0.1 unset",
        "b set 0.1 4",
        "c set 0.01 8",
        "",
        f"c is a branch of {sweep / 'a'}, from its step 1.",
    ]


def test_the_table_as_json(compare):
    first, second, third = compare("a@best", "b:held_out@best", "c", as_json=True)
    assert (first["run"], first["version"], first["against_first"]) == ("a@best", 1, None)
    assert (second["against_first"]["difference"], second["metrics"]) == (-0.5, {"tidy": 0.25})
    assert (third["settings"]["trainer.lr"], third["parent"]["step"]) == (0.01, 1)


def test_two_runs_show_the_same_beneath_their_difference(compare):
    lines = compare("a@best", "c")
    assert {"A 2.0 1.0 0.500", "A 0.1 unset", "B 0.01 set"} <= set(lines) and "B is a branch" in lines[-1]
    assert compare("a@best", "c", as_json=True) == compare("a@1", "c", as_json=True)


def test_an_eval_of_a_runs_step_is_shown_as_that_step(compare, sweep):
    run = ScriptedRun(sweep / "on")
    run.evaluate([played("Q", "A", reward=1) for _ in range(8)])
    Origin.of(RunFolder(sweep / "a"), 70).write(run.close().evaluated_file)
    lines = compare("b", "on@70")
    assert lines[3].startswith("held_out@1 -> @70 0.500 1.000")
    assert lines[-1] == f"B scores step 70 of {sweep / 'a'}."
    assert compare("a", "b", "on")[3].split()[:2] == ["on", "70"]
    row = compare("a", "b", "on@0", as_json=True)[2]
    assert (row["step"], row["version"]) == (70, 0)
    opened = Run(sweep / "on")
    assert ([line["step"] for line in opened.evals()], len(opened.episodes(step=70))) == ([70], 8)
