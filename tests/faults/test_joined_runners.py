"""Real `paceline runner`s that join, leave, die and are refused. The worker and the trainer are scripted."""

import os
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import psutil
import pytest

from orchestrator.results.status import current_status
from paceline._core.runfolder.faults import recorded_faults
from paceline._core.runfolder.token import run_token
from tests.deploy.servers import free_ports
from tests.paceline.envs.terminal.conftest import need
from tests.paceline.envs.terminal.tasks import write_task
from tests.support.namespaces import bridged_namespaces
from tests.support.runs import assert_accounted_for, is_alive, paceline, wait_until
from tests.support.scripted_run import ScriptedRun

ENVS = Path(__file__).with_name("ticket_envs.py")


class TicketedRun(ScriptedRun):
    """One step at a time, of three groups of two."""

    def __init__(self, home, steps, *assignments):
        shape = ["train.groups_per_step=3", "train.group_size=2", "train.max_staleness=0"]
        super().__init__(home, steps, "orchestrator.runners=0", *shape, *assignments)
        self.tickets = home / "tickets"
        self.tickets.mkdir()

    def let_end(self, episodes):
        for _ in range(episodes):
            (self.tickets / uuid.uuid4().hex).touch()
        wait_until(lambda: not any(self.tickets.iterdir()))

    def finish_step(self, step, episodes=6):
        self.let_end(episodes)
        wait_until(lambda: current_status(self.folder).step == step)

    def faults(self):
        return [fault.cause for fault in recorded_faults(self.folder) if fault.role == "runner"]

    def assert_each_group_trained_once(self, steps):
        groups = assert_accounted_for(self, steps, groups_per_step=3, max_staleness=0)
        assert not [episode["error"] for group in groups for episode in group["episodes"] if episode["error"]]
        assert {group["status"] for group in groups if group["split"] == "train"} == {"trained"}
        places = [[step, place, int(place == 3)] for step in range(1, steps + 1) for place in range(4)]
        assert self.received() == places


class LoopbackRun(TicketedRun):
    def __init__(self, home, steps, *assignments):
        (home / "playing").mkdir()
        (home / "tasks.txt").write_text("a b c d")
        args = [f"home={home}", f"tasks_path={home / 'tasks.txt'}", "cpus=2"]
        env = [f"train.envs.low.env={ENVS}:Ticketed", *(f"train.envs.low.args.{each}" for each in args)]
        super().__init__(home, steps, *env, *assignments)

    def playing(self):
        """How many episodes each runner has, in rising order."""
        pids = [sign.name.partition("-")[0] for sign in (self.home / "playing").iterdir()]
        return sorted(pids.count(pid) for pid in set(pids) if psutil.pid_exists(int(pid)))

    def waits_for(self, text):
        wait_until(lambda: text in (current_status(self.folder).waiting_for or ""))

    def refusal(self, *more, code=1, **variables):
        return paceline("runner", *self.arguments, *more, code=code, env=os.environ | variables).stderr


@pytest.mark.system
def test_runners_on_other_machines_come_and_go_and_each_group_is_trained_once(tmp_path):
    need("bwrap")
    mark = f"sandboxed-{uuid.uuid4().hex}"
    reward = "echo 0.$RANDOM$RANDOM > /logs/verifier/reward.txt"
    task = write_task(tmp_path / "task", {"tests/test.sh": reward}, toml="memory_mb = 512\n")
    args = [f"path={task}", "sandbox=bubblewrap", f"agent={ENVS}:agent"]
    args += [f"agent_args.tickets={tmp_path / 'tickets'}", f"agent_args.mark={mark}"]
    settings = ["train.envs.low.env=terminal", *(f"train.envs.low.args.{each}" for each in args)]
    settings += ["orchestrator.host=192.0.2.1", "orchestrator.silence_s=10", "runner.memory_gib=1"]

    def sandboxes(count):
        def found():
            return [each for each in psutil.process_iter(["cmdline"]) if mark in (each.info["cmdline"] or ())]

        wait_until(lambda: len(found()) == count)

    with (
        bridged_namespaces("main", "first", "second", "third") as (within, connect),
        TicketedRun(tmp_path, 5, *settings) as run,
    ):
        run.start_role("worker", "--host=192.0.2.1", within=within["main"])
        run.start_role("trainer", within=within["main"])
        orchestrator = run.start(command="orchestrator", within=within["main"])
        first = run.start(command="runner", within=within["first"])
        sandboxes(2)  # its memory holds one group
        run.finish_step(1)

        second, third = (run.start(command="runner", within=within[host]) for host in ("second", "third"))
        sandboxes(6)
        run.finish_step(2)

        sandboxes(6)
        family = psutil.Process(third.pid).children(recursive=True)
        third.kill()
        wait_until(lambda: not any(map(is_alive, family)))
        sandboxes(4)
        run.finish_step(3)

        sandboxes(4)
        connect("second", False)
        run.let_end(6)  # two of them behind the cut, whose results must not count
        wait_until(lambda: any("was silent" in cause and "192.0.2.3" in cause for cause in run.faults()))
        connect("second", True)
        run.finish_step(4, episodes=2)

        sandboxes(4)  # so it is back
        run.finish_step(5)
        assert [process.wait() for process in (orchestrator, first, second)] == [0, 0, 0]
        sandboxes(0)
        run.assert_each_group_trained_once(5)


@pytest.mark.system
def test_a_runner_that_reaches_no_worker_plays_nothing_until_it_does(tmp_path):
    with (
        bridged_namespaces("main", "first") as (within, _),
        LoopbackRun(tmp_path, 1, "orchestrator.host=192.0.2.1", "runner.cpus=12") as run,
    ):
        subprocess.run([*within["main"], "ip", "address", "add", "198.51.100.1/32", "dev", "lo"], check=True)
        run.start_role("worker", "--host=198.51.100.1", within=within["main"])
        run.start_role("trainer", within=within["main"])
        orchestrator = run.start(command="orchestrator", within=within["main"])
        runner = run.start(command="runner", within=within["first"])
        run.waits_for("cannot reach any worker, such as http://198.51.100.1:")

        subprocess.run([*within["first"], "ip", "route", "add", "default", "via", "192.0.2.1"], check=True)
        run.finish_step(1)
        assert (orchestrator.wait(), runner.wait(), run.faults()) == (0, 0, [])
        run.assert_each_group_trained_once(1)


def test_groups_go_where_there_is_room_and_outlast_runners_and_the_orchestrator(tmp_path):
    (port,) = free_ports(1)
    with LoopbackRun(tmp_path, 3, f"orchestrator.port={port}") as run:
        small = run.start("--set=runner.cpus=1", command="runner")  # before there is a run folder
        orchestrator = run.start_all()
        run.waits_for("a runner with room for 2 CPUs and 0 GiB, which an episode of ")

        narrow = run.start("--set=runner.cpus=2", command="runner")
        wait_until(lambda: run.playing() == [1])
        run.finish_step(1)

        elsewhere = [f"--set=run.dir={tmp_path / 'absent'}", f"--url=http://127.0.0.1:{port}"]
        variables = os.environ | {"PACELINE_TOKEN": run_token(run.folder)}
        wide = run.start("--set=runner.cpus=12", *elsewhere, command="runner", env=variables)
        wait_until(lambda: run.playing() == [1, 4])
        narrow.terminate()
        assert narrow.wait() == 0
        wait_until(lambda: run.playing() == [6])
        assert not run.faults()

        (crashing,) = {int(sign.name.partition("-")[0]) for sign in (tmp_path / "playing").iterdir()}
        os.kill(crashing, signal.SIGKILL)
        wait_until(lambda: not psutil.pid_exists(crashing) and run.playing() == [6])
        assert ["ended by signal 9" in cause for cause in run.faults()] == [True]
        run.finish_step(2)

        wait_until(lambda: run.playing() == [6])
        before = set((tmp_path / "playing").iterdir())
        os.kill(*run.pids("orchestrator"), signal.SIGKILL)
        wait_until(lambda: len(set((tmp_path / "playing").iterdir()) - before) == 6)
        run.finish_step(3)
        assert [process.wait() for process in (orchestrator, small, wide)] == [0, 0, 0]
        assert not (tmp_path / "absent").exists()
        run.assert_each_group_trained_once(3)


def test_a_runner_that_differs_is_refused_with_the_difference(tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    (other / ENVS.name).write_text(ENVS.read_text().replace("return random.random()", "return 1.0"))
    (other / "tasks.txt").write_text("a b x d")
    with LoopbackRun(tmp_path, 1) as run:
        orchestrator = run.start_all()
        run.waits_for("a runner to join")

        # Refused though it is the first to come.
        changes = [
            f"--set=train.envs.low.env={other / ENVS.name}:Ticketed",
            "--set=train.sampling.max_tokens=9",
        ]
        said = run.refusal(*changes)
        assert "the code of train.envs.low, in ticket_envs.py" in said
        assert "train.sampling.max_tokens: 9 on the runner, 8 in the run" in said
        run.waits_for("train.sampling.max_tokens: 9 on the runner")
        assert "refused this runner's token" in run.refusal(PACELINE_TOKEN="another")
        assert "is not a URL" in run.refusal("--url=here", code=2)

        shutil.copy(ENVS, other)  # the same code in another place
        runner = run.start(changes[0], "--set=runner.cpus=12", command="runner")
        wait_until(lambda: run.playing() == [6])
        said = run.refusal(f"--set=train.envs.low.args.tasks_path={other / 'tasks.txt'}")
        assert "the tasks of train.envs.low: task 'train2', number 3, is not the same" in said

        run.finish_step(1)
        assert (orchestrator.wait(), runner.wait(), run.faults()) == (0, 0, [])
        run.assert_each_group_trained_once(1)


def test_resources_that_make_no_sense_fail_their_groups_with_that_error(tmp_path):
    with LoopbackRun(tmp_path, 1, "orchestrator.runners=1", "train.envs.low.args.cpus=-1") as run:
        assert run.start_all().wait() == 1
        assert "resources must give cpus as a number from 0 up, not -1" in current_status(run.folder).error
