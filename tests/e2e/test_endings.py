"""How runs stop, fail and come back."""

import os
import re
import signal

import psutil
import pytest
import tomli_w

from paceline._core.runfolder.versions import newest_checkpoint
from tests.support.runs import ENVS, Run, assert_accounted_for, is_alive, paceline, wait_until

SLOW = "train.envs.low.args.think_s=0.3"


@pytest.mark.own_fork_server
def test_ctrl_c_saves_and_the_same_command_resumes(tmp_path, tiny_model):
    with Run(
        tmp_path, tiny_model, "run.steps=20", "eval.every=8", "trainer.checkpoint_every=99", SLOW
    ) as run:
        process = run.start(start_new_session=True)
        run.reach_step(2)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal sends it
        assert process.wait() == 0
        status = run.status()
        assert (status["state"], status["processes"]) == ("stopped", [])
        assert 2 <= status["step"] == newest_checkpoint(run.folder) == len(run.steps()) < 20
        assert not any(map(is_alive, family))
        played = {group["id"]: group["episodes"] for group in run.groups() if group["episodes"]}

        run.finish()
        groups = assert_accounted_for(run, 20)
        assert all(group["episodes"] == played[group["id"]] for group in groups if group["id"] in played)
        assert len({group["task_id"] for group in groups if group["split"] == "train"}) == 40
        assert [line["version"] for line in run.evals()] == [0, 8, 16, 20]


@pytest.mark.slow
@pytest.mark.own_fork_server
def test_no_process_outlives_a_killed_supervisor(tmp_path, tiny_model):
    with Run(tmp_path, tiny_model, "run.steps=9999", f"train.envs.low.env={ENVS}:StartsDaemons", SLOW) as run:
        process = run.start()
        run.reach_step(1)
        assert "is in use" in paceline("run", *run.arguments, code=1).stderr
        family = psutil.Process(process.pid).children(recursive=True)
        assert any("time.sleep(600)" in " ".join(member.cmdline()) for member in family)
        process.kill()
        wait_until(lambda: not any(map(is_alive, family)), seconds=10)
        assert run.status()["state"] == "failed"
        assert run.groups()


@pytest.mark.slow
def test_each_role_is_replaced_while_the_others_stay_up(tmp_path, tiny_model):
    with Run(tmp_path, tiny_model, "run.steps=60", "trainer.checkpoint_every=7", "eval.every=9", SLOW) as run:
        process = run.start()
        for step, role in enumerate(("runner", "orchestrator", "worker", "trainer"), 1):
            run.reach_step(step * 10)
            others = {other: run.pids(other) for other in {"orchestrator", "worker", "trainer"} - {role}}
            os.kill(run.pids(role)[0], signal.SIGKILL)
            run.reach_step(step * 10 + 8)
            assert {other: run.pids(other) for other in others} == others
        assert process.wait() == 0
        groups = assert_accounted_for(run, 60)
        assert not any(episode["error"] for group in groups for episode in group["episodes"])
        assert [line["version"] for line in run.evals()] == [*range(0, 60, 9), 60]


def test_a_task_that_kills_runners_is_dropped_and_a_blocked_runner_replaced(tmp_path, tiny_model):
    settings = [
        f"train.envs.low.env={ENVS}:HurtsItsRunner",
        f'train.envs.low.args={{marker_path="{tmp_path}/blocked", train_tasks=6}}',
        "orchestrator.silence_s=3",
    ]
    with Run(tmp_path, tiny_model, *settings) as run:
        run.finish()
        fates = {
            group["task_id"]: group["reason"] for group in assert_accounted_for(run, 3) if group["reason"]
        }
        assert fates == {"train0": "crashes"}
        log = (run.folder.logs / "orchestrator.log").read_text()
        assert "was silent for 3 s" in log and re.search(r'envs.py", line \d+ in setup', log)


def test_an_env_that_cannot_start_ends_the_run_with_its_error(tmp_path, tiny_model):
    with Run(tmp_path, tiny_model, f"train.envs.low.env={ENVS}:CannotStart") as run:
        assert run.finish(code=1).endswith("FileNotFoundError: questions.jsonl\n")
        status = run.status()
        assert (status["state"], status["processes"]) == ("failed", [])
        assert "train.envs.low could not start" in status["error"]


def test_a_run_whose_every_episode_fails_does_not_pass_for_done(tmp_path, tiny_model):
    with Run(tmp_path, tiny_model, f"train.envs.low.env={ENVS}:Broken") as run:
        assert run.finish(code=1).endswith("RuntimeError: the grader is down\n")
        assert [(line["reward"], line["groups"]) for line in run.steps()] == [(None, {"errors": 2})] * 3


@pytest.mark.slow
def test_an_eval_or_fewer_steps_on_a_stopped_run_lose_nothing(tmp_path, tiny_model):
    with Run(tmp_path, tiny_model, "run.steps=99", "train.max_staleness=6", "inference.workers=2") as run:
        process = run.start("--set=eval.envs.held_out.args.think_s=600")
        run.reach_step(5)
        process.terminate()
        assert process.wait() == 0
        step = run.status()["step"]

        other = {"run": {"dir": "run"}, "model": {"name": str(tiny_model)}}
        other["eval"] = {"envs": {"other": {"env": f"{ENVS}:LowLetters", "sampling": {"max_tokens": 2}}}}
        (tmp_path / "other.toml").write_text(tomli_w.dumps(other))
        paceline("eval", tmp_path / "other.toml")
        assert [(line["env"], line["version"]) for line in run.evals()] == [("other", step)]
        assert run.status()["state"] == "stopped"

        run.finish(f"--set=run.steps={step}")
        owed = [line["version"] for line in run.evals() if line["env"] == "held_out" and not line["errors"]]
        assert owed == [*range(0, step, 2), step]
        assert all(group["status"] in ("trained", "evaluated") or group["reason"] for group in run.groups())
