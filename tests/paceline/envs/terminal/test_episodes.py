"""Agents, steps, rewards and Dockerfiles, in real bubblewrap. The model is scripted."""

import socket
from pathlib import Path

import pytest

from paceline._core.arrays import ints
from paceline._core.records import prompt_ids
from tests.paceline.envs.terminal.tasks import AGENTS, call, passes_if, play, play_commands, write_task
from tests.renderer import stand_ins
from tests.renderer.templates import HERMES
from tests.support.stage import in_turn, said

pytestmark = pytest.mark.system
TEXT, JSON = "> /logs/verifier/reward.txt", "> /logs/verifier/reward.json"


def last_prompt(episode):
    return stand_ins.load(HERMES).decode(ints(prompt_ids(episode.turns, len(episode.turns) - 1)).tolist())


def write_steps(folder, top="", first="", **files):
    toml = f'{top}\n[[steps]]\nname = "a"\n{first}\n[[steps]]\nname = "b"\n'
    own = {f"steps/{name}/instruction.md": f"touch {name}" for name in "ab"}
    own |= {f"steps/{name}/tests/name": name for name in "ab"}
    shared = {
        "task.toml": toml,
        "tests/name": "overlaid",
        "tests/test.sh": passes_if("[ -f $(cat /tests/name) ]"),
    }
    return write_task(folder, own | shared | files)


async def test_the_shell_agent_keeps_its_directory_and_variables_and_extends_its_own_tokens(
    tmp_path, bubblewrap
):
    texts = call("mkdir d; cd d; export WORD=kept; exit 3"), call("echo $WORD $PWD; touch ../done"), "Done."
    (episode,) = await play(write_task(tmp_path), bubblewrap, in_turn(*texts))
    assert (episode.reward, episode.stop, episode.metrics["commands"]) == (1, "done", 2)
    assert "[exit code 3]" in last_prompt(episode) and "kept /app/d\n[exit code 0]" in last_prompt(episode)
    assert [turn.parent for turn in episode.turns] == [None, 0, 1]
    assert [ints(turn.token_ids).tolist() for turn in episode.turns] == [said(text) for text in texts]


@pytest.mark.parametrize("fenced", [True, False])
async def test_code_blocks_run_only_when_asked_for(tmp_path, bubblewrap, fenced):
    script = in_turn("Not\n```python\nprint()\n```\nbut\n```bash\ntouch done\n```", "Done.")
    (episode,) = await play(write_task(tmp_path), bubblewrap, script, agent_args={"fenced": fenced})
    assert episode.reward == fenced


async def test_a_blocking_agent_plays_every_step_through_the_gateway_under_one_session_id(
    tmp_path, bubblewrap
):
    agent = f"{AGENTS}:through_the_gateway"
    episodes = await play(write_steps(tmp_path), bubblewrap, in_turn("touch a b"), size=2, agent=agent)
    assert [each.reward for each in episodes] == [1, 1]
    (one, again), (other, _) = ([turn.session_id for turn in each.turns] for each in episodes)
    assert one == again != other


async def test_a_command_has_the_sdks_variables_only_if_it_is_given_them(tmp_path, bubblewrap):
    (episode,) = await play(write_steps(tmp_path), bubblewrap, in_turn(""), agent=f"{AGENTS}:with_sdk_env")
    assert episode.reward == 1


@pytest.mark.parametrize(
    ("toml", "limits", "stop"),
    [("[agent]\ntimeout_sec = 0.5", {}, "timeout"), ("", {"timeout_s": 1.5}, "timeout")],
)
async def test_work_done_before_a_limit_is_graded(tmp_path, bubblewrap, toml, limits, stop):
    task = write_task(tmp_path, toml=toml)
    episode, _ = await play_commands(task, bubblewrap, "touch done; sleep 500", "rm done", limits=limits)
    assert (episode.reward, episode.stop) == (1, stop)


@pytest.mark.parametrize(("ending", "reward"), [("wraps", 1), ("quotes", 1), ("breaks", None)])
async def test_an_agents_own_fault_after_the_tasks_time_is_not_graded(tmp_path, bubblewrap, ending, reward):
    task = write_task(tmp_path, toml="[agent]\ntimeout_sec = 0.5")
    agent = {"agent": f"{AGENTS}:run_out_of_time", "agent_args": {"ending": ending}}
    (episode,) = await play(task, bubblewrap, **agent)
    assert episode.reward == reward


async def test_no_command_takes_the_shell_down(tmp_path, bubblewrap):
    commands = [
        "exit 7",
        "kill -9 $$",
        "exec true",
        "cat",
        "echo 'open",
        "printf '\\xff\\0'",
        "echo a\0b\ud800",
    ]
    commands += ["yes", f": {'x' * 200_000}", "rm -rf /app", "mkdir /app; touch /app/done"]
    episode, results = await play_commands(write_task(tmp_path), bubblewrap, *commands)
    assert [each.exit_code for each in results] == [7, 0, 0, 0, 2, 0, 0, None, 0, 0, 0]
    assert not any(each.timed_out for each in results) and episode.reward == 1


async def test_memory_and_files_are_limited_for_the_whole_sandbox(tmp_path, bubblewrap):
    hog, count = "dd if=/dev/zero bs=40M count=1 | sleep 500", "cat /proc/[0-9]*/comm | grep -cx dd"
    _, (hogs, disk) = await play_commands(
        write_task(tmp_path, toml="memory_mb = 64\nstorage_mb = 2"),
        bubblewrap,
        f"{hog} & {hog} & sleep 0.3; until [ $({count}) = 1 ]; do sleep 0.1; done",
        "head -c 3M /dev/zero > big",
        command_timeout_s=20,
    )
    assert hogs.exit_code == 0 and "No space left" in disk.output


async def test_memory_that_processes_share_counts_once(tmp_path, bubblewrap):
    if not Path("/usr/bin/python3").exists():
        pytest.skip("python3 is not installed in /usr/bin")
    forks = "import os, time; held = b'x' * (30 << 20); os.fork(); os.fork(); time.sleep(0.6); print(end='+')"
    maps = "import time; from mmap import *; held = mmap(-1, 10**8, MAP_SHARED | MAP_POPULATE); time.sleep(9)"
    task = write_task(tmp_path, toml="memory_mb = 64")
    _, (forked, mapped) = await play_commands(
        task, bubblewrap, f'python3 -c "{forks}" | cat', f'python3 -c "{maps}"'
    )
    assert (forked.output, mapped.exit_code) == ("++++", 137)


@pytest.mark.parametrize(
    ("network", "toml", "expected"),
    [(True, "", (0, 1)), ("grader", "", (1, 1)), (True, "allow_internet = false", (1, 0))],
)
async def test_the_network_takes_both_the_user_and_the_task(tmp_path, bubblewrap, network, toml, expected):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"(: <>/dev/tcp/127.0.0.1/{server.getsockname()[1]})"
        task = write_task(tmp_path, toml=toml, test=connect)
        episode, (result,) = await play_commands(task, bubblewrap, connect, network=network)
    assert (result.exit_code, episode.reward) == expected


@pytest.mark.parametrize(
    ("script", "reward", "metrics"),
    [
        (f"printf ' 0.5\\r\\n' {TEXT}; exit 1", 0.5, {}),
        (f"""echo 0 {TEXT}; echo '{{"reward": 1, "style": 0}}' {JSON}""", 1, {"style": 0}),
        (f"""echo '{{"right": 1, "fast": 0.5}}' {JSON}""", 0.75, {"right": 1, "fast": 0.5}),
        (
            f"what-the-agent-should-have-written; echo 'PATH=/none python' > its; bash its; echo 0 {TEXT}",
            0,
            {},
        ),
    ],
)
async def test_rewards(tmp_path, bubblewrap, script, reward, metrics):
    (episode,) = await play(write_task(tmp_path, {"tests/test.sh": script}), bubblewrap, agent="nop")
    assert (episode.reward, episode.metrics) == (reward, metrics)


@pytest.mark.parametrize("isolate_grader", [True, False])
@pytest.mark.parametrize(
    ("script", "error"),
    [
        (
            "echo oops; exit 3",
            "exited with code 3 and wrote no reward.txt or reward.json. Its output ends: oops",
        ),
        (f": {TEXT}", "wrote '' to reward.txt"),
        (f"echo nan {TEXT}", "wrote 'nan' to reward.txt"),
        (f"""echo 1 {TEXT}; echo '{{"reward": "1"}}' {JSON}""", "to reward.json"),
        (f"echo 1 {TEXT}; sleep 500", "took longer than 0.3 s"),
        (f"#!/bin/bash\nPATH=/none uvx pytest; echo 0 {TEXT}", "uvx: command not found"),
        (f"cd /tests; bash more.sh; echo 0 {TEXT}", "more.sh: line 1: pytest: command not found"),
    ],
)
async def test_a_broken_grader_is_an_error_even_with_a_planted_reward(
    tmp_path, bubblewrap, script, error, isolate_grader
):
    toml = "[verifier]\ntimeout_sec = 0.3" if "sleep" in script else ""
    task = write_task(tmp_path, {"tests/test.sh": script, "tests/more.sh": "PATH=/none pytest"}, toml)
    episode, (planted,) = await play_commands(
        task, bubblewrap, f"echo 1 {TEXT}", isolate_grader=isolate_grader
    )
    assert planted.exit_code == 0 and episode.reward is None and error in episode.error


@pytest.mark.parametrize(
    ("top", "first", "command", "reward", "steps"),
    [
        ("", "", "touch b", 0.5, {"step_a": 0, "step_b": 1}),
        ('multi_step_reward_strategy = "final"', "", "touch b", 1, {"step_a": 0, "step_b": 1}),
        ("", "min_reward = 1", "touch b", 0, {"step_a": 0}),
        ("", "min_reward = { reward = 1 }", "touch a", 0.5, {"step_a": 1, "step_b": 0}),
    ],
)
async def test_steps(tmp_path, bubblewrap, top, first, command, reward, steps):
    episode, _ = await play_commands(write_steps(tmp_path, top, first), bubblewrap, command)
    assert episode.reward == reward
    assert {name: value for name, value in episode.metrics.items() if name.startswith("step_")} == steps


async def test_a_step_that_the_agent_never_reached_counts_as_0(tmp_path, bubblewrap):
    episode, _ = await play_commands(
        write_steps(tmp_path), bubblewrap, "touch a b; sleep 500", limits={"timeout_s": 1.5}
    )
    assert (episode.reward, episode.stop) == (0.5, "timeout")


@pytest.mark.parametrize("isolate_grader", [True, False])
async def test_a_step_is_set_up_and_sees_no_earlier_tests(tmp_path, bubblewrap, isolate_grader):
    files = {"steps/b/workdir/setup.sh": "mv gift b\r\n", "steps/b/workdir/gift": ""}
    task, look = write_steps(tmp_path, **files), "find /tests /logs/verifier -type f"
    episode, results = await play_commands(task, bubblewrap, look, isolate_grader=isolate_grader)
    assert [each.output for each in results] == ["", ""] and episode.metrics["step_b"] == 1


async def test_a_health_check_holds_the_agent_back(tmp_path, bubblewrap):
    toml = "healthcheck = { command = 'echo >> tries; [ $(wc -l < tries) = 3 ]', interval_sec = 0.01 }"
    _, (tries,) = await play_commands(write_task(tmp_path, toml=toml), bubblewrap, "wc -l < tries")
    assert tries.output == "3\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_task_saved_on_windows(tmp_path, bubblewrap, encoding):
    task = write_task(tmp_path, {"environment/Dockerfile": "FROM x\nWORKDIR /work\nRUN touch \\\n made\n"})
    (task / "tests/test.sh").write_text(passes_if("[ -f /work/done -a -f made ]"))
    for path in filter(lambda path: path.is_file(), task.rglob("*")):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    (episode,) = await play(task, bubblewrap, agent="oracle")
    assert (episode.reward, episode.error) == (1, None)


async def test_a_dockerfile_is_replayed(tmp_path, bubblewrap, caplog):
    dockerfile = """FROM debian
ARG NAME=one
ENV GREETING="hello $NAME" PATH=/srv/bin:$PATH
RUN apt-get update && apt-get install -y cowsay && rm -rf /var/lib/apt/lists/*
WORKDIR /srv
COPY --chmod=755 tool bin/
COPY tool renamed
WORKDIR work
COPY data /srv/work
RUN mkdir existing && echo $NAME > made
COPY tool existing
COPY t* all/
"""
    files = {"Dockerfile": dockerfile, "tool": "echo $GREETING", ".dockerignore": "**/*.key\n"}
    files |= {"data/deep/kept": "", "data/deep/left.key": "", "top.key": ""}
    task = write_task(tmp_path, {f"environment/{name}": text for name, text in files.items()})
    _, (result,) = await play_commands(task, bubblewrap, "tool; pwd; cat made; find /srv -type f | sort")
    found = ["bin/tool", "renamed", "work/all/tool", "work/deep/kept", "work/existing/tool", "work/made"]
    assert result.output.splitlines() == [
        "hello one",
        "/srv/work",
        "one",
        *(f"/srv/{name}" for name in found),
    ]
    assert "skips the Dockerfile's package installs" in caplog.text


async def test_what_has_no_effect_is_warned_of(tmp_path, bubblewrap, caplog):
    toml = """version = "1.0"
        metadata.anything = 1
        environment = { skills_dir = "/skills", mcp_servers = [], env = { A = "b" } }
        solution.user = "me"
        steps = [{ name = "a", agent = { timeout_secs = 5 } }]"""
    write_task(tmp_path / "one", {"task.toml": toml, "steps/a/instruction.md": "Go."})
    await play(tmp_path, bubblewrap, agent="nop", exclude=["oen"])
    keys = ("environment.skills_dir", "solution.user", "steps.agent.timeout_secs")
    assert caplog.messages == [
        "args.exclude has patterns that match no task: oen",
        *(f"task.toml's {key} has no effect: one" for key in keys),
    ]


async def test_a_dockerfile_adds_to_etc_what_no_agent_can_change(tmp_path, bubblewrap):
    dockerfile = "FROM debian\nCOPY note /etc/demo/note\nRUN echo two >> /etc/demo/note\n"
    dockerfile += "RUN ! rm /etc/resolv.conf\n"
    files = {"environment/Dockerfile": dockerfile, "environment/note": "one\n"}
    task = write_task(tmp_path, files, test="grep -q two /etc/demo/note")
    commands = "cat /etc/demo/note", "rm /etc/demo/note", "touch /etc/new"
    episode, (read, *writes) = await play_commands(task, bubblewrap, *commands)
    assert (read.output, episode.reward) == ("one\ntwo\n", 1)
    assert all("Read-only" in result.output for result in writes)


async def test_a_build_of_several_stages_keeps_only_what_is_copied(tmp_path, bubblewrap):
    dockerfile = """FROM debian AS base
ENV WORD=inherited
WORKDIR /app
FROM base AS Build
ENV SECRET=answer
RUN mkdir -p "out put/deep" && touch "out put/deep/.file" a.txt b.txt left /etc/made
RUN <<END
#!/usr/bin/perl
open(my $tool, ">", "tool"); print $tool "echo ran";
END
FROM debian AS unused
RUN false
FROM base
COPY --from=build ["/app/out put", "copied"]
COPY --from=1 /app/*.txt /etc/made texts/
COPY --from=build --chmod=755 app/tool renamed
"""
    task = write_task(tmp_path, {"environment/Dockerfile": dockerfile})
    command = "echo $WORD$SECRET; ./renamed; find . /etc/made -type f 2>&- | sort"
    _, (result,) = await play_commands(task, bubblewrap, command)
    found = ["copied/deep/.file", "renamed", "texts/a.txt", "texts/b.txt", "texts/made"]
    assert result.output.splitlines() == ["inherited", "ran", *(f"./{name}" for name in found)]


async def test_a_file_that_a_stage_lacks_fails_by_line(tmp_path, bubblewrap):
    task = write_task(tmp_path, {"environment/Dockerfile": "FROM a\nFROM b\nCOPY --from=0 /none /app/\n"})
    (episode,) = await play(task, bubblewrap, agent="nop")
    assert episode.reward is None and "line 3: /none could not be copied" in episode.error


async def test_a_dockerfile_that_needs_more_fails_by_line(tmp_path, bubblewrap):
    task = write_task(
        tmp_path, {"environment/Dockerfile": "FROM debian\n\nRUN cd / && touch usr/bin/paceline-test\n"}
    )
    (episode,) = await play(task, bubblewrap, agent="nop")
    assert episode.reward is None and "Dockerfile, line 3" in episode.error and "Read-only" in episode.error


async def test_a_step_that_cannot_be_set_up_is_an_error_even_after_a_limit(tmp_path, bubblewrap):
    task = write_steps(tmp_path, **{"steps/b/workdir/setup.sh": "echo broken; exit 1"})
    (episode,) = await play(task, bubblewrap, agent=f"{AGENTS}:overflow")
    assert episode.reward is None and "setup.sh of step b failed: broken" in episode.error
