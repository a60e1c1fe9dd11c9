import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from paceline import Score, ToolError, in_process
from paceline._core.process.user_code import load_named
from paceline._core.tool_schema import tool_schemas
from tests.support.runs import is_alive, wait_until

LIBRARY = '''
import asyncio, json, os, re, signal, subprocess, sys
from paceline import Score, ToolError, in_process

def work(how: str, note: str = ""):
    """Does as it is told."""
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # only a main thread may
    print("noise")
    if how == "hang":
        child = subprocess.Popen(["sleep", "600"])
        with open(note + ".part", "w") as file:
            json.dump([os.getpid(), child.pid], file)
        os.rename(note + ".part", note)
        re.match("(a*)*b", "a" * 99)  # holds the GIL
    if how == "exit":
        os._exit(3)
    if how == "refuse":
        raise ToolError("not that")
    if how == "parse":
        json.loads("{")
    return {"pid": os.getpid(), "score": Score(0.5, {"a": 1}), "object": object(), "echo": note}[how]

@in_process(processes=2)
def patient(how: str, note: str = ""):
    """Does as it is told."""
    return work(how, note)

hasty = in_process(work, timeout_s=1)

if __name__ == "__main__":
    asyncio.run(patient("hang", sys.argv[1]))
'''


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "touchy library.py"
    path.write_text(LIBRARY)
    return path


def assert_ended(note):
    for pid in map(int, note.read_text().strip("[]").split(",")):
        wait_until(lambda pid=pid: not is_running(pid), 20)


def is_running(pid):
    try:
        return is_alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False


async def test_calls_share_a_few_processes_and_keep_their_results_and_errors(library):
    patient = load_named(f"{library}:patient")
    pids = set(await asyncio.gather(*(patient("pid") for _ in range(20))))
    assert len(pids) == 2
    assert os.getpid() not in pids
    assert await patient("score") == Score(0.5, {"a": 1})
    assert await patient("echo", note="é" * 2_000_000) == "é" * 2_000_000
    for how, kind, message in [
        ("refuse", ToolError, "^not that"),
        ("parse", ValueError, "^JSONDecodeError: Expecting"),
        ("object", TypeError, "only plain data"),
    ]:
        with pytest.raises(kind, match=message):
            await patient(how)
    assert await patient("pid") in pids
    assert tool_schemas([patient])[0]["function"]["parameters"]["required"] == ["how"]


async def test_a_crash_or_a_hang_costs_one_call_and_leaves_no_process(library, tmp_path):
    hasty = load_named(f"{library}:hasty")
    with pytest.raises(ChildProcessError, match="the process of work exited with code 3"):
        await hasty("exit")
    with pytest.raises(TimeoutError, match="work took longer than 1 s"):
        await hasty("hang", str(tmp_path / "pids"))
    assert_ended(tmp_path / "pids")
    os.kill(idle := await hasty("pid"), signal.SIGKILL)
    os.waitid(os.P_PID, idle, os.WEXITED | os.WNOWAIT)  # it shows as a zombie before its last thread ends
    assert await hasty("pid") != idle


async def test_a_cancelled_call_ends_its_process(library, tmp_path):
    call = asyncio.create_task(load_named(f"{library}:patient")("hang", str(tmp_path / "pids")))
    await asyncio.to_thread(wait_until, (tmp_path / "pids").exists)
    call.cancel()
    await asyncio.wait([call])
    assert_ended(tmp_path / "pids")


def test_a_hung_process_ends_when_its_parent_is_killed(library, tmp_path):
    with subprocess.Popen([sys.executable, library, tmp_path / "pids"]) as parent:
        try:
            wait_until((tmp_path / "pids").exists)
        finally:
            parent.kill()
    assert_ended(tmp_path / "pids")


def test_a_function_that_another_process_cannot_find_is_refused_at_once():
    with pytest.raises(TypeError, match="a plain def at the top level"):
        in_process(lambda: 1)
