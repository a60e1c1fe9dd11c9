"""What each shipped recipe learns, over several seeds: `python -m benchmarks.recipes [RECIPE...]`.

docs/recipes.md has the results. Runs that are finished in `--folder` are read, and not run again.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PACELINE = [sys.executable, "-P", "-m", "orchestrator.cli"]
CURRICULUM_TARGET = 0.75


def lines(run, journal):
    path = run / f"{journal}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def scores(run, env="held_out"):
    return {line["version"]: line["score"] for line in lines(run, "evals") if line["env"] == env}


def train(run, config, seed, *settings, until=lambda run: False, keeps_weights=False):
    if not (run / "finished").exists():
        assignments = [f"--set={each}" for each in (f"run.dir={run}", f"run.seed={seed}", *settings)]
        with run.with_suffix(".log").open("w") as log:
            process = subprocess.Popen([*PACELINE, "run", config, *assignments], stdout=log, stderr=log)
            while process.poll() is None and not until(run):
                time.sleep(0.5)
            process.terminate()
            if process.wait():
                raise SystemExit(f"{run} failed; see {log.name}")
        (run / "finished").touch()
        for name in ("checkpoints", *([] if keeps_weights else ["weights"])):
            shutil.rmtree(run / name, ignore_errors=True)
    return run


def curve(values):
    return " -> ".join(f"{value:.3f} (step {step})" for step, value in values.items())


def sft(folder, seed):
    steps = lines(train(folder / f"sft-{seed}", "sft", seed), "metrics")
    held_out = {each["step"]: each["held_out_loss"]["brackets"] for each in steps if each["held_out_loss"]}
    return f"first loss {steps[0]['sft_loss']:.3f}; held-out loss {curve(held_out)}"


def sft_then_rl(folder, seed):
    both = train(folder / f"sft-then-rl-{seed}", "sft-then-rl", seed)
    only_rl = ("train.envs.demonstrations.weight=0", "train.envs.lookup.weight_schedule=[]", "eval.every=0")
    alone = train(folder / f"rl-alone-{seed}", "sft-then-rl", seed, *only_rl)
    trained = sum(each["groups"].get("trained", 0) for each in lines(alone, "metrics"))
    return f"{curve(scores(both))}; RL alone {curve(scores(alone))}, with {trained} groups that had a signal"


def distill(folder, seed):
    teacher_run, teacher = (
        train(folder / "quickstart", "quickstart", 0, keeps_weights=True),
        folder / "teacher",
    )
    if not teacher.exists():
        subprocess.run([*PACELINE, "export", teacher_run, teacher], check=True, stdout=subprocess.DEVNULL)
    run = train(folder / f"distill-{seed}", "distill", seed, f"train.envs.lookup.teacher.model={teacher}")
    first, *_, last = (each["teacher_kl"] for each in lines(run, "metrics"))
    *_, of_teacher = scores(teacher_run).values()
    return f"{curve(scores(run))}; the teacher has {of_teacher:.3f}; KL {first:.3f} -> {last:.3f}"


def curriculum(folder, seed):
    def reached(run):
        return next((step for step, score in scores(run).items() if score >= CURRICULUM_TARGET), None)

    def episodes(run):
        counted = [each["episodes"] for each in lines(run, "metrics")][: reached(run)]
        return f"{'' if reached(run) else 'more than '}{sum(counted)}"

    shipped = Path(__file__).parents[1] / "configs" / "curriculum.toml"
    plain = folder / "plain-order.toml"
    text = shipped.read_text().replace('curriculum = "middling"', "")
    plain.write_text(text.replace('"samples/', f'"{shipped.parent}/samples/'))
    runs = [
        train(
            folder / f"{name}-{seed}",
            config,
            seed,
            "run.steps=240",
            "trainer.checkpoint_every=240",
            until=reached,
        )
        for name, config in (("curriculum", shipped), ("plain-order", plain))
    ]
    return (
        f"episodes to reach {CURRICULUM_TARGET}: {episodes(runs[0])}; in the plain order {episodes(runs[1])}"
    )


def self_play(folder, seed):
    run, roles = folder / f"self-play-{seed}", ("setter", "solver")
    if not (run / "finished").exists():
        serving = [*PACELINE, "serve", "self-play", f"--set=run.dir={folder / 'base'}"]
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen(serving, stdout=subprocess.PIPE, text=True, env=one_thread) as base:
            try:
                url = next(line for line in base.stdout if line.startswith("Serving")).split()[-1]
                table = 'eval.envs.{0}={{copy="eval.envs.held_out", args={{role="{0}", opponent_url="{1}"}}}}'
                against_base = [f"{table.format(role, url)[:-1]}, enabled=true}}" for role in roles]
                train(run, "self-play", seed, "eval.envs.held_out.enabled=false", *against_base)
            finally:
                base.terminate()
    found = []
    for role in roles:
        first, last = (line for line in lines(run, "evals") if line["env"] == role)
        intervals = [
            "{:.3f} ({:.3f} to {:.3f})".format(each["score"], *each["ci95"]) for each in (first, last)
        ]
        found.append(f"{role} {' -> '.join(intervals)}")
    return "; ".join(found)


if __name__ == "__main__":
    recipes = {
        each.__name__.replace("_", "-"): each for each in (sft, sft_then_rl, distill, curriculum, self_play)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help=f"any of {', '.join(recipes)}; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--folder", type=Path, help="keeps the runs' records")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = (options.folder or Path(scratch)).absolute()
        home.mkdir(exist_ok=True)
        for name in options.recipes or recipes:
            for seed in options.seeds:
                print(f"{name}, seed {seed}: {recipes[name](home, seed)}", flush=True)
