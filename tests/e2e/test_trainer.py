"""Whole runs with the trainer's options."""

import os
import signal

import psutil
import pytest
import torch

from inference.vllm.server import reserved_port
from tests.support.adapters import save_adapter
from tests.support.families import save_family
from tests.support.models import plain_logprobs, plain_model
from tests.support.runs import Run, assert_accounted_for, paceline, turns_of


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_lora_from_an_adapter_reaches_the_workers_and_resumes(tmp_path, tiny_model, engine):
    tuned = save_adapter(tmp_path / "start", plain_model(tiny_model), target_modules="all-linear")
    settings = [
        "trainer.lora.rank=4",
        "trainer.ranks=2",
        "train.max_staleness=0",
        f"inference.engine={engine}",
    ]
    settings += ["trainer.loss.kl=0.01", "trainer.checkpoint_every=1"]
    with Run(tmp_path, tmp_path / "start", *settings) as run:
        run.finish()
        run.finish("--set=run.steps=4", "--set=trainer.ranks=1", "--set=inference.engine=embedded")
        first = [turn for group in run.groups() for turn in turns_of(group) if set(turn["versions"]) == {0}]
        assert first
        for turn in first:
            expected = plain_logprobs(tuned, turn["prompt_ids"], turn["token_ids"], turn["temperature"])
            torch.testing.assert_close(torch.tensor(turn["logprobs"]), expected, atol=1e-3, rtol=0)
        assert all(line["mismatch"] < 1e-8 for line in run.steps())
        assert run.steps()[0]["reference_kl"] < 1e-8 < 1e-4 < run.steps()[3]["reference_kl"]
        paceline("export", run.folder.path, tmp_path / "adapter", "--adapter")
        assert (tmp_path / "adapter" / "adapter_config.json").exists()


@pytest.mark.slow
def test_a_trainer_on_two_nodes_outlives_the_death_of_one(tmp_path, tiny_model):
    with reserved_port("127.0.0.1", 0) as port:
        settings = ["trainer.ranks=2", "trainer.nodes=2", f"trainer.address=127.0.0.1:{port}", "run.steps=16"]
        with Run(tmp_path, tiny_model, *settings, "train.envs.low.args.think_s=0.5", "eval.every=0") as run:
            second, first = run.start("--node=1", command="trainer"), run.start()
            run.reach_step(3)
            (rank,) = [pid for pid in run.pids("trainer") if psutil.Process(pid).environ()["RANK"] == "1"]
            os.kill(rank, signal.SIGKILL)
            assert (first.wait(), second.wait()) == (0, 0)
            assert_accounted_for(run, 16)


@pytest.mark.slow
def test_context_and_expert_parallelism_outlive_a_rank_and_resume_under_another_layout(tmp_path):
    model = save_family(tmp_path / "model", "qwen3_5_moe")
    settings = ["trainer={ranks=4, context_parallel=2, expert_parallel=2, checkpoint_every=2, lr=1e-3}"]
    settings += ["trainer.router_replay=true", "train.max_staleness=0", "eval.every=0", "run.steps=6"]
    with Run(tmp_path, model, *settings) as run:
        process = run.start()
        run.reach_step(3)
        os.kill(run.pids("trainer")[-1], signal.SIGKILL)
        assert process.wait() == 0
        run.finish("--set=run.steps=8", "--set=trainer={ranks=2, context_parallel=1, expert_parallel=2}")
        assert_accounted_for(run, 8, max_staleness=0)
        log = (run.folder.logs / "trainer.log").read_text()
        assert log.count("training on cpu") == 4 + 4 + 2 and "loaded the checkpoint of step 6" in log
        # The sampler has the published weights, so these would differ after a wrong load.
        assert all(line["mismatch"] < 1e-8 for line in run.steps())
        assert any(line["grad_norm"] for line in run.steps()[6:])


def test_a_fault_in_the_users_advantages_ends_the_run_with_its_cause(tmp_path, tiny_model):
    (tmp_path / "own.py").write_text("def broken(rewards):\n    return 1 / 0\n")
    with Run(tmp_path, tiny_model, f"train.advantage.function={tmp_path}/own.py:broken") as run:
        assert run.finish(code=1).endswith("ZeroDivisionError: division by zero\n")
