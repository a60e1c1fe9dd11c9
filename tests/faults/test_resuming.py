"""What a resume takes, and what it refuses."""

import json
import os
import random
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import msgspec
import pytest
import torch
import torch.distributed.checkpoint as dcp

from orchestrator.daemon.schedule.task_order import task_for
from orchestrator.results.ledger.reading import all_groups
from paceline import Task
from paceline._core.config.resolved import to_toml
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.runfolder import registry
from paceline._core.runfolder.continuity import check_model, check_tasks
from paceline._core.runfolder.files import write_atomically
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import newest_checkpoint
from tests.support.learners import config_of, one_rank
from tests.support.models import save_tiny_model
from tests.support.runs import Run, assert_accounted_for, paceline, wait_until
from tests.support.scripted_run import ScriptedRun
from trainer.checkpoints import Checkpoints, TornCheckpoint

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def holds(whole, part):
    """Later releases may add fields, but change none."""
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], item) for name, item in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def cache_format_1_model(tmp_path, monkeypatch):
    cached = tmp_path / "hub" / "models--fixtures--tiny"
    shutil.copytree(FORMAT_1 / "model", cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))


def test_a_run_that_format_1_left_when_it_was_killed_opens_whole_and_goes_on(tmp_path, monkeypatch):
    cache_format_1_model(tmp_path, monkeypatch)
    with Run(tmp_path, "-", "train.envs.low.args.think_s=0") as run:
        shutil.copytree(FORMAT_1 / "run", run.folder.path)
        shutil.copy(FORMAT_1 / "config.toml", tmp_path)
        groups = [json.loads(line) for line in (FORMAT_1 / "rollouts.jsonl").read_text().splitlines()]
        steps, evals = run.steps(), run.evals()
        assert holds(run.groups(), groups) and run.status()["step"] == len(steps) > newest_checkpoint(
            run.folder
        )
        paceline("export", run.folder.path, tmp_path / "export")

        run.finish(f"--set=run.steps={len(steps) + 3}")
        after = assert_accounted_for(run, len(steps) + 3)
        assert all(
            holds(after[each["id"] - 1]["episodes"], each["episodes"]) for each in groups if each["episodes"]
        )
        assert (run.steps()[: len(steps)], run.evals()[: len(evals)]) == (steps, evals)
        assert run.steps()[-1]["lr"] == 0.005 and run.steps()[-1]["grad_norm"] > 0


@pytest.mark.slow
def test_a_run_of_format_1_branches_from_a_step_that_has_only_its_checkpoint(tmp_path, monkeypatch):
    cache_format_1_model(tmp_path, monkeypatch)
    with Run(tmp_path, "-", "train.envs.low.args.think_s=0", "run.steps=6") as branch:
        parent = RunFolder(shutil.copytree(FORMAT_1 / "run", tmp_path / "parent"))
        shutil.rmtree(parent.version(4))
        shutil.copy(FORMAT_1 / "config.toml", tmp_path)
        branch.finish("--from", f"{parent.path}@4")
        assert [line["step"] for line in branch.steps()] == [1, 2, 3, 4, 5, 6]
        assert branch.steps()[4]["mismatch"] < 1e-8 < branch.steps()[4]["grad_norm"]


def test_a_folder_from_a_newer_release_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    assert "from a newer Paceline" in paceline("status", tmp_path, code=2).stderr


def test_changed_tasks_are_refused_and_other_counts_are_taken_without_skipping_a_task(tmp_path):
    """With scripted worker and trainer. It stops with a full queue, exactly at the end of an epoch."""
    with ScriptedRun(tmp_path, 7, "train.envs.low.args.train_tasks=6") as run:
        run.stall_trainer()
        process = run.start_all()
        wait_until(lambda: len(list(run.folder.groups.glob("*/*"))) == 10)
        process.terminate()
        assert process.wait() == 0
        output = run.finish("--set=train.envs.low.args.train_tasks=7", command="orchestrator", code=1)
        assert "train.envs.low have changed" in output and "had 6 tasks, and now has 7" in output

        run.stall_trainer(False)
        run.finish("--set=train.groups_per_step=3", "--set=train.group_size=2", command="orchestrator")
        train = [group for group in all_groups(run.folder) if group.split == "train"]
        assert [(each.task_index, each.status, each.losses) for each in train] == [
            (task_for(draw, 6, 0, "low"), "trained", 0) for draw in range(3 * 2 + 4 * 3)
        ]


@pytest.mark.parametrize(
    "change", [{"id": "x"}, {"prompt": "x"}, {"answer": "x"}, {"info": {"tests": ["x"]}}]
)
def test_one_changed_task_is_named_but_ends_no_run_that_is_under_way(tmp_path, change, caplog):
    folder, tasks = (
        RunFolder(tmp_path),
        [Task(id=f"t{n}", info={"with": object(), "set": {1, 2}, 3: 4}) for n in range(999)],
    )
    check_tasks(folder, "a/b", tasks[:5], "before any group")
    check_tasks(folder, "a/b", tasks, "first")
    folder.groups.mkdir()
    check_tasks(
        folder,
        "a/b",
        [Task(**vars(task) | {"info": {3: 4, "set": {2, 1}, "with": object()}}) for task in tasks],
        "next",
    )
    tasks[700] = Task(**vars(tasks[700]) | change)
    check_tasks(folder, "a/b", tasks, "next")
    assert "will not resume" in caplog.text
    with pytest.raises(FatalError, match=f"task '{tasks[700].id}', number 701, is not"):
        check_tasks(folder, "a/b", tasks, "last")


def test_other_weights_under_the_same_name_or_another_lora_are_refused(tmp_path):
    model, folder = save_tiny_model(tmp_path / "model"), RunFolder(tmp_path / "run")

    def config(**trainer):
        plain = msgspec.to_builtins(config_of(model, folder.path, **trainer))
        plain["train"]["envs"] = {"a": {"env": "lookup"}}
        return msgspec.convert(plain, Config)

    check_model(folder, config())
    for path in (folder.groups, folder.version(1)):
        path.mkdir(parents=True)
    folder.resolved_config.write_text(to_toml(config()))
    check_model(folder, config(ranks=2, lr=1.0))
    with pytest.raises(FatalError, match="lora unset, but the config has it at rank 4"):
        check_model(folder, config(lora={"rank": 4}))
    save_tiny_model(model, seed=1)
    with pytest.raises(FatalError, match=r"model\.safetensors of .* has changed"):
        check_model(folder, config())


def test_a_kill_at_any_write_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    """Before each file operation, it copies the folder as a SIGKILL would leave it."""
    folder, moments, is_watching = RunFolder(tmp_path / "run"), [], False
    checkpoints = Checkpoints(folder, one_rank(), keep=1)
    checkpoints.save({"x": torch.full([9], 1.0)}, 1)

    def copy_folder(event, arguments):
        nonlocal is_watching
        if is_watching and event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            is_watching = False
            moments.append(RunFolder(shutil.copytree(folder.path, tmp_path / str(len(moments)))))
            is_watching = True

    sys.addaudithook(copy_folder)
    is_watching = True
    checkpoints.save({"x": torch.full([9], 2.0)}, 2)
    is_watching = False
    for moment in moments:
        dcp.load(state := {"x": torch.zeros(9)}, checkpoint_id=moment.checkpoint(newest_checkpoint(moment)))
        assert state["x"].tolist() == [newest_checkpoint(moment)] * 9
    assert len(moments) > 8 and {newest_checkpoint(moment) for moment in moments} == {1, 2}


def zero_the_middle(path):
    data, third = bytearray(path.read_bytes()), path.stat().st_size // 3
    data[third : 2 * third] = bytes(third)
    path.write_bytes(data)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
@pytest.mark.parametrize(
    "tear",
    [os.remove, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 99), zero_the_middle],
)
def test_a_checkpoint_that_was_torn_later_gives_way_to_the_one_before(tmp_path, name, tear):
    folder = RunFolder(tmp_path)
    checkpoints = Checkpoints(folder, one_rank(), keep=2)
    for step in (1, 2):
        checkpoints.save({"model": {"x": torch.ones(9999)}}, step)
    tear(folder.checkpoint(2) / name)
    if (name, tear) == ("__0_0.distcp", zero_the_middle):  # only reading it shows this
        with pytest.raises(TornCheckpoint, match="step 2 is torn"):
            checkpoints.load({"model": {"x": torch.zeros(9999)}}, checkpoints.newest_intact())
    assert checkpoints.newest_intact() == newest_checkpoint(folder) == 1


def test_a_process_on_another_host_counts_as_ended_once_it_stops_renewing(tmp_path):
    folder = RunFolder(tmp_path)
    (folder.live / "processes").mkdir(parents=True)
    for host, renewed_at in (("gone", 1000), ("slow", 1100), ("here", 1200)):  # by the file system's clock
        entry = registry.Registration(role="worker", host=host, pid=1, started_at=renewed_at)
        (path := folder.live / "processes" / f"worker-{host}-1.json").write_bytes(msgspec.json.encode(entry))
        os.utime(path, (renewed_at, renewed_at))
    assert [entry.host for entry in registry.registered(folder)] == ["slow", "here"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_twenty_kills_of_everything_skip_no_task_and_train_none_twice(tmp_path):
    """With scripted worker and trainer."""
    rng, steps = random.Random(0), 150
    with ScriptedRun(tmp_path, steps, "train.envs.low.args={train_tasks=100, think_s=0.2}") as run:
        for _ in range(20):
            step = run.status()["step"] if run.folder.identity_file.exists() else 0
            processes = [
                run.start_role("worker"),
                run.start_role("trainer"),
                run.start(command="orchestrator"),
            ]
            run.reach_step(step + 1)
            time.sleep(rng.uniform(0, 0.3))
            for process in processes:
                process.send_signal(signal.SIGKILL)
                process.wait()
        assert run.start_all().wait() == 0
        train = [group for group in assert_accounted_for(run, steps) if group["split"] == "train"]
        assert sorted(group["task_id"] for group in train) == sorted([f"train{n}" for n in range(100)] * 3)


def test_a_process_in_another_container_is_not_looked_for_among_ours(tmp_path):
    entry = registry.Registration(role="worker", host=socket.gethostname(), pid=1, started_at=0, pid_space=7)
    write_atomically(tmp_path / "live/processes/worker-elsewhere.json", msgspec.json.encode(entry))
    assert registry.registered(RunFolder(tmp_path)) == [entry]
