"""Real roles, killed and frozen."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

from orchestrator.results.status import current_status
from paceline._core.runfolder.faults import recorded_faults
from paceline._core.runfolder.versions import newest_checkpoint, newest_version
from tests.support.chaos import ROLES, chaos_settings, recipe_settings, survive_chaos
from tests.support.models import save_tiny_model
from tests.support.runs import Run, assert_accounted_for, is_alive, turns_of, wait_until
from tests.support.scripted_run import ScriptedRun


@pytest.mark.slow
def test_a_run_finishes_unattended_through_random_kills_and_freezes(tmp_path, tiny_model):
    with Run(tmp_path, tiny_model, *chaos_settings(4)) as run:
        groups = survive_chaos(run, faults=4, seed=1)
        assert {group["reason"] for group in groups} <= {None, "no_signal"}
        assert len(recorded_faults(run.folder)) >= 3  # a runner may end with its orchestrator


@pytest.mark.slow
def test_so_does_one_with_sft_a_teacher_roles_and_a_curriculum(tmp_path, tiny_model):
    teacher = save_tiny_model(tmp_path / "teacher", seed=1)
    with Run(tmp_path, tiny_model, *chaos_settings(5), *recipe_settings(teacher)) as run:
        groups = survive_chaos(run, faults=5, seed=2, roles=(*ROLES, "teacher"))
        assert {group["reason"] for group in groups} <= {None, "no_signal"}
        assert "teacher" in {fault.role for fault in recorded_faults(run.folder)}
        steps = run.steps()
    assert all(any(line[key] for line in steps) for key in ("sft_loss", "held_out_loss", "teacher_kl"))
    assert any(line["envs"].get("game", {}).get("roles") for line in steps)
    taught = [turn for group in groups if group["env"] == "taught" for turn in turns_of(group)]
    assert taught and all(turn["teacher_logprobs"] for turn in taught)


@pytest.mark.slow
def test_a_teacher_that_stays_down_holds_its_groups_and_the_status_says_so(tmp_path, tiny_model):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with Run(tmp_path, tiny_model, f"train.envs.low.teacher.url={url}") as run:
            run.start()
            wait_until(lambda: "the teacher of low" in (current_status(run.folder).waiting_for or ""))
            assert url in run.status()["waiting_for"] and not run.steps()


@pytest.mark.slow
def test_a_killed_trainer_and_a_torn_checkpoint_give_the_weights_of_an_undisturbed_run(tmp_path, tiny_model):
    settings = ["run.steps=10", "train.max_staleness=0", "trainer.checkpoint_every=3", "trainer.lr=1e-3"]
    settings += ["trainer.keep_checkpoints=2", "train.envs.low.args.think_s=0.3", "eval.every=0"]
    with (
        Run(tmp_path / "calm", tiny_model, *settings) as calm,
        Run(tmp_path / "hit", tiny_model, *settings) as hit,
    ):
        processes = [calm.start(), hit.start()]
        wait_until(lambda: newest_checkpoint(hit.folder) == 6 and newest_version(hit.folder) == 7)
        os.kill(hit.pids("trainer")[0], signal.SIGKILL)
        os.truncate(next(hit.folder.checkpoint(6).glob("*.distcp")), 1000)
        assert [process.wait() for process in processes] == [0, 0]
        assert "loaded the checkpoint of step 3" in (hit.folder.logs / "trainer.log").read_text()
        assert_accounted_for(hit, 10, max_staleness=0)
        base, expected, found = (
            load_file(folder / "model.safetensors")
            for folder in (tiny_model, calm.folder.version(10), hit.folder.version(10))
        )
        assert max((expected[name] - base[name]).abs().max() for name in base) > 5e-3
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.own_fork_server
def test_two_ranks_listen_on_loopback_only_and_save_when_every_process_gets_sigterm(tmp_path, tiny_model):
    settings = ["run.steps=999", "trainer.ranks=2", "trainer.checkpoint_every=999", "orchestrator.grace_s=30"]
    with Run(tmp_path, tiny_model, *settings, "train.envs.low.args.think_s=0.3") as run:
        process = run.start()
        run.reach_step(3)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        hosts = {each.laddr.ip for one in family for each in one.net_connections() if each.status == "LISTEN"}
        assert hosts == {"127.0.0.1"}
        for member in family:  # as Slurm and systemd do
            member.terminate()
        assert process.wait() == 0
        assert newest_checkpoint(run.folder) == newest_version(run.folder) >= 3
        assert (run.status()["state"], run.status()["faults"]) == ("stopped", [])


@pytest.mark.cold
def test_no_process_outlives_a_supervisor_that_is_killed_as_it_starts(tmp_path, tiny_model):
    with Run(tmp_path, tiny_model) as run:
        process = run.start()
        wait_until(lambda: len(psutil.Process(process.pid).children()) == 4)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_until(lambda: not any(map(is_alive, family)), seconds=10)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "run"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.system
@pytest.mark.slow
def test_a_full_disk_ends_the_run_with_that_cause_and_costs_no_state(tmp_path, tiny_model, small_disk):
    settings = ["run.steps=14", "trainer.checkpoint_every=2", "train.envs.low.args.think_s=0.5"]
    with Run(tmp_path, tiny_model, *settings, "orchestrator.give_up_s=40") as run:
        process = run.start()
        run.reach_step(5)
        with (small_disk / "filler").open("wb", buffering=0) as filler:
            while process.poll() is None:  # it takes whatever the run frees, too
                with contextlib.suppress(OSError):
                    filler.write(bytes(1 << 22))
                time.sleep(0.005)
        assert process.returncode == 1
        assert "No space left on device" in run.output().splitlines()[-1]
        assert "No space left on device" in run.status()["error"]
        steps = run.steps()
        assert newest_checkpoint(run.folder) >= 2

        (small_disk / "filler").unlink()
        run.finish()
        assert {group["reason"] for group in assert_accounted_for(run, 14)} <= {None, "no_signal"}
        assert run.steps()[: len(steps)] == steps


@pytest.mark.system
@pytest.mark.slow
def test_a_disk_that_comes_back_is_named_meanwhile_and_costs_no_task(tmp_path, small_disk):
    """With scripted worker and trainer."""
    with ScriptedRun(tmp_path, 8, "train.envs.low.args.think_s=0.5") as run:
        run.stall_trainer()  # the scripted one has no supervisor, and must not meet the full disk
        process = run.start_all()
        wait_until(lambda: list(run.folder.groups.glob("*/*")))
        with (small_disk / "filler").open("wb", buffering=0) as filler:
            while run.output("orchestrator").count("Restarting the orchestrator") < 6:
                assert process.poll() is None
                with contextlib.suppress(OSError):
                    filler.write(bytes(1 << 22))
                time.sleep(0.005)
        wait_until(lambda: "No space left on device" in (current_status(run.folder).waiting_for or ""))
        (small_disk / "filler").unlink()
        run.stall_trainer(False)
        assert process.wait() == 0
        assert {group["reason"] for group in assert_accounted_for(run, 8)} <= {None, "no_signal"}
