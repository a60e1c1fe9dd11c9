"""Faults that pass cost neither tasks nor the run. Worker and trainer are scripted."""

import errno
import os
import re
import signal
import subprocess
import sys

import msgspec
import pytest

from orchestrator.results.status import (
    Status,
    current_status,
    overwrite_status,
    recorded_status,
    write_status,
)
from orchestrator.supervisor.backoff import RestartPolicy
from paceline._core.errors import FatalError
from paceline._core.process.role import CAUSE_FILE_VARIABLE, Cause
from paceline._core.runfolder.layout import RunFolder
from tests.support.runs import assert_accounted_for, wait_until
from tests.support.scripted_run import ScriptedRun

NEEDS_A_SERVICE = """
import pathlib, random
from paceline import Env, Task

def call_service(hook):
    if pathlib.Path(__file__).with_name(f"no-{hook}").exists():
        raise ConnectionError("the service is restarting")

class Remote(Env):
    def tasks(self, split):
        return [Task(id=str(n), prompt="hello") for n in range(2)]
    async def start(self):
        call_service("start")
    async def score(self, episode):
        return random.random()
    async def score_group(self, episodes):
        call_service("score")  # once a group: one that loses only some episodes trains without them
"""
ROLE = """
import ctypes, os, resource
from paceline._core.process.role import run_role

def crash(config):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)

def leak(config):
    resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
    while True:
        os.dup(0)

run_role({})
"""


def remote_run(home):
    (home / "remote.py").write_text(NEEDS_A_SERVICE)
    return ScriptedRun(home, 6, f"train.envs.low.env={home}/remote.py:Remote")


def names_the_outage(run):
    return "the service is restarting" in (current_status(run.folder).waiting_for or "")


def assert_ends_whole(run, process):
    assert process.wait() == 0
    groups = assert_accounted_for(run, 6)
    assert not any(episode["error"] for group in groups for episode in group["episodes"])
    assert not any(group["reason"] for group in groups)


def test_a_service_that_is_away_for_a_moment_costs_no_task(tmp_path):
    with remote_run(tmp_path) as run:
        run.stall_trainer()
        process = run.start_all()
        wait_until(lambda: len(list(run.folder.groups.glob("*/*"))) == 8)
        (tmp_path / "no-score").touch()
        run.stall_trainer(False)
        wait_until(lambda: names_the_outage(run))
        (tmp_path / "no-score").unlink()
        assert_ends_whole(run, process)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["runner", "orchestrator"])
def test_envs_that_cannot_start_for_a_moment_are_waited_for(tmp_path, role):
    with remote_run(tmp_path) as run:
        run.stall_trainer()
        process = run.start_all()
        wait_until(lambda: list(run.folder.groups.glob("*/*")))
        (tmp_path / "no-start").touch()
        os.kill(run.pids(role)[0], signal.SIGKILL)
        wait_until(lambda: names_the_outage(run))
        (tmp_path / "no-start").unlink()
        run.stall_trainer(False)
        assert_ends_whole(run, process)


@pytest.mark.slow
def test_a_new_runner_with_edited_code_is_named(tmp_path):
    with remote_run(tmp_path) as run:
        run.stall_trainer()
        process = run.start_all()
        wait_until(lambda: list(run.folder.groups.glob("*/*")))
        (tmp_path / "remote.py").write_text(NEEDS_A_SERVICE.replace("return random", "return 2 * random"))
        os.kill(run.pids("runner")[0], signal.SIGKILL)
        run.stall_trainer(False)
        assert process.wait() == 0
        assert "train.envs.low was edited during the run" in run.output("orchestrator")


def run_role(home, main):
    (home / "config.toml").write_text('run.dir = "run"\nmodel.name = "m"')
    (home / "cause").touch()
    command = [sys.executable, "-c", ROLE.format(main), home / "config.toml"]
    environment = os.environ | {CAUSE_FILE_VARIABLE: str(home / "cause")}
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_a_crash_in_native_code_names_its_line(tmp_path):
    ended = run_role(tmp_path, "crash")
    assert ended.returncode == -signal.SIGSEGV and re.search(r"line 7 in crash", ended.stderr)


def test_a_role_without_descriptors_still_reports_its_cause(tmp_path):
    assert run_role(tmp_path, "leak").returncode == 1
    cause = msgspec.json.decode((tmp_path / "cause").read_bytes(), type=Cause)
    assert cause.text.endswith("Too many open files") and not cause.fatal


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ESTALE, errno.EIO])
def test_an_outage_outlasts_the_restarts_that_a_bug_gets(tmp_path, number):
    def restarts(text, outage_s):
        policy = RestartPolicy(RunFolder(tmp_path), outage_s)
        for count in range(20):
            try:
                policy.delay_s("trainer", text, None)
            except FatalError:
                return count
        return 20

    outage = f"Traceback\n{OSError(number, os.strerror(number))}"
    assert (restarts(outage, 3600), restarts(outage, 0), restarts("KeyError: 3", 3600)) == (20, 5, 5)


@pytest.mark.parametrize("error", ["short", "\0" * 9000 + "the cause"], ids=["short", "long"])
def test_a_status_for_a_full_disk_fits_in_the_block_of_the_last(tmp_path, error):
    folder = RunFolder(tmp_path)
    write_status(folder, Status(state="running", workers={f"http://w{n}": n for n in range(30)}))
    inode = folder.status.stat().st_ino
    overwrite_status(folder, Status(state="failed", step=3, error=error))
    assert recorded_status(folder) == Status(state="failed", step=3, error=error[-600:])
    assert folder.status.stat().st_ino == inode and folder.status.stat().st_size <= 4096
