"""Drives the real `paceline` command."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import tomli_w

from orchestrator.results.status import current_status
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import registered
from tests.support.fork_server import shared_server

ENVS = Path(__file__).with_name("envs.py")
PACELINE = [sys.executable, "-P", "-m", "orchestrator.cli"]
_START_S = 280
"""On a busy machine, vLLM alone can take two minutes to start."""


def paceline(*arguments, code=0, **options):
    ended = subprocess.run([*PACELINE, *map(str, arguments)], capture_output=True, text=True, **options)
    assert ended.returncode == code, ended.stdout + ended.stderr
    return ended


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Run:
    """A config in `home`, and the run folder that it leads to."""

    def __init__(self, home, model, *assignments):
        self.home, self.folder = home, RunFolder(home / "run")
        self.arguments = [home / "config.toml", *(f"--set={each}" for each in assignments)]
        self._started = []
        config = {
            "run": {"dir": "run", "steps": 3},
            "model": {"name": str(model), "max_length": 512},
            "train": {
                "groups_per_step": 2,
                "group_size": 4,
                "sampling": {"max_tokens": 8},
                "envs": {"low": {"env": f"{ENVS}:LowLetters"}},
            },
            "eval": {"every": 2, "envs": {"held_out": {"copy": "train.envs.low"}}},
            "trainer": {"lr": 1e-2},
        }
        home.mkdir(parents=True, exist_ok=True)
        (home / "config.toml").write_text(tomli_w.dumps(config))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self._started:
            process.kill()
            process.wait()
        if error[0]:
            for log in (*self.home.glob("*.out"), *self.folder.logs.glob("*.log")):
                print(f"--- {log.name}\n{log.read_text()[-3000:]}")

    def start(self, *more, command="run", within=(), **options):
        with (self.home / f"{command}.out").open("a") as output:
            arguments = [*within, *PACELINE, command, *self.arguments, *more]
            if not within and options.keys() <= {"cwd", "start_new_session"}:
                options["env"] = os.environ | shared_server.variable()
            self._started.append(subprocess.Popen(arguments, stdout=output, stderr=output, **options))
        return self._started[-1]

    def finish(self, *more, command="run", code=0, **options):
        assert self.start(*more, command=command, **options).wait() == code
        return self.output(command)

    def output(self, command="run"):
        return (self.home / f"{command}.out").read_text()

    def reach_step(self, step, seconds=120):
        """The time to the first step does not count."""
        last = self._started[-1]

        def has_reached(goal):
            return current_status(self.folder).step >= goal or last.poll() is not None

        wait_until(lambda: has_reached(min(step, 1)), max(seconds, _START_S))
        wait_until(lambda: has_reached(step), seconds)
        assert current_status(self.folder).step >= step

    def pids(self, role):
        return [entry.pid for entry in registered(self.folder, role)]

    def status(self):
        return json.loads(paceline("status", self.folder.path, "--json").stdout)

    def groups(self):
        return _json_lines(paceline("rollouts", self.folder.path, "--json").stdout)

    def steps(self):
        return _json_lines(self.folder.metrics.read_text())

    def evals(self):
        return _json_lines(self.folder.evals.read_text())

    def keep_versions(self, process, archive):
        """Links each version's files before the run deletes them, until the process ends."""
        while True:
            has_ended = process.poll() is not None
            for version in self.folder.weights.glob("[0-9]*"):
                copy = archive / str(int(version.name))
                if not copy.exists():
                    copy.mkdir(parents=True)
                    for path in version.iterdir():
                        os.link(path, copy / path.name)
            if has_ended:
                return
            time.sleep(0.002)


def assert_accounted_for(run, steps, groups_per_step=2, max_staleness=2):
    """Every step has one line and its full count of groups, none too stale, and no group is left open."""
    assert [line["step"] for line in run.steps()] == list(range(1, steps + 1))
    groups = run.groups()
    assert [group["id"] for group in groups] == list(range(1, len(groups) + 1))
    assert all(group["status"] in ("trained", "evaluated") or group["reason"] for group in groups)
    train = [group for group in groups if group["split"] == "train"]
    assert sorted(group["step"] for group in train) == sorted([*range(1, steps + 1)] * groups_per_step)
    for group in groups:
        versions = {version for turn in turns_of(group) for version in turn["versions"]}
        if group["split"] == "eval":
            assert versions <= {group["step"]}
        else:
            assert all(0 <= group["step"] - 1 - version <= max_staleness for version in versions)
    return groups


def turns_of(group):
    return [turn for episode in group["episodes"] for turn in episode["turns"]]


def _json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]
