"""The Python API, on a real run and on a folder with scripted episodes."""

import subprocess
import sys

import numpy as np
import pandas
import pytest

import orchestrator
from orchestrator import ConfigError, Run, RunFailed, start_run
from tests.support.runs import ENVS, wait_until
from tests.support.scripted_folders import varied_run


def settings_of(home, model, env="LowLetters"):
    return {
        "run.dir": home / "run",
        "model": {"name": model, "max_length": 512},
        "train": {"groups_per_step": 1, "group_size": np.int64(2), "sampling": {"max_tokens": 4}},
        "train.envs.low.env": f"{ENVS}:{env}",
    }


def test_importing_the_package_loads_none_of_it():
    program = "import sys, orchestrator; print([name for name in sys.modules if 'orchestrator.' in name])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
    assert not hasattr(orchestrator, "checked_config")


def test_records_are_flat(tmp_path):
    run = Run(varied_run(tmp_path).close().path)
    for records in (run.metrics(), run.evals(), run.episodes()):
        values = [value for record in records for value in record.values()]
        assert values and all(isinstance(value, int | float | str | None) for value in values)
    steps = pandas.DataFrame(run.metrics())
    assert (list(steps.step), list(steps.loss), steps["envs.tides.reward"][0]) == ([1, 2], [1.0, 0.5], 0.25)
    (line,) = run.evals()
    assert line["step"] == 0 and line["ci95.low"] < line["score"] < line["ci95.high"]
    maps = run.episodes(env="maps", step=1)
    assert [(each["reward"], each["reply"]) for each in maps] == [
        (None, None),
        (0.1, "At noon."),
        (0.2, "At noon."),
    ]
    assert len(run.episodes(split="eval")) == 3


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"trainer.lrr": 1}, "settings: trainer.lrr: unknown key"),
        ({"trainer.lr": None}, "trainer.lr: a config cannot hold this value"),
        ({"a b": 1}, "'a b' is not a key"),
        ({"trainer.keep.best": "test"}, "test is not an enabled eval env"),
    ],
)
def test_bad_settings_raise_at_once_and_make_no_folder(tmp_path, tiny_model, more, message):
    with pytest.raises(ConfigError, match=message):
        start_run(settings=settings_of(tmp_path, tiny_model) | more)
    with pytest.raises(ConfigError, match="not a run folder"):
        Run(tmp_path / "run")


@pytest.mark.slow
def test_a_run_is_read_while_live_stopped_and_resumed(tmp_path, tiny_model, shared_forks):
    run = start_run(settings=settings_of(tmp_path, tiny_model) | {"run.steps": 10**6})
    try:
        wait_until(run.metrics)
        assert len(run.episodes(step=1)) == 2
        with pytest.raises(TimeoutError):
            Run(run.path).wait(0)
        with pytest.raises(ConfigError, match="already running"):
            start_run(run.path)
    finally:
        run.stop()
    assert run.wait().state == "stopped"
    steps = len(run.metrics()) + 2
    assert len(start_run(run.path, settings={"run.steps": steps}).wait().metrics()) == steps
    with pytest.raises(RunFailed, match="nothing was trained"):
        start_run(run.path, settings={"trainer.lr": 0.5}).wait()
    assert run.state == "done"


@pytest.mark.slow
def test_a_failure_raises_with_its_cause(tmp_path, tiny_model, shared_forks):
    run = start_run(settings=settings_of(tmp_path, tiny_model, "CannotStart"))
    for each in (run, Run(run.path)):
        with pytest.raises(RunFailed, match=r"questions\.jsonl"):
            each.wait()
