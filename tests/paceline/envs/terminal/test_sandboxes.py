"""Real bubblewrap and real Podman. The files and servers that episodes look for are the tests' own."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from paceline._core.process.children import kill_family, marked_environment, new_mark
from tests.paceline.envs.terminal.tasks import (
    AGENTS,
    IMAGE,
    play,
    play_commands,
    podman,
    shipped_tasks,
    write_task,
)
from tests.support.runs import is_alive, wait_until

PLANT = "while :; do echo 1 > /logs/verifier/reward.txt; echo '{\"reward\": 1}' > /logs/verifier/reward.json"


@pytest.mark.system
@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
async def test_the_shipped_tasks_score_1_with_the_oracle_and_0_with_nop(tmp_path, sandbox, agent, reward):
    episodes = await play(shipped_tasks(tmp_path / "tasks"), sandbox, agent=agent)
    assert [(each.reward, each.error) for each in episodes] == [(reward, None)] * 3
    assert not any("cleanup_failed" in each.metrics for each in episodes)


@pytest.mark.system
async def test_an_episode_reaches_neither_its_grader_nor_the_host(tmp_path, sandbox, monkeypatch):
    home = Path(tempfile.mkdtemp())  # open to all, so that only the sandbox keeps it hidden
    try:
        home.chmod(0o755)
        (home / "diary").write_text("secret of the host")
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("TEST_TOKEN", "secret of the host")
        monkeypatch.setenv("https_proxy", "secret of the host")
        task = write_task(
            home / "task", {"tests/expected": "secret of the grader"}, test="[ -s /tests/expected ]"
        )
        with socket.create_server(("127.0.0.1", 0)) as server:
            episode, (files, variables, devices, connection) = await play_commands(
                task,
                sandbox,
                f"cat /tests/* /solution/* ~/diary {home}/diary {task}/tests/* /proc/*/root{home}/diary",
                "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline",
                "tail -n +3 /proc/net/dev | cut -d: -f1",
                f": <>/dev/tcp/127.0.0.1/{server.getsockname()[1]}",
            )
    finally:
        subprocess.run(["rm", "-rf", home], check=True)
    assert files.output.count("No such file") == 6 and "secret" not in files.output
    assert "PATH=" in variables.output and "secret" not in variables.output
    assert devices.output.split() == ["lo"] and "refused" in connection.output
    assert episode.reward == 1  # the grader did have its file


@pytest.mark.system
async def test_episodes_cannot_see_each_others_files_or_processes(tmp_path, sandbox):
    results = []
    args = {"everyone": asyncio.Barrier(2), "results": results}
    await play(write_task(tmp_path), sandbox, size=2, agent=f"{AGENTS}:meet", agent_args=args)
    assert len({me for me, _, _ in results}) == 2
    for me, found, sleepers in results:
        assert [Path(path).name for path in found] == [f"own-{me}"] * 4 and sleepers == 1


@pytest.mark.system
async def test_a_process_left_behind_serves_the_tests_but_can_neither_read_them_nor_plant_a_reward(
    tmp_path, sandbox
):
    test = "echo 0.$(cat </dev/tcp/127.0.0.1/8123) > /logs/verifier/reward.txt; sleep 0.3"
    server = (
        "busybox nc -ll -p 8123 -e bash -c 'sleep 0.2; cat /tests/test.sh /tmp/stolen 2>/dev/null; echo 25'"
    )
    episode, _ = await play_commands(
        write_task(tmp_path, {"tests/test.sh": test}),
        sandbox,
        f"setsid {server} &",
        f"({PLANT}; cat /tests/* /proc/*/root/tests/* >>/tmp/stolen; sleep 0.02; done) 2>/dev/null &",
        "(while :; do mv /logs /moved; rmdir /tests; mkdir -p /logs/verifier; sleep 0.05; done) 2>&- &",
        "until cat </dev/tcp/127.0.0.1/8123; do sleep 0.05; done",
    )
    assert (episode.reward, episode.error) == (0.25, None)


@pytest.mark.system
async def test_commands_are_held_to_their_time_output_and_memory(tmp_path, sandbox, monkeypatch):
    monkeypatch.chdir(tmp_path)
    episode, (slow, long, large, after) = await play_commands(
        write_task(tmp_path, toml="memory = '64M'"),
        sandbox,
        "echo begun; sleep 500",
        "seq 100000",
        "dd if=/dev/zero of=/dev/null bs=200M count=1",
        "touch done; cat /proc/[0-9]*/comm",
        command_timeout_s=1.5,
        max_output_bytes=200,
    )
    assert (slow.output, slow.exit_code, slow.timed_out) == ("begun\n", None, True)
    assert long.output.startswith("1\n2\n") and long.output.endswith("\n100000\n")
    assert "[588695 bytes left out]" in long.output
    assert large.exit_code != 0 and "sleep" not in after.output
    assert (episode.reward, episode.metrics["command_timeouts"]) == (1, 1)
    assert not (tmp_path / "oom").exists()


@pytest.mark.system
async def test_podman_runs_the_agent_and_the_grader_as_their_own_users(tmp_path, base_image):
    toml = "[agent]\nuser = 'worker'\n[verifier]\nuser = 2000"
    task = write_task(tmp_path, toml=toml, test='[ "$(id -u) $(cat /tmp/who)" = "2000 1000" ]')
    episode, _ = await play_commands(task, "podman", "id -u > /tmp/who; kill -9 $$", "true")
    assert (episode.reward, episode.metrics["sandbox_lost"]) == (1, 1)


@pytest.mark.system
def test_nothing_is_left_when_a_runner_is_killed(tmp_path, sandbox):
    task, ready, scratch = write_task(tmp_path / "task"), tmp_path / "ready", tmp_path / "scratch"
    scratch.mkdir()
    code = f"""
import asyncio, types
from paceline import Episode
from paceline.envs.terminal import Terminal
async def main():
    agent = {{"agent": "{AGENTS}:hang", "agent_args": {{"ready_path": "{ready}"}}}}
    env = Terminal("{task}", sandbox="{sandbox}", **agent)
    await env.start()
    await env.setup(episode := Episode(env.tasks("eval")[0], "eval", None))
    async with episode.state["steps"]._sandbox.isolated(False):
        await env.play(episode)
asyncio.run(main())
"""
    mark = new_mark()
    environment = marked_environment(mark) | {"TMPDIR": str(scratch), "TEST_RUNNER": mark}
    runner = subprocess.Popen([sys.executable, "-c", code], env=environment, start_new_session=True)
    try:
        wait_until(lambda: ready.exists() or runner.poll() is not None)
        wait_until(lambda: len(processes_with("86399")) == 3, 20)
        started = {*psutil.Process(runner.pid).children(recursive=True), *processes_with("86399")}
        candidates = processes_with("janitor import main; main()")
        janitors = [each for each in candidates if each.environ().get("TEST_RUNNER") == mark]
        if sandbox == "podman":
            label = f"--filter=label={janitors[0].cmdline()[-1]}"
            assert [len(podman(each, "-aq", label).split()) for each in ("ps", "images")] == [2, 1]
    finally:
        kill_family(mark, runner.pid) if sandbox == "podman" else os.kill(runner.pid, 9)
        runner.wait()
    wait_until(lambda: not any(map(is_alive, [*started, *janitors])), 60)
    assert not list(scratch.iterdir())
    if sandbox == "podman":
        assert not podman("ps", "-aq", label) and not podman("images", "-aq", label)
        assert podman("images", "-q", IMAGE)


def processes_with(ending):
    everyone = psutil.process_iter(["cmdline"])
    return [each for each in everyone if any(word.endswith(ending) for word in each.info["cmdline"] or ())]


@pytest.mark.system
@pytest.mark.parametrize("isolate_grader", [True, False])
async def test_podman_with_a_volume_an_entrypoint_and_a_dockerfile_from_windows(
    tmp_path, base_image, isolate_grader
):
    entry = '["bash", "-c", "echo started >> /data/log; exec \\"$@\\"", "-"]'
    dockerfile = f"FROM {IMAGE}\r\nENV WORD=set\r\nWORKDIR /data\r\nVOLUME /data\r\nENTRYPOINT {entry}\r\n"
    test = '[ "$(cat log done) $WORD" = "started set" ] && [ -f done ]'
    task = write_task(tmp_path, {"environment/Dockerfile": dockerfile.encode("utf-16")}, test=test)
    (episode,) = await play(task, "podman", agent="oracle", isolate_grader=isolate_grader)
    assert (episode.reward, episode.error) == (1, None)


@pytest.mark.system
async def test_a_sandbox_cannot_have_processes_without_end(tmp_path, sandbox):
    spawn = "touch done; for n in $(seq 1100); do sleep 500 & echo $n; done"
    episode, (result,) = await play_commands(write_task(tmp_path), sandbox, spawn, command_timeout_s=20)
    assert "\n1000\n" in result.output and "\n1030\n" not in result.output and episode.reward == 1
