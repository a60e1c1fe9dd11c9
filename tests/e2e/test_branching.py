"""A run that collapses, and the ways back: export, eval, serve and a branch, from a step that it kept."""

import asyncio
import json
import os
import re
import shutil
import signal
from pathlib import Path

import openai
import pandas
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoTokenizer

from orchestrator import Run as OpenedRun
from orchestrator import start_run
from orchestrator.daemon.schedule.task_order import task_for
from orchestrator.results.kept import best_step
from paceline._core.runfolder.files import numbered_folders
from paceline._core.runfolder.layout import RunFolder
from tests.support import greeting_env
from tests.support.models import plain_model
from tests.support.runs import Run, paceline, turns_of, wait_until
from tests.support.viewing import viewing

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_forks")]

GREETS = f"{greeting_env.__file__}:Greets"
SOUND_STEPS, STEPS, WARMUP = 18, 24, 4
SETTINGS = [
    f'train.envs.shown={{env="{GREETS}", objective="sft", args={{demonstrates=true}}, held_out_tasks=0}}',
    f'eval.envs.greets={{env="{GREETS}", sampling={{temperature=0.0, max_tokens=12}}}}',
    *("eval.envs.held_out.enabled=false", "eval.every=3", f"trainer.schedule.warmup_steps={WARMUP}"),
    'trainer.keep={every=10, best="greets:right"}',
]


@pytest.fixture(scope="module")
def collapsed(tmp_path_factory, tiny_model, shared_forks):
    with Run(tmp_path_factory.mktemp("collapse"), tiny_model, *SETTINGS) as run:
        run.finish(f"--set=run.steps={SOUND_STEPS}")
        paceline("run", run.folder.path, f"--set=run.steps={STEPS}", "--set=trainer.lr=30.0")
    run.scores = {line["version"]: line["score"] for line in run.evals()}
    run.best = max(run.scores, key=run.scores.get)
    assert 0 < run.best <= SOUND_STEPS
    assert run.scores[STEPS] < run.scores[run.best] / 2
    return run


def state_of(folder, step, scratch):
    dcp_to_torch_save(folder.checkpoint(step), scratch / "state.pt")
    return torch.load(scratch / "state.pt")


async def viewed(folders, *routes):
    async with viewing(*folders) as get:
        return [await get(f"/api/{route}") for route in routes]


def files_of(top):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in top.rglob("*") if path.is_file()}


def test_only_the_kept_steps_and_the_last_are_left(collapsed):
    kept = sorted({collapsed.best, 10, 20})
    assert best_step(collapsed.folder) == collapsed.best
    assert collapsed.status()["kept"] == kept
    assert f"{collapsed.best} (best)" in paceline("status", collapsed.folder.path).stdout
    for part in (collapsed.folder.weights, collapsed.folder.checkpoints):
        assert sorted(int(path.name) for path in part.iterdir()) == [*kept, STEPS]
    error = paceline("export", f"{collapsed.folder.path}@21", collapsed.home / "no", code=2).stderr
    assert f"It has these steps: 0, {', '.join(map(str, kept))}, {STEPS}." in error


@torch.no_grad()
def test_the_best_scores_in_plain_transformers_what_its_eval_said(collapsed, tmp_path):
    paceline("export", f"{collapsed.folder.path}@best", tmp_path / "best")
    model, tokenizer = plain_model(tmp_path / "best"), AutoTokenizer.from_pretrained(tmp_path / "best")
    evaluated = [
        each for each in collapsed.groups() if (each["split"], each["step"]) == ("eval", collapsed.best)
    ]
    rewards = []
    for (turn,) in map(turns_of, evaluated):
        prompt = torch.tensor([turn["prompt_ids"]])
        whole = model.generate(prompt, do_sample=False, max_new_tokens=12)
        reply = whole[0, prompt.shape[1] :]
        rewards.append(greeting_env.share_of_greeting(tokenizer.decode(reply, skip_special_tokens=True)))
        logprobs = model(whole).logits[0, prompt.shape[1] - 1 : -1].log_softmax(-1)[range(len(reply)), reply]
        assert logprobs.tolist() == pytest.approx(
            turn["logprobs"], abs=1e-3
        )  # a neighbour may score the same
    assert sum(rewards) / 3 == pytest.approx(collapsed.scores[collapsed.best])


def test_a_branch_goes_on_with_the_optimizer_and_the_tasks_and_needs_no_parent(collapsed, tmp_path):
    parent, step, lr = RunFolder(tmp_path / "parent@1"), collapsed.best, 1e-4
    shutil.copytree(collapsed.folder.path, parent.path)
    before, branch = files_of(parent.path), RunFolder(tmp_path / "branch")
    command = ["run", *collapsed.arguments, "--from", f"{parent.path}@best", f"--set=trainer.lr={lr}"]
    command += [f"--set=run.dir={branch.path}", "--set=trainer.keep.every=1"]
    assert f"trainer.lr: 30.0 -> {lr}" in paceline(*command, f"--set=run.steps={step + 1}").stdout
    assert files_of(parent.path) == before
    origin = {"run": str(parent.path), "id": parent.identity().id, "step": step}
    assert json.loads(branch.parent_file.read_text()) == origin
    assert branch.identity().id != origin["id"]

    was, now = state_of(parent, step, tmp_path), state_of(branch, step + 1, tmp_path)
    for name, moments in was["optimizer"].items():
        weight = torch.nn.Parameter(was["model"][name].clone())
        weight.grad = (now["optimizer"][name]["exp_avg"] - 0.9 * moments["exp_avg"]) / 0.1
        plain = torch.optim.AdamW([weight], lr, weight_decay=0.0)
        plain.state[weight] = moments
        plain.step()
        torch.testing.assert_close(now["optimizer"][name], plain.state[weight], rtol=1e-3, atol=1e-9)
        torch.testing.assert_close(now["model"][name], weight.data, rtol=0, atol=lr / 100)

    assert "greets" in paceline("compare", parent.path, branch.path).stdout
    runs, *shown = asyncio.run(viewed([parent, branch], "runs", "run?run=0", "run?run=1"))
    assert {"key": "trainer.lr", "values": ["30.0", "0.0001"]} in runs["differences"]
    marks = [{(event["step"], event["kind"]) for event in each["events"]} for each in shown]
    assert (SOUND_STEPS, "resume") in marks[0] and (step, "branch") in marks[1]
    shutil.rmtree(parent.path)
    paceline(*command, f"--set=run.steps={step + 4}")
    opened = OpenedRun(branch.path)
    steps = pandas.DataFrame(opened.metrics())
    assert list(steps.step) == list(range(1, step + 5))
    assert list(steps.lr[step:]) == [lr] * 4  # no second warm-up
    assert steps.elapsed_s.is_monotonic_increasing
    assert opened.evals()[-1]["score"] > collapsed.scores[STEPS]
    for env, size in (("low", 1000), ("shown", 100)):
        tasks = [each["task_id"] for each in opened.episodes(split="train", env=env) if not each["episode"]]
        assert tasks == [f"train{task_for(draw, size, 0, env)}" for draw in range(len(tasks))]
    assert "holds a branch of" in paceline(*command, "--from", f"{collapsed.folder.path}@20", code=2).stderr


def test_a_checkpoint_without_its_version_is_exported_as_that_was(collapsed, tmp_path):
    """As an ordinary checkpoint is left, once the run has moved on."""
    run = RunFolder(shutil.copytree(collapsed.folder.path, tmp_path / "run"))
    shutil.rmtree(run.version(10))
    paceline("export", f"{run.path}@10", tmp_path / "out")
    made, published = (plain_model(each) for each in (tmp_path / "out", collapsed.folder.version(10)))
    torch.testing.assert_close(made.state_dict(), published.state_dict(), rtol=0, atol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "run"]


def test_step_0_is_the_base_model(collapsed, tiny_model, tmp_path):
    paceline("export", f"{collapsed.folder.path}@0", tmp_path / "out")
    exported, base = (plain_model(each).state_dict() for each in (tmp_path / "out", tiny_model))
    torch.testing.assert_close(exported, base, rtol=0, atol=0)


def test_a_step_is_evaluated_on_a_suite_that_names_no_model(collapsed, tmp_path):
    suite = tmp_path / "suite.toml"
    suite.write_text(f'[eval.envs.greets]\nenv = "{GREETS}"\nsampling = {{temperature=0.0, max_tokens=12}}\n')
    out = paceline("eval", suite, "--on", f"{collapsed.folder.path}@best", cwd=tmp_path).stdout
    assert f"Evaluating {collapsed.folder.path}@{collapsed.best} in" in out
    assert f"eval greets at step {collapsed.best}:" in out
    results = tmp_path / "runs" / f"suite-run-{collapsed.best}"
    assert [line["score"] for line in OpenedRun(results).evals()] == [collapsed.scores[collapsed.best]]
    assert (results / "model" / "tokenizer.json").exists()
    assert not list(results.rglob("*.safetensors"))
    assert "greets" in paceline("compare", collapsed.folder.path, results).stdout
    assert "reusing 3 of 3 tasks" in paceline("eval", results).stdout
    other = ["eval", suite, f"{collapsed.folder.path}@20", f"--set=run.dir={results}"]
    assert "holds the scores of" in paceline(*other, code=2).stderr


def test_a_step_is_served_without_a_config(collapsed, tiny_model, tmp_path):
    with Run(tmp_path, tiny_model) as served:
        served.arguments = [f"{collapsed.folder.path}@best"]
        process = served.start(command="serve")
        url = wait_until(lambda: re.search(r"^Serving .*@best at (\S+)$", served.output("serve"), re.M))[1]
        with openai.OpenAI(base_url=url, api_key="none") as client:
            messages = [{"role": "user", "content": "say 0"}]
            reply = client.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=12)
            assert [model.id for model in client.models.list()] == served.arguments
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    evaluated = OpenedRun(collapsed.folder.path).episodes(split="eval", step=collapsed.best)
    assert reply.choices[0].message.content == evaluated[0]["reply"]
    assert not list(collapsed.home.glob(".paceline*"))


def test_kept_steps_outlast_kills_with_patches_lora_and_two_ranks(tmp_path, tiny_model):
    """The eval of step 2 is held up while the trainer, and then all of the run, is killed."""
    gate = tmp_path / "gate"
    settings = ["run.steps=7", "inference.deltas=true", "trainer.lora.rank=2", "trainer.ranks=2"]
    settings += ['trainer.keep={every=3, best="held_out"}', "eval.envs.held_out.sampling.temperature=0.0"]
    settings += [f"eval.envs.held_out.env={Path(greeting_env.__file__).with_name('gated_env.py')}:Gated"]
    settings += [f"eval.envs.held_out.args.gate_path={gate}"]
    with Run(tmp_path, tiny_model, *settings) as run:
        folder, process = run.folder, run.start()
        wait_until(lambda: folder.evals.exists() and folder.evals.stat().st_size)
        gate.mkdir()
        wait_until(lambda: (folder.kept / "000003.every").exists())
        for pid in run.pids("trainer"):
            os.kill(pid, signal.SIGKILL)
        run.reach_step(3)
        paceline("export", f"{folder.path}@3", tmp_path / "live")
        process.kill()
        process.wait()
        wait_until(lambda: not run.status()["processes"])
        shutil.rmtree(folder.checkpoints)  # as if no save had ended, so that every kept step is replayed
        shutil.rmtree(gate)
        run.finish()
    scores = {line["version"]: line["score"] for line in run.evals()}
    best = max(scores, key=scores.get)
    assert numbered_folders(folder.checkpoints) == sorted({best, 3, 6, 7} - {0})
    assert run.status()["steps_on_disk"][-2:] == [6, 7]
    paceline("export", f"{folder.path}@3", tmp_path / "later")
    live, later = (plain_model(tmp_path / name).state_dict() for name in ("live", "later"))
    torch.testing.assert_close(later, live, rtol=0, atol=0)

    shutil.rmtree(folder.checkpoint(6))  # so the branch must replay from an earlier one
    changed = {"run": {"dir": tmp_path / "branch", "steps": 8}, "trainer.ranks": 1}
    branch = start_run(folder.resolved_config, settings=changed, branch_from=f"{folder.path}@6").wait()
    assert [line["step"] for line in branch.metrics()] == list(range(1, 9))
    assert branch.metrics()[6]["mismatch"] < 1e-6  # the trainer has the weights that the worker has
