"""Times one epoch of SFT beside TRL's SFTTrainer, whole commands one after the other.

docs/recipes.md has the result. The rows are random, so they share only the template's opening.
"""

import argparse
import json
import random
import re
import statistics
import tempfile
from pathlib import Path

from quickstart import PACELINE, timed

from paceline._core.config.loading import load_config
from paceline._core.hub import model_folder

TEXT = Path(__file__).parents[1] / "configs" / "samples" / "brackets.jsonl"
BATCH = 8


def write_rows(path, count):
    """Prompts and replies of 10 to 60 words each."""
    rng, words = random.Random(0), sorted(set(re.findall("[a-z]+", TEXT.read_text())))

    def message(role):
        return {"role": role, "content": " ".join(rng.choices(words, k=rng.randint(10, 60)))}

    rows = [{"prompt": [message("user")], "completion": [message("assistant")]} for _ in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def report(name, seconds, peak_gib, loss):
    print(f"{name:<28}{seconds:6.1f} s {peak_gib:6.2f} GiB   mean loss {loss:.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="the Python of an environment with TRL")
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[8, 2], help="TRL's; it pads each")
    options, config = parser.parse_args(), load_config(["sft"])
    model = model_folder(config.model.name)  # the download is not timed
    with tempfile.TemporaryDirectory() as name:
        scratch, rows = Path(name), Path(name, "rows.jsonl")
        write_rows(rows, options.rows)
        settings = [
            f"run={{dir='{scratch}/run', epochs=1}}",
            "model.max_length=512",
            "trainer.checkpoint_every=999",
        ]
        settings += [f"train.groups_per_step={BATCH}", "train.envs.brackets.weight=0"]
        settings += [
            f"train.envs.rows={{env='dataset', objective='sft', args.path='{rows}', held_out_tasks=0}}"
        ]
        settings += ["train.envs.brackets.held_out_tasks=0"]
        ours = timed([*PACELINE, "run", "sft", *(f"--set={each}" for each in settings)], scratch / "ours.log")
        steps = map(json.loads, (scratch / "run" / "metrics.jsonl").read_text().splitlines())
        report("Paceline", *ours, statistics.mean(each["loss"] for each in steps))
        for size in options.micro_batches:
            job = {"model": str(model), "path": str(rows), "batch": BATCH, "micro_batch": size}
            (scratch / "job.json").write_text(json.dumps(job | {"lr": config.trainer.lr}))
            command = [options.trl_python, Path(__file__).with_name("trl_sft.py"), scratch / "job.json"]
            theirs = timed(command, scratch / "trl.log")
            loss = json.loads((scratch / "trl-figures.json").read_text())["train_loss"]
            report(f"TRL, micro-batches of {size}", *theirs, loss)
            print(f"  Paceline is {theirs[0] / ours[0]:.2f} times as fast")


if __name__ == "__main__":
    main()
