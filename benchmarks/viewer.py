"""How quickly the viewer answers at 100,000 episodes, on a SYNTHETIC run folder: no model wrote any of it.

The baseline is the way to the same answers without the viewer: a pass over `paceline rollouts --json`.
Only that command is charged, and not the filtering. docs/viewer.md has the figures.
"""

import argparse
import json
import random
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import msgspec
import psutil

from orchestrator.results.ledger import journal
from orchestrator.results.ledger.aggregate import step_line
from orchestrator.results.ledger.ledger import Ledger
from orchestrator.results.status import Status, write_status
from orchestrator.runner.stages.summary import summarize_group
from paceline._core.arrays import pack_floats, pack_ints
from paceline._core.config.schema import Config
from paceline._core.records import EpisodeRecord, GroupRecord, Turn, encode_record
from paceline._core.runfolder.files import write_atomically
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import StepResult
from renderer import Renderer

PACELINE = [sys.executable, "-P", "-m", "orchestrator.cli"]
GROUPS_PER_STEP, TURNS, REPEATS = 10, 3, 20
ENVS = ("maths", "code", "search")
WORDS = "the tide turns at noon and each boat waits for it behind a long stone wall".split()  # noqa: SIM905


def synthetic_run(folder: RunFolder, model: str, episodes: int, group_size: int) -> None:
    """Rewards rise with the step. One episode in 50 is truncated, and one in 200 fails."""
    config = msgspec.convert({"run": {"dir": str(folder.path)}, "model": {"name": model}}, Config)
    folder.claim(config)
    renderer, chance, ledger = Renderer.load(model), random.Random(0), Ledger.own(folder.ledger)
    prompts, replies = (
        [
            renderer.render([{"role": "user", "content": " ".join(chance.choices(WORDS, k=130))}])
            for _ in "abc"
        ]
        for _ in range(2)
    )
    turns = [
        Turn(
            parent=index - 1 if index else None,
            new_prompt_ids=pack_ints(prompts[index]),
            token_ids=pack_ints(replies[index][-140:-10]),
            logprobs=pack_floats([-chance.expovariate(2) for _ in range(130)]),
            versions=pack_ints([0] * 130),
            temperature=1.0,
            reply=renderer.parse(replies[index][-140:-10]),
            trained=True,
        )
        for index in range(TURNS)
    ]

    def episode(skill: float) -> EpisodeRecord:
        if (luck := chance.random()) < 0.005:
            return EpisodeRecord(error="synthetic failure", stop="error")
        stop = chance.choice(("length", "timeout")) if luck < 0.025 else "done"
        return EpisodeRecord(reward=float(chance.random() < skill), stop=stop, turns=turns)

    steps = max(1, episodes // (group_size * GROUPS_PER_STEP))
    with ledger.transaction():
        for step in range(1, steps + 1):
            groups = [
                ledger.admit("train", ENVS[at % 3], 0, 0, group_size, 0) for at in range(GROUPS_PER_STEP)
            ]
            for group in groups:
                skill = 0.2 + (0.3 + 0.2 * ENVS.index(group.env)) * step / steps
                record = GroupRecord(episodes=[episode(skill) for _ in range(group_size)])
                group.summary, group.task_id = (
                    summarize_group(record, "train", config),
                    f"synthetic-{group.id}",
                )
                group.status, group.step = "trained", step
                write_atomically(folder.group(group.id), encode_record(record), durable=False)
                ledger.save(group)
            journal.append(folder.metrics, [step_line(step, StepResult(), groups, step)])
    ledger.close()
    write_status(folder, Status(state="done", step=steps))


def baseline(folder: RunFolder) -> None:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*PACELINE, "rollouts", folder.path, "--json"], stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    spent = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    report("Baseline: one pass of `paceline rollouts --json`", spent)


def measure_server(url: str, server: psutil.Process) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path: str) -> dict:
        with opener.open(f"{url}api/{path}") as reply:
            return json.load(reply)

    def cpu_s() -> float:
        return sum(server.cpu_times()[:2])

    def timed(label: str, paths: list[str]) -> None:
        before = cpu_s()
        for path in paths:
            get(path)
        report(label, (cpu_s() - before) / len(paths))

    while (run := get("run"))["problem"]:
        pass
    groups = get("groups")["total"]
    report(f"Start, load {run['episodes']:,} episodes in {groups:,} groups, first page", cpu_s())
    timed("Curves", ["run"] * REPEATS)
    timed("A curve by env", ["figure?name=train/stops"] * REPEATS)
    timed("A poll that finds nothing new", [f"run?known={run['revision']}"] * REPEATS * 5)
    timed("Filter by env, step and reward", ["groups?env=train/code&step_min=100&reward_max=0.3"] * REPEATS)
    timed("Sort all by reward", ["groups?order=lowest"] * REPEATS)
    timed("Filter by stop reason", ["groups?stop=length"] * REPEATS)
    timed("Open the first episode, with the tokenizer's load", ["groups/1/episodes/0/turns/0"])
    some = random.Random(1).choices(range(1, groups + 1), k=REPEATS)
    timed("Open an episode", [f"groups/{group}/episodes/0/turns/0" for group in some])
    print(f"Memory: {server.memory_info().rss / 2**20:.0f} MiB")


def measure_page(url: str) -> None:
    from tests.support.browsers import Page, started

    spent = []
    with started("chromium") as driver:
        for _ in range(5):
            driver.switch_to.new_window("tab")
            driver.execute_cdp_cmd("Performance.enable", {"timeDomain": "threadTicks"})
            driver.get(f"{url}#show=logprob")
            Page(driver).find(".tokens")
            metrics = driver.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
            spent += [each["value"] for each in metrics if each["name"] == "TaskDuration"]
    report("Chromium's main thread: load and draw the whole page", statistics.median(spent))


def report(label: str, seconds: float) -> None:
    print(f"{label:<66}{seconds * 1000:>9,.1f} ms of CPU", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the synthetic run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="synthetic-run-") as scratch:
        folder = RunFolder(options.keep or scratch)
        if options.keep and options.keep.exists():
            parser.error(f"{options.keep} exists")
        synthetic_run(folder, options.model, options.episodes, options.group_size)
        size = sum(path.stat().st_size for path in folder.groups.rglob("*.msgpack"))
        print(f"A synthetic run, with {size / 1e6:,.0f} MB of groups")
        baseline(folder)
        with subprocess.Popen([*PACELINE, "view", folder.path], stdout=subprocess.PIPE, text=True) as server:
            try:
                url = re.search(r"http://\S+", server.stdout.readline())[0]
                measure_server(url, psutil.Process(server.pid))
                if shutil.which("chromedriver"):
                    measure_page(url)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
