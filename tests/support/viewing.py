"""Serves the viewer to tests, and writes the scripted run folders that only they need."""

import asyncio
import contextlib
import json
import re
import signal
import subprocess
import threading

import msgspec
from aiohttp.test_utils import TestClient, TestServer

from orchestrator.viewer.routes import application
from paceline._core.arrays import count, pack_floats
from paceline._core.config.resolved import to_toml
from paceline._core.config.schema import Config
from paceline._core.records import GroupSummary
from paceline._core.runfolder.parent import Origin
from tests.support.runs import PACELINE
from tests.support.scripted_folders import ScriptedRun, played, scored
from tests.support.workers import serving

_NEW_IN_LINES = {"envs", "teacher_kl", "sft_loss", "held_out_loss"}
_NEW_IN_LINES |= {"reply_tokens", "turns", "metrics", "roles", "stops", "failures"}
_NEW_IN_RECORDS = {"answer", "prompt", "objective", "teacher_weight", "role_rewards", "note", "error_place"}
_NEW_IN_TURNS = {"messages", "tools", "role", "reward", "advantage", "teacher_logprobs"}


@contextlib.asynccontextmanager
async def viewing(*folders, token=""):
    async with TestClient(TestServer(application(folders, token))) as client:

        async def get(path, status=200, **options):
            response = await client.get(path, **options)
            assert response.status == status, await response.text()
            return await (response.json() if response.content_type.endswith("json") else response.text())

        yield get


@contextlib.contextmanager
def viewer(*folders):
    """The address of a real `paceline view`."""
    command = [*PACELINE, "view", *(folder.path for folder in folders)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/$", process.stdout.readline())[0]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


@contextlib.contextmanager
def on_a_thread(server):
    """Enters an async context on a loop of its own, for a test that blocks."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(server.__aenter__(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(server.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def served(*folders, token=""):
    return on_a_thread(serving(application(folders, token)))


def as_an_earlier_release(run):
    """Closes the run, and takes out of its folder each field that earlier releases did not write."""

    def without(fields, names):
        return {name: value for name, value in fields.items() if name not in names}

    for group in run.ledger.groups_after(0, 1000):
        if group.summary:
            fields = without(msgspec.to_builtins(group.summary), _NEW_IN_LINES)
            group.summary = msgspec.convert(fields, GroupSummary)
            run.ledger.save(group)
            file = run.folder.group(group.id)
            record = without(msgspec.msgpack.decode(file.read_bytes()), _NEW_IN_RECORDS)
            record["episodes"] = [
                without(each, _NEW_IN_RECORDS) | {"turns": [without(t, _NEW_IN_TURNS) for t in each["turns"]]}
                for each in record["episodes"]
            ]
            file.write_bytes(msgspec.msgpack.encode(record))
    for file in (run.folder.metrics, run.folder.evals):
        lines = (without(json.loads(line), _NEW_IN_LINES) for line in file.read_text().splitlines())
        file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return run.close()


def record_config(folder, lr, **args):
    tables = {"run": {"dir": str(folder.path)}, "model": {"name": "m"}, "trainer": {"lr": lr}}
    config = msgspec.convert(tables | {"train": {"envs": {"tides": {"env": "e:E", "args": args}}}}, Config)
    folder.resolved_config.write_text(to_toml(config, with_secrets=True))
    return config


def collapse_and_branch(home):
    """Two runs of the one task "oban". The first collapses after step 2, and the second goes on from it."""
    parent, branch = ScriptedRun(home / "hot"), ScriptedRun(home / "cool")
    for reward in (0.5, 1.0, 0.25, 0.0):
        parent.play(scored(0.0, reward), task="oban")
        parent.step()
    record_config(parent.folder, 0.01, api_key="sk-first-secret")
    Origin.of(parent.folder, 2).write(branch.folder.parent_file)
    for _ in range(2):  # so that its steps count on from 2
        branch.step()
    branch.folder.metrics.write_text("")
    for reward in (0.25, 0.5, 0.75):
        branch.play(
            [played("High tide?", "In the branch.", reward=each) for each in (1.0, reward)], task="oban"
        )
        branch.step()
    record_config(branch.folder, 0.001, api_key="sk-second-secret", token="sk-third-secret")
    return parent.close(), branch.close()


def recipes_run(path):
    """Group 1 is a demonstration, 2 learns from a teacher alone, and 3 has roles and a hundred metrics."""
    run = ScriptedRun(path)
    written = played("Hello.", "Skipped.", "High tide?", "At noon.", reward=None, advantage=1.0)
    for turn in written.turns:
        turn.logprobs, turn.versions, turn.temperature = b"", b"", 1.0
    written.turns[0].trained = False
    run.play([written], env="lessons", task="written", objective="sft")

    taught = [played("High tide?", "At noon.", reward=None) for _ in range(2)]
    for turn in (episode.turns[0] for episode in taught):
        turn.teacher_logprobs = pack_floats([-1.0] * (count(turn.token_ids) - 1))
    run.play(taught, env="pupil", task="taught", teacher_weight=1.0)

    def debate(won):
        metrics = {f"part{number:02}": number * won for number in range(100)}
        roles = {"pro": won, "con": 1 - won}
        episode = played("For?", "Yes.", "Against?", "No.", reward=won, metrics=metrics, role_rewards=roles)
        episode.turns[0].role, episode.turns[1].role = "pro", "con"
        episode.turns[0].reward = 0.25
        return episode

    run.play([debate(1.0), debate(0.0)], env="debate", task="roles")
    run.step(sft_loss=2.5, held_out_loss={"lessons": 2.75}, teacher_kl=0.125)
    run.evaluate([debate(1.0), debate(1.0), played("Go on.", "And", reward=0.0, stop="length")], env="debate")
    return run.close()
