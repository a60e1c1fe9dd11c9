"""Real tracker processes over journals that the tests write. Weights & Biases is only ever offline."""

import asyncio
import contextlib
import importlib.util
import json
import os
import runpy
import shutil
import struct
import sys
from unittest import mock

import msgspec
import psutil
import pytest

from orchestrator.cli.config_checks import checked_config
from orchestrator.daemon.trackers import pool
from orchestrator.daemon.trackers.rows import Rows
from orchestrator.results.ledger import journal
from orchestrator.results.ledger.aggregate import eval_line, step_line
from orchestrator.results.ledger.group import Group
from paceline._core.config.resolved import to_toml
from paceline._core.config.schema import Config
from paceline._core.config.tree import ConfigError
from paceline._core.records import GroupSummary, Tally, Timing
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import StepResult
from tests.support.runs import is_alive
from tests.support.workers import eventually

OFFLINE = {"project": "tests", "offline": True}
# Scripted in wandb's place, for what a server would do: remember rows, fail, hang.
SCRIPTED_WANDB = """
import json, os, pathlib, time
Settings, HOME = dict, pathlib.Path(__file__).parent

class init:
    offline = False
    def __init__(self, resume, **settings):
        assert resume == "allow"
        (HOME / "rows").touch()
        self.step = len((HOME / "rows").read_text().splitlines())
    def define_metric(self, *args, **settings): pass
    def finish(self): pass
    def log(self, row, step, commit):
        if (HOME / "hang").exists():
            (HOME / "hanging").write_text(str(os.getpid()))
            time.sleep(600)
        if step == 2 and not (HOME / "failed").exists():
            (HOME / "failed").touch()
            raise ConnectionError
        with (HOME / "rows").open("a") as file:
            print(json.dumps([step, row["step"]]), file=file)
"""


class Journals:
    def __init__(self, home, **monitor):
        tables = {"run": {"dir": str(home / "run")}, "model": {"name": "m"}, "monitor": monitor}
        self.config, self.config_file = msgspec.convert(tables, Config), home / "config.toml"
        self.config_file.write_text(to_toml(self.config))
        self.folder, self.elapsed_s = RunFolder(self.config.run.dir), 0
        self.folder.claim(self.config)

    def add(self, *steps, evaluated=None):
        for step in steps:
            self.elapsed_s += 1
            line = step_line(step, StepResult(loss=None), self._groups(step), self.elapsed_s)
            journal.append(self.folder.metrics, [line])
        if evaluated is not None:
            line = eval_line("held", evaluated, None, self._groups(evaluated), self.elapsed_s)
            journal.append(self.folder.evals, [line])

    def _groups(self, reward):
        summary = GroupSummary(rewards=[reward], timing=Timing(total_s=2))
        return [Group(id=1, split="train", env="a", draw=0, task_index=0, size=1, version=0, summary=summary)]

    @contextlib.asynccontextmanager
    async def tracked(self):
        task = asyncio.create_task(pool.TrackerPool(self.config, self.config_file).run())
        await eventually(_trackers)
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
        assert task.cancelled() and not _trackers()

    async def track_across_a_kill_and_a_restart(self, has_written):
        self.add(1, 2, evaluated=0)
        async with self.tracked():
            await eventually(has_written, 120)
            for process in _trackers():
                process.kill()
            self.add(3, 4, evaluated=2)
        async with self.tracked():
            self.add(5)


def _trackers():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("orchestrator.daemon.trackers" in child.cmdline())
    return found


@pytest.fixture
def scripted_wandb(tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text(SCRIPTED_WANDB)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *filter(None, sys.path)]))
    monkeypatch.setattr(pool, "_FIRST_DELAY_S", 0)
    return Journals(tmp_path, wandb={"project": "tests"})


def test_rows_come_in_the_same_order_live_and_afterwards(tmp_path):
    journals = Journals(tmp_path)
    rows, live = Rows(journals.folder), []
    for steps, evaluated in (((), 0), ((1, 2, 3), 2), ((4,), None)):
        journals.add(*steps, evaluated=evaluated)
        live += rows.new()
    assert live == Rows(journals.folder).new() and [row.step for row in live] == [0, 1, 2, 3, 2, 4]
    assert live[-1].numbers.items() >= {"train/reward": 4, "reward_by_env/a": 4, "timing/total_s": 2}.items()
    assert live[-2].numbers["eval/held/score"] == 2 and "train/loss" not in live[-1].numbers


async def test_a_tracker_that_fails_goes_on_from_what_the_server_has(scripted_wandb, tmp_path):
    scripted_wandb.add(1, 2, 3, evaluated=2)
    async with scripted_wandb.tracked():
        await eventually((tmp_path / "failed").exists, 120)
        await eventually(lambda: "[3, 2]" in (tmp_path / "rows").read_text(), 120)
        scripted_wandb.add(4)
    rows = list(map(json.loads, (tmp_path / "rows").read_text().splitlines()))
    assert rows == [[0, 1], [1, 2], [2, 3], [3, 2], [4, 4]]


def test_an_eval_that_is_played_again_reaches_a_server_that_has_the_old_one(tmp_path, monkeypatch):
    journals, sent = Journals(tmp_path, wandb={"project": "tests"}), []

    def log(row, step, commit):
        sent.append((step, row["step"]))

    scripted = mock.Mock(init=lambda **_: mock.Mock(step=len(sent), offline=False, log=log))
    monkeypatch.setitem(sys.modules, "wandb", scripted)
    tracker = runpy.run_module("orchestrator.daemon.trackers.wandb")["Tracker"]

    def track():
        tracker(journals.config).write(Rows(journals.folder).new())
        return sent

    journals.add(1, 2, evaluated=2)
    assert track() == [(0, 1), (1, 2), (2, 2)]
    shutil.rmtree(journals.folder.path / "wandb")
    assert len(track()) == 3
    journal.rewrite(journals.folder.evals, [])
    journals.elapsed_s += 1
    journals.add(evaluated=2)
    journals.add(3)
    assert track()[3:] == track()[3:] == [(3, 2), (4, 3)]


async def test_a_tracker_that_hangs_cannot_keep_the_run_from_ending(scripted_wandb, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_CLOSE_PATIENCE_S", 0.1)
    (tmp_path / "hang").touch()
    scripted_wandb.add(1)
    async with scripted_wandb.tracked():
        await eventually((tmp_path / "hanging").exists, 120)
        (process,) = _trackers()
    assert not is_alive(process)


def test_what_would_stop_a_tracker_is_named_before_the_run_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: name != "wandb" and find(name, *more)
    )

    def complaints(*assignments):
        with pytest.raises(ConfigError) as refusal:
            checked_config(["quickstart"], assignments, fetch_model=False)
        return [word in str(refusal.value) for word in ("'.[wandb]'", "WANDB_API_KEY", "128 characters")]

    assert complaints("monitor.wandb.project=team/mine") == [True, True, True]
    assert complaints("monitor.wandb.project=mine", "monitor.wandb.offline=true") == [True, False, False]


@pytest.mark.library(name="optional")
async def test_tensorboard_reads_every_step_once(tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    journals, folder = Journals(tmp_path, tensorboard=True), tmp_path / "run" / "tensorboard"
    left_open = reading.EventAccumulator(str(folder))
    await journals.track_across_a_kill_and_a_restart(
        lambda: folder.exists() and left_open.Reload().Tags()["scalars"]
    )
    for reader in (left_open.Reload(), reading.EventAccumulator(str(folder)).Reload()):
        assert [(each.step, each.value) for each in reader.Scalars("train/reward")] == [
            (n, n) for n in range(1, 6)
        ]
        assert [each.step for each in reader.Scalars("eval/held/score")] == [0, 2]


@pytest.mark.library(name="optional")
async def test_wandb_offline_holds_every_step_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    record_kind = pytest.importorskip("wandb.proto.wandb_internal_pb2").Record
    journals = Journals(tmp_path, wandb=OFFLINE)

    def files():
        return list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))

    await journals.track_across_a_kill_and_a_restart(files)
    (file,) = files()
    records = [record_kind.FromString(each) for each in _leveldb_records(file.read_bytes())]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in records
        if each.HasField("history")
    ]
    assert [(row["step"], row.get("train/reward"), row.get("eval/held/score")) for row in rows] == [
        *((1, 1, None), (2, 2, None), (0, None, 0)),
        *((3, 3, None), (4, 4, None), (2, None, 2), (5, 5, None)),
    ]


def _leveldb_records(data):
    """wandb has no public reader for its files. They have a header of 7 bytes, and so does each piece."""
    block, at, record = 32768, 7, b""
    while at < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole one, or the last piece
            yield record
            record = b""
        at += left if (left := -at % block) < 7 else 0


def test_rows_have_each_envs_figures_under_a_bounded_count_of_names(tmp_path):
    folder = Journals(tmp_path).folder
    for step in (1, 2):
        own = {name: Tally(step, 1) for name in ("part", *(f"task {step}.{n}" for n in range(80)))}
        summary = GroupSummary(rewards=[1], metrics=own, turns=Tally(3, 1), stops={"done": 1})
        groups = [
            Group(id=1, split="train", env="a", draw=0, task_index=0, size=1, version=0, summary=summary)
        ]
        result = StepResult(sft_loss=0.5, held_out_loss={"a": 2.0})
        journal.append(folder.metrics, [step_line(step, result, groups, step)])
    journal.append(folder.evals, [eval_line("held", 2, None, groups, 3)])
    numbers = {name: value for row in Rows(folder).new() for name, value in row.numbers.items()}
    expected = {
        "envs/a/metrics/part": 2,
        "envs/a/turns": 3,
        "envs/a/stops/length": 0,
        "envs/a/tasks/solved": 1,
    }
    expected |= {"train/sft_loss": 0.5, "held_out_loss/a": 2, "eval/held/metrics/part": 2}
    assert expected.items() <= numbers.items()
    assert sum(name.startswith("envs/a/metrics/") for name in numbers) == 100
