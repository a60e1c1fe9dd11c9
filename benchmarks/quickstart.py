"""Times the whole quick start beside TRL's GRPOTrainer, one after the other, with the memory of each.

docs/benchmarks.md has the set-up.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from plain_score import greedy_score
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline._core.config.loading import load_config
from paceline._core.hub import model_folder
from paceline.envs.lookup import Lookup

PACELINE = [sys.executable, "-m", "orchestrator.cli"]
SAMPLE_EVERY_S = 3  # reading PSS walks every page, which slows the process that is being timed
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


@dataclass
class Measured:
    seconds: float
    peak_gib: float
    scores: list[float]


def timed(command, log):
    """Wall time, and the peak of the resident memory summed over the command's processes."""
    started, peak = time.perf_counter(), 0
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=output, env=os.environ | OFFLINE)
        while True:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                # Forked roles share pages, which PSS counts once.
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            with contextlib.suppress(psutil.TimeoutExpired):
                code = process.wait(SAMPLE_EVERY_S)
                break
    if code:
        raise SystemExit(f"{command[0]} failed:\n{log.read_text()[-3000:]}")
    return time.perf_counter() - started, peak / 2**30


def run_paceline(seed, scratch):
    run_dir = scratch / "run"
    command = [*PACELINE, "run", "quickstart"]
    figures = timed(
        [*command, f"--set=run.dir={run_dir}", f"--set=run.seed={seed}"], scratch / "paceline.log"
    )
    evals = (run_dir / "evals.jsonl").read_text().splitlines()
    return Measured(*figures, [json.loads(line)["score"] for line in evals])


def score_export(scratch):
    folder = scratch / "export"
    subprocess.run([*PACELINE, "export", scratch / "run", folder], check=True, stdout=subprocess.DEVNULL)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder, padding_side="left"),
    )
    return greedy_score(
        model, tokenizer, plain_tasks("eval"), load_config(["quickstart"]).train.sampling.max_tokens
    )


def plain_tasks(split):
    return [{"prompt": task.prompt, "answer": task.answer} for task in Lookup().tasks(split)]


def run_trl(python, seed, scratch):
    config = load_config(["quickstart"])
    job = {
        "model": str(model_folder(config.model.name)),
        "seed": seed,
        "steps": config.run.steps,
        "groups_per_step": config.train.groups_per_step,
        "group_size": config.train.group_size,
        "temperature": config.train.sampling.temperature,
        "max_tokens": config.train.sampling.max_tokens,
        "lr": config.trainer.lr,
        "eval_every": config.eval.every,
        "train": plain_tasks("train"),
        "eval": plain_tasks("eval"),
    }
    (scratch / "job.json").write_text(json.dumps(job))
    figures = timed(
        [python, Path(__file__).with_name("trl_grpo.py"), scratch / "job.json"], scratch / "trl.log"
    )
    return Measured(*figures, json.loads((scratch / "trl-scores.json").read_text()))


def report(name, measured):
    scores = " -> ".join(f"{score:.3f}" for score in measured.scores)
    print(f"{name:<18}{measured.seconds:7.1f} s {measured.peak_gib:6.2f} GiB   {scores}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--trl-python", help="the Python of an environment with TRL; without it, no peer runs"
    )
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2], help="TRL runs the first only")
    args = parser.parse_args()
    model_folder(load_config(["quickstart"]).model.name)  # the download is not timed
    ours = []
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            ours.append(run_paceline(seed, Path(scratch)))
            report(f"paceline, seed {seed}", ours[-1])
            print(f"  its export in plain transformers: {score_export(Path(scratch)):.3f}", flush=True)
    if args.trl_python:
        seed = args.seeds[0] if args.seeds else 0
        with tempfile.TemporaryDirectory() as scratch:
            peer = run_trl(args.trl_python, seed, Path(scratch))
        report(f"TRL, seed {seed}", peer)
        print("times as fast:", ", ".join(f"{peer.seconds / each.seconds:.2f}" for each in ours))
        print("share of the memory:", ", ".join(f"{each.peak_gib / peer.peak_gib:.2f}" for each in ours))


if __name__ == "__main__":
    main()
