"""Follows docs/tutorial.md in an empty folder, with the page's own files and commands."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
import urllib.request
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
EVAL_TASKS = 32

pytestmark = [pytest.mark.slow, pytest.mark.own_fork_server, pytest.mark.timeout(1800)]


def follow(folder):
    """Saves the page's files and runs its commands, in its order. Yields what each command printed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "text": True}
    for prose, language, block in re.findall(r"(.*?)```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if language != "sh":
            (folder / re.search(r"as\s`(\S+)`:\s*$", prose)[1]).write_text(block)
            continue
        for command in block.splitlines():
            words = shlex.split(command)
            output = view(words, options) if words[1] == "view" else run(words, options)
            print(f"$ {command}\n{output}")
            yield output


def run(words, options):
    done = subprocess.run(words, capture_output=True, **options)
    assert done.returncode == 0, f"{shlex.join(words)}\n{done.stdout}{done.stderr}"
    return done.stdout


def view(words, options):
    """Returns the page at the printed address, and ends the command with Ctrl-C."""
    with subprocess.Popen(words, stdout=subprocess.PIPE, **options) as viewer:
        try:
            url = re.search(r"http://127\.0\.0\.1:\S+", viewer.stdout.readline())[0]
            without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with without_proxy.open(url, timeout=60) as response:
                page = response.read().decode()
            viewer.send_signal(signal.SIGINT)
            viewer.wait(60)
        finally:
            viewer.kill()
    return page


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    for name in ("runs", "my-model"):  # gigabytes, which pytest would keep
        shutil.rmtree(tmp_path / name, ignore_errors=True)


def test_the_tutorial_does_what_it_says(folder):
    outputs = follow(folder)
    parent, branch = folder / "runs/records", folder / "runs/slow"

    checked = tomllib.loads(next(outputs))
    assert checked["trainer"]["loss"]["name"] == "cispo"

    scripted = next(outputs)
    for text in ("Reply with only the", "reward: 0\n", "found: 1\n", "right value, but with extra text"):
        assert text in scripted
    sampled = next(outputs)
    assert "assistant (turn 1" in sampled
    assert "reward: " in sampled
    assert not (folder / "runs").exists()

    assert len(re.findall(r"step +\d+/12", next(outputs))) == 12
    scores = {line["version"]: line["score"] for line in lines(parent / "evals.jsonl")}
    assert list(scores) == [0, 6, 12]
    assert scores[0] < 0.25
    assert scores[12] > 0.5
    assert {"exact", "found"} <= set(lines(parent / "metrics.jsonl")[-1]["envs"]["records"]["metrics"])

    status = next(outputs)
    assert "done" in status
    assert re.search(r"kept steps: .*6.*12", status)
    assert re.findall(r"=== group .* eval-0 +step (\d+)", next(outputs)) == ["0", "6", "12"]
    assert re.search(rf"{scores[0]:.3f} +{scores[12]:.3f} .*\*", next(outputs))
    assert "<title>" in next(outputs)

    next(outputs)
    assert json.loads((branch / "parent.json").read_text())["step"] == 6
    assert [line["lr"] for line in lines(branch / "metrics.jsonl")] == [1e-5] * 6 + [1e-6]
    assert len(lines(parent / "metrics.jsonl")) == 12
    compared = next(outputs)
    assert f"{scores[6]:.3f}" in compared
    assert "trainer.lr" in compared

    next(outputs)
    best = max(scores, key=scores.get)
    assert json.loads((folder / "my-model/paceline.json").read_text())["step"] == best
    # Rounding may tip one close reply.
    assert float(next(outputs)) == pytest.approx(scores[best], abs=1.5 / EVAL_TASKS)
    assert next(outputs, None) is None, "the page has a command that this test does not check"
