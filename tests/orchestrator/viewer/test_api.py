import asyncio
import json
import shutil

import pytest

from orchestrator.results.estimates import interval
from orchestrator.results.timing import timing_line
from orchestrator.viewer import curves, search
from paceline._core.records import GroupSummary
from paceline._core.runfolder.layout import RunFolder
from tests.renderer import stand_ins
from tests.renderer.templates import HERMES
from tests.support.scripted_folders import (
    CALL,
    TIMING,
    ScriptedRun,
    at_an_endpoint,
    failed,
    played,
    scored,
    varied_run,
)
from tests.support.viewing import as_an_earlier_release, viewing


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return varied_run(tmp_path_factory.mktemp("viewer") / "run").close()


@pytest.fixture
async def get(folder):
    async with viewing(folder) as get:
        yield get


async def test_the_curves_are_the_journals_with_intervals(folder, get):
    run = await get("/api/run")
    assert (run["state"], run["step"], run["episodes"], run["failed"]) == ("done", 2, 16, 2)
    first, second = run["rewards"]["tides"]
    assert (first["last"], first["value"], second["last"], second["value"]) == (1, 0.25, 2, 0.625)
    assert first["interval"] == pytest.approx([0, 0.74], abs=1e-3)  # cut off where rewards end
    assert second["interval"] == list(interval([0.5, 0.75]))
    assert [point["interval"] for point in run["rewards"]["maps"]] == [None, None]  # one group each
    (point,), line = run["evals"]["held_out"], json.loads(folder.evals.read_text())
    assert (point["value"], point["interval"]) == (line["score"], line["ci95"])
    assert [point["value"] for point in run["metrics"]["loss"]] == [1, 0.5]
    assert run["metrics"]["timing.model_s"][1]["value"] == TIMING.model_s
    assert "rewards" not in await get(f"/api/run?known={run['revision']}")


async def test_the_totals_leave_out_what_was_played_again(tmp_path):
    run = ScriptedRun(tmp_path)
    group = run.play([failed()], "held_out", "eval")
    group.drop("retried")
    run.ledger.save(group)
    run.evaluate(scored(1.0))
    async with viewing(run.close()) as get:
        totals = await get("/api/run")
    assert (totals["episodes"], totals["failed"], totals["fates"]) == (1, 0, ["evaluated", "retried"])


async def test_a_long_run_pools_its_steps(get, monkeypatch):
    monkeypatch.setattr(curves, "MAX_POINTS", 1)
    (point,) = (await get("/api/run"))["rewards"]["tides"]
    assert (point["first"], point["last"], point["value"], point["note"]) == (1, 2, 0.4375, "4 groups")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("env=train/maps", [9, 6]),
        ("env=eval/held_out&order=oldest", [1, 2, 3]),
        ("step_min=1&step_max=1", [6, 5, 4]),
        ("step_max=0", [3, 2, 1]),
        ("reward_max=0", [9, 5, 2]),  # a failure is not a reward of 0
        ("reward_min=0.15&reward_max=0.15", [6]),
        ("stop=error", [6, 3]),
        ("stop=length", [8]),
        ("stop=timeout", [9]),
        ("stop=context", []),
        ("stop=done&step_min=2", [8, 7]),
        ("fate=no_signal", [9, 5]),
        ("fate=admitted", [10]),
        ("task=OBA&env=", [7]),
        ("order=lowest&env=eval/held_out", [2, 1, 3]),
        ("order=highest&env=eval/held_out", [1, 2, 3]),
    ],
)
async def test_filters(get, query, expected):
    assert [group["id"] for group in (await get(f"/api/groups?{query}"))["groups"]] == expected


async def test_pages_and_a_filter_that_takes_several_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "PAGE_SIZE", 4)
    monkeypatch.setattr(search, "_READING_S", -1)
    async with viewing(as_an_earlier_release(varied_run(tmp_path))) as get:
        last = await get("/api/groups?page=99")
        calls = [await get("/api/groups?stop=length") for _ in range(2)]
        assert ([group["id"] for group in last["groups"]], last["page"], last["pages"]) == (
            [1, 10],
            2,
            3,
        )  # in flight last
    assert [(each["total"], each["unread"]) for each in calls] == [(0, 1), (1, 0)]


async def test_bad_requests_say_what_is_wrong(get):
    assert "step_min" in await get("/api/groups?step_min=soon", 400)
    assert "stop" in await get("/api/groups?stop=tired", 400)
    assert await get("/api/groups/99", 404) == "This run has no group 99."
    assert await get("/api/groups/7/episodes/2/turns/0", 404) == "Group 7 has 2 episodes."


async def test_an_episode_is_a_conversation(get):
    episode = (await get("/api/groups/7"))["episodes"][0]
    assert (episode["timing"], episode["explanation"]) == (timing_line(TIMING), "It read the table.")
    first, second = (await get("/api/groups/7/episodes/0/turns/0"))["turns"]
    assert first["messages"] == [{"role": "user", "text": "High tide in Oban?"}]
    assert first["calls"] == [{"name": "tide", "arguments": [["port", "Oban"]]}]
    assert "".join(first["pieces"]) == CALL + "<|im_end|>"
    assert (first["logprobs"][:2], first["versions"][:2]) == ([-6, -0.25], [0, 1])
    assert (second["messages"], second["content"]) == ([{"role": "tool", "text": "12:40"}], "At 12:40.")


async def test_without_the_model_the_tokenizer_comes_from_the_run_or_ids_are_shown(tmp_path):
    folder = varied_run(tmp_path, model="gone/model").close()
    async with viewing(folder) as get:
        without = await get("/api/groups/7/episodes/0/turns/1")
        shutil.copytree(stand_ins.folder(HERMES), folder.version(2))
        found = await get("/api/groups/7/episodes/0/turns/1")
    assert (without["lacks_tokenizer"], found["lacks_tokenizer"]) == (True, False)
    assert (without["turns"][0]["content"], without["turns"][0]["pieces"]) == ("At 12:40.", None)
    assert found["turns"][0]["messages"][0]["text"] == "12:40"


async def test_an_outside_endpoint_needs_no_tokenizer(tmp_path):
    run = ScriptedRun(tmp_path, model="some-api-model")
    run.evaluate([at_an_endpoint("Why?", "Because.")], path="endpoint")
    async with viewing(run.close()) as get:
        found = await get("/api/groups/1/episodes/0/turns/0")
    (turn,) = found["turns"]
    assert not found["lacks_tokenizer"]
    assert (turn["messages"], turn["sampled"]) == ([{"role": "user", "text": "Why?"}], 7)


async def test_odd_groups_cost_only_themselves(tmp_path):
    run = ScriptedRun(tmp_path)
    huge = played("?", CALL.replace('"Oban"', str(2**70)), metrics={"ratio": float("nan")})
    run.play([huge, *scored(0.0)])
    run.play([played("?", "!", stop="length")] * 2)
    run.folder.group(2).write_bytes(b"torn")
    crashed = run.admit()
    crashed.summary = GroupSummary(rewards=[None] * 2, drop_reason="crashes", first_error="in flight")
    run.ledger.save(crashed)
    async with viewing(run.close()) as get:
        (turn,) = (await get("/api/groups/1/episodes/0/turns/0"))["turns"]
        assert turn["calls"][0]["arguments"] == [["port", str(2**70)]]
        assert (await get("/api/groups/1"))["episodes"][0]["metrics"] == {"ratio": None}
        assert "missing or damaged" in (await get("/api/groups/2"))["problem"]
        assert (await get("/api/groups?stop=length"))["total"] == 1  # the ledger counts stop reasons
        assert (await get("/api/groups/3"))["problem"] == "in flight"
        assert (await get("/api/groups?stop=error"))["groups"][0]["id"] == 3


async def test_an_episode_that_its_judge_failed_keeps_its_stop_reason(tmp_path):
    run = ScriptedRun(tmp_path)
    run.play([played("?", "!", reward=None, error="the judge failed")] * 2, drop_reason="judge")
    async with viewing(run.close()) as get:
        queries = ("stop=done", "stop=error", "fate=judge")
        assert [(await get(f"/api/groups?{query}"))["total"] for query in queries] == [1, 0, 1]


async def test_viewing_changes_nothing_in_the_folder(tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    varied_run(tmp_path).close()
    before = files()
    async with viewing(RunFolder(tmp_path)) as get:
        paths = ("run", "groups?stop=length", "groups/7", "groups/7/episodes/0/turns/0")
        await asyncio.gather(*(get(f"/api/{path}") for path in paths))
    assert files() == before


async def test_without_a_token_only_loopback_names_are_answered(get):
    for host in ("localhost:9000", "127.0.0.1", "[::1]:80"):
        await get("/api/run", headers={"Host": host})
    for host in ("rebound.example", "localhost.example:80", "127.0.0.1.example", "[::1"):
        for path in ("/", "/api/run"):
            await get(path, 403, headers={"Host": host})


async def test_with_a_token_any_name_is_answered_but_data_needs_the_token(folder):
    async with viewing(folder, token="sésame") as get:
        assert "<title>" in await get("/", headers={"Host": "node7.example"})
        for path in ("run", "groups", "groups/7", "groups/7/episodes/0/turns/0"):
            await get(f"/api/{path}", 401)
            await get(f"/api/{path}", 401, headers={"Authorization": "Bearer é"})
            await get(
                f"/api/{path}", headers={"Authorization": "Bearer s%C3%A9same", "Host": "node7.example"}
            )
