"""Holds `paceline plan --gpu CPU` against the memory that real ranks take, as the kernel counts it.

The weights are random. docs/plan.md has the method.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli_w
import torch

from paceline._core.config.loading import load_config
from tests.support.learners import config_of
from tests.support.models import save_tiny_model
from trainer.learner import Learner
from trainer.packing import whole_sequence
from trainer.ranks import Ranks

WIDE = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "head_dim": 64}
WIDE |= {"vocab_size": 8192, "max_position_embeddings": 16_384, "initializer_range": 0.02}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
HYBRID = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "num_hidden_layers": 4}
# The model's kind and sizes, the longest sample, and the trainer's settings.
CASES = {
    "dense, 1 rank": ("qwen3", {"num_hidden_layers": 12}, 2048, {"recompute": False}),
    "dense, 4 ranks, context 2, 2 replicas": (
        *("qwen3", {"num_hidden_layers": 8, "hidden_size": 1024}, 4096),
        {"ranks": 4, "context_parallel": 2, "replicas": 2, "recompute": True},
    ),
    "MoE, 4 ranks, context 2, experts 2": (
        *("qwen3_moe", EXPERTS | {"num_hidden_layers": 12}, 3072),
        {"ranks": 4, "context_parallel": 2, "expert_parallel": 2},
    ),
    "hybrid, 2 ranks, LoRA": ("qwen3_5_text", HYBRID, 2048, {"ranks": 2, "lora": {"rank": 16}}),
}
# Then each tensor is a mapping of its own, which goes back to the kernel when it is freed.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "32768", "MALLOC_TRIM_THRESHOLD_": "32768", "OMP_NUM_THREADS": "1"}


def status_gib(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def measure_rank(home):
    """The peak of a step's second pass, over what the process held with a tiny model that it has dropped."""
    ranks, config = Ranks(), load_config([str(home / "config.toml")])
    Learner(config_of(home / "tiny"), ranks).accumulate([whole_sequence([1, 2, 3])])
    before = status_gib("RssAnon")
    learner = Learner(config, ranks)
    rng = random.Random(learner.policy.parallel.group)
    learner.accumulate([])
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    learner.accumulate([whole_sequence(rng.choices(range(WIDE["vocab_size"]), k=config.model.max_length))])
    peak = status_gib("VmHWM") - status_gib("RssFile") - status_gib("RssShmem") - before
    (home / f"peak-{ranks.rank}").write_text(str(peak))
    ranks.barrier()
    torch.distributed.destroy_process_group()


def compare(home, kind, sizes, length, trainer):
    save_tiny_model(home / "tiny")
    model = {"name": str(save_tiny_model(home / "model", kind=kind, **WIDE | sizes)), "max_length": length}
    (home / "config.toml").write_text(
        tomli_w.dumps({"model": model, "trainer": trainer | {"micro_batch_tokens": length}})
    )
    plan = [sys.executable, "-m", "orchestrator.cli", "plan", home / "config.toml", "--gpu=CPU", "--json"]
    planned = json.loads(subprocess.run(plan, stdout=subprocess.PIPE, check=True).stdout)["trainer_peak_gib"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = [f"--nproc-per-node={trainer.get('ranks', 1)}", "-m", __spec__.name, home]
    subprocess.run([*torchrun, *script], env=os.environ | ALLOCATOR, check=True)
    return planned, max(float(each.read_text()) for each in home.glob("peak-*"))


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_rank(Path(sys.argv[1]))
        sys.exit()
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            planned, measured = compare(Path(scratch), *case)
        print(
            f"{name}: planned {planned:.3f} GiB, measured {measured:.3f} GiB, {planned / measured - 1:+.1%}",
            flush=True,
        )
