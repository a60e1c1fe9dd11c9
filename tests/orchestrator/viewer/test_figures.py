"""The JSON behind several runs, their events, the curves by env, failures and one task's visits."""

import json

import msgspec
import pytest

from orchestrator.viewer import curves
from orchestrator.viewer.comparison import differing_keys
from paceline._core.config.schema import Config
from paceline._core.records import EpisodeRecord
from paceline._core.runfolder.settings import record_change
from tests.support.scripted_folders import ScriptedRun, scored, varied_run
from tests.support.viewing import (
    as_an_earlier_release,
    collapse_and_branch,
    recipes_run,
    record_config,
    viewing,
)


async def values(get, name):
    found = await get(f"/api/figure?name={name}")
    return {(each["env"], each["part"]): [point["value"] for point in each["points"]] for each in found}


async def test_configs_differ_without_their_secrets_and_each_run_answers_for_itself(tmp_path):
    bare = ScriptedRun(tmp_path / "bare").close()
    async with viewing(*collapse_and_branch(tmp_path), bare) as get:
        runs, branch = await get("/api/runs"), await get("/api/run?run=1")
        assert (await get("/api/groups/1/episodes/0/turns/0?run=1"))["turns"][0][
            "content"
        ] == "In the branch."
        assert await get("/api/run?run=3", 404) == "The viewer has no run 3."
    assert runs["names"] == ["hot", "cool", "bare"]
    assert runs["differences"] == [
        {"key": "train.envs.tides.args.token", "values": ["unset", "'<secret hidden>'", "not recorded"]},
        {"key": "trainer.lr", "values": ["0.01", "0.001", "not recorded"]},
    ]
    assert (branch["origin"], [point["last"] for point in branch["rewards"]["tides"]]) == (2, [3, 4, 5])
    assert branch["events"] == [{"step": 2, "kind": "branch", "text": "Branched from hot@2"}]


async def test_events_are_placed_by_step_and_damaged_ones_left_out(tmp_path):
    folder = varied_run(tmp_path).close()
    record_change(folder, record_config(folder, 0.01), ("inference", "urls"), ["http://me:hunter2@localhost"])
    change = {"first_step": 3, "at": 0, "changes": {"trainer.lr": {"was": 0.01, "now": None}}}
    folder.changes.write_bytes(b"\xff{torn\n" + json.dumps(change).encode())
    fault = {"at": folder.identity().created_at + 15, "role": "worker", "cause": "it was killed"}
    folder.faults.write_text(json.dumps(fault))  # steps 1 and 2 ended after 10 and 20 s
    folder.parent_file.write_text("{")
    async with viewing(folder) as get:
        run = await get("/api/run")
    assert run["problem"] is None
    assert [(event["step"], event["text"]) for event in run["events"]] == [
        (0, "Set inference.urls to ['http://me:<secret hidden>@localhost']"),
        (1, "Replaced the worker: it was killed"),
        (2, "Resumed with trainer.lr: 0.01 → unset"),
    ]


async def test_a_count_that_a_step_lacks_is_zero_also_when_steps_are_pooled(tmp_path, monkeypatch):
    async with viewing(varied_run(tmp_path).close()) as get:
        stops, tasks = await values(get, "train/stops"), await values(get, "train/tasks")
        assert (stops["tides", "length"], stops["maps", "timeout"]) == ([0, 0.25], [0, 1])
        assert (tasks["tides", "mixed"], tasks["tides", "unsolved"]) == ([0.5, 1], [0.5, 0])
        assert await values(get, "train/turns") == {("maps", ""): [1, 1], ("tides", ""): [1, 1.25]}
        assert await values(get, "train/failures") == {("maps", "TimeoutError"): [1, 0]}
        assert await values(get, "train/nothing") == {}
        monkeypatch.setattr(curves, "MAX_POINTS", 1)
        assert (await values(get, "train/stops"))["tides", "length"] == [0.125]


async def test_an_envs_hundred_metrics_are_named_and_sent_one_at_a_time(tmp_path):
    async with viewing(recipes_run(tmp_path)) as get:
        run = await get("/api/run")
        assert sum(name.startswith("train/metrics.") for name in run["figures"]) == 100
        assert not any("part" in name for name in run["metrics"])
        assert (run["episodes"], run["failed"], list(run["rewards"])) == (8, 0, ["debate"])
        assert await values(get, "train/metrics.part10") == {("debate", ""): [5]}
        assert await values(get, "eval/metrics.part10") == {("debate", ""): [10]}
        assert (await values(get, "eval/tasks"))["debate", "solved"] == [pytest.approx(2 / 3)]
        assert await values(get, "held_out_loss") == {("lessons", ""): [2.75]}
        assert (await get("/api/groups?stop=done&env=train/lessons"))["groups"][0]["unscored"] == 1


async def test_failures_are_counted_by_class_and_place(tmp_path):
    run = ScriptedRun(tmp_path)
    for errors in ([("KeyError: 1", 5), ("KeyError: 2", 9)], [("KeyError: 3", 5), ("OSError: full", 5)]):
        run.play(
            [EpisodeRecord(error=text, error_place=f"e.py:{line}", stop="error") for text, line in errors]
        )
    async with viewing(run.close()) as get:
        counts = {each["cause"]: each["count"] for each in (await get("/api/run"))["failures"]}
        listed = await get("/api/groups", params={"cause": "KeyError at e.py:9"})
    assert counts == {"KeyError at e.py:5": 2, "KeyError at e.py:9": 1, "OSError at e.py:5": 1}
    assert [group["id"] for group in listed["groups"]] == [1]


async def test_a_tasks_visits_are_those_of_its_whole_id_in_its_env(tmp_path):
    run = ScriptedRun(tmp_path)
    for reward in (0.0, 1.0):
        for env, task in (("tides", "t1"), ("tides", "t10"), ("maps", "t1")):
            run.play(scored(0.0, reward), env=env, task=task)
        run.step()
    async with viewing(run.close()) as get:
        visits = await get("/api/visits?env=train/tides&task_id=t1")
        held = await get("/api/groups?env=train/maps&held=1,99")
        assert "held" in await get("/api/groups?held=1,x", 400)
    assert [(each["group"], each["step"], each["reward"]) for each in visits] == [(1, 1, 0), (4, 2, 0.5)]
    assert [group["id"] for group in held["held"]] == [1]


async def test_a_folder_of_an_earlier_release_has_no_curves_by_env_and_opens_whole(tmp_path):
    async with viewing(as_an_earlier_release(varied_run(tmp_path))) as get:
        run = await get("/api/run")
        groups = [await get(f"/api/groups/{number}") for number in range(1, 10)]
        assert await values(get, "train/failures") == {}
    assert (run["problem"], run["figures"], run["episodes"]) == (None, ["eval/tasks"], 16)
    assert [(each["env"], each["count"]) for each in run["failures"]] == [
        ("eval/held_out", 1),
        ("train/maps", 1),
    ]
    assert all(group["episodes"] and group["answer"] is None for group in groups)


def test_runs_may_differ_within_a_table_that_the_first_lacks():
    trainers = ({}, {"lora": {"rank": 4}}, {"lora": {"rank": 8}})
    tables = {"run": {"dir": "r"}, "model": {"name": "m"}}
    configs = [msgspec.convert(tables | {"trainer": each}, Config) for each in trainers]
    ranks = {"key": "trainer.lora.rank", "values": ["unset", "4", "8", "not recorded"]}
    assert ranks in differing_keys([*configs, None])
