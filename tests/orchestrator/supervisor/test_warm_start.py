"""The fork server, under a supervisor's `Child`. A small script stands in for a role."""

import json
import os
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil
import pytest

from orchestrator.supervisor import process_specs
from orchestrator.supervisor.child import Child, ProcessSpec
from orchestrator.supervisor.reaper import reaped
from paceline._core.config.schema import Config
from paceline._core.process.children import python_command
from tests.support.runs import Run, is_alive, wait_until

pytestmark = pytest.mark.own_fork_server

ROLE = """
import gc, json, os, signal, subprocess, sys, threading, time
from pathlib import Path
import psutil
import library

if __name__ == "__main__":
    exec(sys.argv[1])
"""
LIBRARY = "import os, threading, time; importer, threads = os.getpid(), os.environ.get('OMP_NUM_THREADS')\n"
WHO_IMPORTED = "print(library.importer)"
WAITS_TO_END = f"{WHO_IMPORTED}\nwhile not Path('end').exists(): time.sleep(0.01)\nsys.exit(7)"
DESCRIBES_ITSELF = """
me = psutil.Process()
shown = lambda variables: {name: value for name, value in variables.items() if "PACELINE" not in name}
print(json.dumps({
    "arguments": sys.argv[1:], "main": sys.modules["__main__"].__spec__.name, "path": sys.path,
    "command": me.cmdline()[:4], "folder": os.getcwd(), "leads": os.getsid(0) == os.getpgrp() == me.pid,
    "variables": shown(os.environ), "in_proc": me.environ() == dict(os.environ),
    "stdin": sys.stdin.read(), "descriptors": me.num_fds(), "collects": gc.isenabled(),
    "handlers": [str(signal.getsignal(number)) for number in signal.valid_signals()],
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
}), file=sys.stderr)
"""


class Supervision:
    def __init__(self, home, mark):
        self.home, self._mark, self._count = home, mark, 0
        tables = {"run": {"dir": str(home)}, "model": {"name": "-"}, "orchestrator": {"silence_s": 1}}
        self.config = msgspec.convert(tables, Config)

    def start(self, code, launcher=(), **changes):
        command = [*launcher, *python_command("role", code)]
        spec = ProcessSpec("role", "worker", command, {"PYTHONUNBUFFERED": "1"}, imports=["role"])
        self._count += 1
        return Child(replace(spec, **changes), self.config, self._mark, self.home / f"{self._count}.log")

    def finish(self, code, **changes):
        child = self.start(code, **changes)
        assert cause_of(child) is None, child.log.read_text()
        return child.log.read_text()

    def on_import(self, code):
        (self.home / "library.py").write_text(LIBRARY + code)


def cause_of(child):
    wait_until(lambda: not child.is_running)
    cause = child.reap()
    return cause and cause.text


def first_number(child):
    return int(
        wait_until(lambda: child.is_running and child.process.pid and child.log.read_text()).split()[0]
    )


@pytest.fixture
def supervision(tmp_path, monkeypatch):
    (tmp_path / "role.py").write_text(ROLE)
    (tmp_path / "library.py").write_text(LIBRARY)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parents[3])]))
    monkeypatch.chdir(tmp_path)
    with reaped([]) as mark:
        yield Supervision(tmp_path, mark)


def test_a_forked_role_finds_itself_as_a_spawned_one_does(supervision, monkeypatch):
    supervision.finish("", gpus=["0"])
    monkeypatch.setenv("SET_SINCE", "caf\udce9 = 青岛")
    monkeypatch.chdir(supervision.home.parent)
    warm = json.loads(supervision.finish(DESCRIBES_ITSELF, gpus=["2", "3"]))
    assert warm == json.loads(supervision.finish(DESCRIBES_ITSELF, gpus=["2", "3"], imports=[]))
    assert warm["variables"]["CUDA_VISIBLE_DEVICES"] == "2,3"


def test_roles_share_one_import_and_end_with_their_own_codes(supervision):
    endings = {
        "pass": None,
        "sys.exit(3)": "it exited with code 3",
        "1 / 0": "it exited with code 1",
        "os.kill(os.getpid(), 9)": "it was ended by signal 9, Killed (out of memory?)",
    }
    children = [supervision.start(f"{WHO_IMPORTED}; {code}") for code in endings]
    assert list(map(cause_of, children)) == list(endings.values())
    (importer,) = {int(child.log.read_text().split()[0]) for child in children}
    assert psutil.Process(importer).ppid() == os.getpid()
    assert not psutil.Process(importer).net_connections("inet")
    assert not any(each.laddr for each in psutil.Process(importer).net_connections("unix"))


@pytest.mark.parametrize("imports", [["role"], []], ids=["warm", "cold"])
def test_ranks_get_their_places_and_share_the_import_if_warm(supervision, imports):
    code = "os.write(1, f\"{psutil.Process().environ()['RANK']} {library.importer}\\n\".encode())"
    launcher = python_command("orchestrator.supervisor.ranks", 3)
    lines = supervision.finish(code, launcher=launcher, imports=imports).splitlines()
    ranks, importers = zip(*map(str.split, lines), strict=True)
    assert (sorted(ranks), len(set(importers))) == (["0", "1", "2"], 1 if imports else 3)


def test_burial_ends_a_roles_daemons_and_spares_other_roles(supervision):
    daemon = "subprocess.Popen(['sleep', '600'], start_new_session=True)"
    child, other = supervision.start(f"print({daemon}.pid); time.sleep(600)"), supervision.start(WAITS_TO_END)
    family = [psutil.Process(first_number(child)), psutil.Process(child.process.pid)]
    child.reap()
    assert not any(map(is_alive, family))
    Path("end").touch()
    assert cause_of(other) == "it exited with code 7"


def test_roles_outlive_the_server_and_the_next_gets_a_new_one(supervision):
    child = supervision.start(WAITS_TO_END)
    server = psutil.Process(first_number(child))
    psutil.Process(child.process.pid).parent().terminate()  # as a scheduler does to every process
    server.kill()
    wait_until(lambda: not is_alive(server))
    importer = psutil.Process(int(supervision.finish(WHO_IMPORTED)))
    assert importer != server and is_alive(importer)
    Path("end").touch()
    assert cause_of(child) == "it exited with code 7"


def test_another_count_of_threads_gets_another_server(supervision, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    for count in "23":
        assert (
            supervision.finish("print(library.threads)", defaults={"OMP_NUM_THREADS": count}).strip() == count
        )


@pytest.mark.parametrize(
    "code",
    ["kept = open(os.devnull)", "threading.Thread(target=time.sleep, args=[600], daemon=True).start()"],
)
def test_roles_start_cold_after_an_import_that_makes_forks_unsafe(supervision, code):
    supervision.on_import(code)
    first, second = (supervision.finish("print(library.importer == os.getpid())") for _ in range(2))
    assert first.startswith("Roles start cold") and first.endswith("True\n")
    assert second == "True\n"


def test_a_role_that_is_stopped_during_the_imports_never_starts(supervision):
    supervision.on_import("while not os.path.exists('imported'): time.sleep(0.01)")
    child = supervision.start("Path('started').touch()")
    child.process.terminate()
    assert cause_of(child) == "it was ended by signal 15, Terminated"
    Path("imported").touch()
    server = psutil.Process(int(supervision.finish(WHO_IMPORTED)))
    wait_until(lambda: not server.children())
    assert not Path("started").exists()


def test_a_frozen_server_is_replaced(supervision):
    server = psutil.Process(int(supervision.finish(WHO_IMPORTED)))
    server.suspend()
    child = supervision.start("pass")
    wait_until(lambda: child.kill_if_stuck() or not child.is_running)
    assert child.reap().text == "it was frozen for 1 s"
    assert not is_alive(server) and int(supervision.finish(WHO_IMPORTED)) != server.pid


def test_no_process_outlives_a_supervisor_that_is_killed_during_the_imports(tmp_path, tiny_model):
    with Run(tmp_path, tiny_model) as run:
        supervisor = psutil.Process(run.start().pid)
        wait_until(lambda: len(supervisor.children()) == 3)  # the reaper, the server and the orchestrator
        family = supervisor.children(recursive=True)
        supervisor.kill()
        wait_until(lambda: not any(map(is_alive, family)), seconds=10)


@pytest.mark.slow
def test_the_real_roles_imports_allow_forks_that_draw_their_own_numbers(supervision):
    config, file = supervision.config, Path("-")
    broadcasting = msgspec.structs.replace(config.inference, weights="broadcast")
    real = [
        process_specs.trainer(config, file),
        process_specs.worker(config, file, 0, with_trainer=True),
        *process_specs.sender(msgspec.structs.replace(config, inference=broadcasting), file),
    ]
    draws = "float(torch.rand(1)), numpy.random.rand(), random.random()"
    code = f"import numpy, random, torch; print(library.importer, {draws})"
    logs = [supervision.finish(code, imports=["role", *spec.imports]).split() for spec in real]
    assert [len(set(column)) for column in zip(*logs, strict=True)] == [1, 3, 3, 3]
