"""What a supervisor takes for a sign of life, and how it reaches it."""

import contextlib
import os
import sys
import time

import msgspec
import pytest
import torch

from orchestrator.supervisor.child import Child, ProcessSpec
from orchestrator.supervisor.watchdog import Watchdog
from paceline._core.config.schema import Config, OrchestratorConfig
from paceline._core.models.loading import weight_tensors
from paceline._core.process import heartbeat
from paceline._core.process.children import new_mark, python_command
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import StepResult
from tests.support.learners import config_of, learner_of, one_rank
from tests.support.runs import wait_until
from trainer.checkpoints import Checkpoints
from trainer.publishing import Publisher

BEATS_ONCE = """
import os, pathlib, sys, time
from paceline._core.process.heartbeat import Heartbeat

Heartbeat().beat()
with open(os.environ["PACELINE_STORE_FILE"], "a") as store:
    store.write(os.environ["RANK"])
while len(pathlib.Path(store.name).read_text()) < 2:
    time.sleep(0.01)
pathlib.Path(sys.argv[1]).touch()
time.sleep(600)
"""

ONLY_THE_SECOND_WORKS = """
import os, threading, time
from paceline._core.process.heartbeat import last_progress, note_progress
from trainer.ranks import Ranks
from trainer.relay import start_relay

ranks, stop = Ranks(), threading.Event()
start_relay(ranks, stop)
if ranks.is_first:
    while not last_progress():
        time.sleep(0.01)
    stop.set()
while not stop.wait(0.01):
    note_progress()
ranks.barrier()
time.sleep(3)
heard_at = last_progress()
time.sleep(1)
assert last_progress() == heard_at
ranks.barrier()
os._exit(0)
"""


@contextlib.contextmanager
def two_ranks(run_dir, script, *arguments):
    (run_dir / "live").mkdir(parents=True)
    config = msgspec.convert({"run": {"dir": str(run_dir)}, "model": {"name": "-"}}, Config)
    command = python_command("orchestrator.supervisor.ranks", 2, sys.executable, "-c", script, *arguments)
    on_loopback = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    spec = ProcessSpec("trainer", "trainer", command, on_loopback, beat_patience_s=0.5, meets_in_file=True)
    child = Child(spec, config, new_mark(), None)
    try:
        yield child
    finally:
        child.reap()


def test_ranks_beat_and_meet_through_their_launcher_with_no_file_in_any_folder(tmp_path, monkeypatch):
    folders = run_dir, scratch = tmp_path / "run", tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with two_ranks(run_dir, BEATS_ONCE, tmp_path / "met") as child:
        wait_until((tmp_path / "met").exists)
        assert [path for folder in folders for path in folder.rglob("*") if path.is_file()] == []
        wait_until(lambda: child.kill_if_stuck() or not child.is_running)
        assert child.reap().text == "it was silent for 0.5 s"


@pytest.mark.slow
def test_the_first_rank_hears_of_anothers_progress_for_as_long_as_it_lasts(tmp_path):
    with two_ranks(tmp_path, ONLY_THE_SECOND_WORKS) as child:
        wait_until(lambda: not child.is_running)
        assert child.reap() is None


@pytest.fixture
def heartbeat_file(tmp_path, monkeypatch):
    (path := tmp_path / "heartbeat").touch()
    monkeypatch.setenv(heartbeat.FILE_VARIABLE, str(path))
    return path


@pytest.mark.parametrize(
    ("has_started", "patience_s", "reason"),
    [(True, 10, "it was silent for 10 s"), (False, 20, "it did not start within 20 s")],
)
def test_progress_counts_as_life_and_its_end_as_a_hang(
    heartbeat_file, monkeypatch, has_started, patience_s, reason
):
    now = 1
    monkeypatch.setattr(time, "monotonic", lambda: now)
    watchdog = Watchdog("orchestrator", os.getpid(), heartbeat_file, 10, OrchestratorConfig(give_up_s=20))
    if has_started:
        heartbeat.Heartbeat().beat()
    reasons = []
    for _ in range(5):
        now += patience_s - 1
        reasons.append(watchdog.stall_reason())
        time.sleep(0.02)  # file times are coarse
        heartbeat.note_progress()
        reasons.append(watchdog.stall_reason())
    now += patience_s + 1
    assert not any(reasons) and watchdog.stall_reason() == reason


def test_the_watchdog_seldom_scans_a_healthy_child_and_still_finds_it_frozen(heartbeat_file, monkeypatch):
    now, frozen_from, scans = 0, 301, []
    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(
        "orchestrator.supervisor.watchdog.is_frozen", lambda *_, **__: scans.append(now) or now >= frozen_from
    )
    watchdog = Watchdog("trainer", os.getpid(), heartbeat_file, None, OrchestratorConfig(silence_s=120))
    while not (reason := watchdog.stall_reason()) and now < 1000:
        now += 0.5
    assert reason == "it was frozen for 120 s" and 120 <= now - frozen_from <= 126
    assert len([at for at in scans if at < 300]) == 50


def test_a_publish_and_each_use_of_a_checkpoint_show_progress_at_every_tensor(
    tmp_path, tiny_model, heartbeat_file, monkeypatch
):
    def signs_during(*jobs):
        renewed = []
        with monkeypatch.context() as patch:
            patch.setattr(os, "utime", renewed.append)
            for job in jobs:
                job()
        return renewed.count(str(heartbeat_file))

    learner = learner_of(tiny_model)
    state = {"model": {str(number): torch.ones(9) for number in range(50)}}
    publisher = Publisher(learner.policy, config_of(tiny_model, tmp_path), one_rank(), lambda version: None)
    signs = signs_during(lambda: publisher.publish(1, StepResult(loss_tokens=1)), publisher.wait)
    files = list(RunFolder(tmp_path).version(1).iterdir())
    assert signs >= len(weight_tensors(learner.policy.model)) + len(files)

    checkpoints = Checkpoints(RunFolder(tmp_path), one_rank(), keep=1)
    assert signs_during(lambda: checkpoints.save(state, 1)) >= 50
    assert signs_during(lambda: checkpoints.save_in_background(state, 2), checkpoints.wait) >= 50
    assert signs_during(lambda: checkpoints.load(state, 2)) >= 50
