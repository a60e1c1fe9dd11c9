"""SFT and distillation in whole runs, with tiny real models."""

import json

import pytest

import orchestrator
from tests.support.models import plain_logprobs, plain_model
from tests.support.runs import ENVS, Run, turns_of

LARGEST_ADVANTAGE = """
def loss(tokens, out_path):
    with open(out_path, "a") as file:
        print(tokens.advantages.abs().max().item(), file=file)
    return -tokens.advantages * tokens.logprobs
"""


def test_sft_alone_starts_no_worker_and_takes_each_row_once_an_epoch(tmp_path, tiny_model):
    settings = [
        f"train.envs.low={{env='{ENVS}:Written', objective='sft'}}",
        "eval.envs.held_out.enabled=false",
    ]
    settings += ["run={epochs=2, steps=100}", "train.groups_per_step=4", "inference.workers=3"]
    with Run(tmp_path, tiny_model, *settings) as run:
        run.finish()
        steps, groups = run.steps(), run.groups()
    assert not list(run.folder.logs.glob("worker*"))
    assert [line["episodes"] for line in steps] == [4, 4, 4, 4, 2]
    assert sorted(group["task_id"] for group in groups) == sorted([f"train{n}" for n in range(9)] * 2)
    assert [(each["task_id"], each["reason"]) for each in groups if each["reason"]] == [
        ("train3", "too_long")
    ] * 2
    assert sum(line["errors"] for line in steps) == 2 and all(line["reward"] is None for line in steps)

    model, first = (
        plain_model(tiny_model),
        [turn for each in groups if each["step"] == 1 for turn in turns_of(each)],
    )
    logprobs = [
        each for turn in first for each in plain_logprobs(model, turn["prompt_ids"], turn["token_ids"])
    ]
    assert steps[0]["loss"] == pytest.approx(-sum(logprobs).item() / len(logprobs), abs=1e-4)
    held_out = {line["step"]: line["held_out_loss"]["low"] for line in steps if line["held_out_loss"]}
    assert list(held_out) == [2, 4, 5] and held_out[5] < held_out[2] < steps[0]["loss"]


@pytest.mark.slow
def test_more_epochs_lose_no_row_to_the_short_step_in_a_branch_or_a_resume(tmp_path, tiny_model):
    settings = [f"train.envs.low={{env='{ENVS}:Written', objective='sft', args.train_tasks=10}}"]
    settings += ["eval.envs.held_out.enabled=false", "run={epochs=1, steps=100}", "train.groups_per_step=4"]
    with Run(tmp_path, tiny_model, *settings) as run:
        run.finish()
        run.finish("--set=run.epochs=2", f"--set=run.dir={tmp_path}/branch", f"--from={run.folder.path}@3")
        run.finish("--set=run.epochs=2")
        assert "Nothing to train" in run.finish("--set=run.epochs=2")
    for folder in (run.folder.path, tmp_path / "branch"):
        assert [line["episodes"] for line in orchestrator.Run(folder).metrics()] == [4, 4, 2, 4, 4, 2]
    assert [json.loads(line)["first_step"] for line in run.folder.resumes.read_text().splitlines()] == [4]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_a_student_that_is_its_own_teacher_has_no_advantage_at_any_temperature(tmp_path, tiny_model, engine):
    (tmp_path / "mine.py").write_text(LARGEST_ADVANTAGE)
    settings = [f"inference.engine={engine}", "run.steps=1", "train.groups_per_step=6", "train.group_size=1"]
    settings += [f"train.envs.low={{env='{ENVS}:Unscored', args.turns=2, teacher.model='{tiny_model}'}}"]
    settings += [f"train.envs.t{n}={{copy='train.envs.low', sampling.temperature={n / 10}}}" for n in (3, 19)]
    settings += [f"trainer.loss={{name='{tmp_path}/mine.py:loss', args.out_path='{tmp_path}/largest'}}"]
    with Run(tmp_path, tiny_model, *settings, "eval.envs.held_out.enabled=false") as run:
        run.finish()
        (line,) = run.steps()
    assert line["groups"] == {"trained": 6} and set(line["envs"]) == {"low", "t3", "t19"}
    assert (line["reward"], line["errors"]) == (None, 0) and abs(line["teacher_kl"]) < 1e-4
    assert max(map(float, (tmp_path / "largest").read_text().split())) < 1e-3
