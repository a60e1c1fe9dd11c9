"""Measures the size of patches and the rates of each stage on one core, and projects them to large models.

The model has random weights of a large model's deviation, and tensors of an expert's size. The worker is one
rank of eight, with an eighth of each tensor, or with whole tensors as under expert parallelism.
docs/benchmarks.md has the assumptions.
"""

import os
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch

from inference.transfer.load_check import Destination, LoadCheck, TensorSpec
from inference.transfer.patching import HeldVersion
from orchestrator.supervisor.process_specs import FOR_MODELS
from paceline._core.models.checkpoint.files import mapped_tensors
from paceline._core.models.patches.files import Patches
from paceline._core.runfolder.versions import Probe, manifest_in
from tests.support.learners import config_of
from tests.support.models import save_tiny_model
from tests.support.samples import sample
from tests.support.updates import Versions

STEPS, TIMED_STEPS, PARTS = 16, 5, 8
# Values in billions, those in tensors that one rank of a worker has whole, trainer ranks, a worker's ranks.
MODELS = {
    "8B": (8, 8, 4, 1),
    "30B-A3B": (30.5, 29, 16, 2),
    "GLM-4.5-Air": (107, 99.7, 64, 8),
    "235B": (235, 227, 128, 8),
}
WORKERS, CORES_PER_RANK = 8, 6
DISK_BYTES_PER_S, LINK_BYTES_PER_S = 2e9, 12.5e9


def one_ranks_version(folder, parts):
    tensors, destinations = mapped_tensors(folder), {}
    for name, tensor in tensors.items():
        axis = int("down_proj" in name or "o_proj" in name)
        part = (*[slice(None)] * axis, slice(0, tensor.shape[axis] // parts)) if tensor.ndim == 2 else ()
        destinations[name] = [Destination(part, tensor[part].clone())]
    check = LoadCheck(destinations, to_copy=set())
    for name, tensor in tensors.items():
        check.add(name, tensor)
    return HeldVersion([TensorSpec(name, each.dtype, each.shape) for name, each in tensors.items()], check)


def measure(scratch):
    """For each value of the model: the bytes, the share that changed, and each stage's CPU seconds."""
    sizes = {"hidden_size": 2048, "intermediate_size": 2816, "num_attention_heads": 16, "head_dim": 128}
    model = save_tiny_model(scratch / "model", **sizes, num_hidden_layers=3, initializer_range=0.02)
    versions, found = Versions(config_of(model, scratch / "run", "bfloat16", deltas=True)), defaultdict(list)
    publisher, values = versions._publisher, sum(each.numel() for each in mapped_tensors(model).values())
    publisher._prober.probe = lambda version: Probe([], [], 0.0)

    @contextmanager
    def timed(stage):
        started = time.process_time()
        yield
        found[stage].append((time.process_time() - started) / values)

    for version in range(1, STEPS + 1):
        rng = random.Random(version)
        batch = [sample(rng.choices(range(256), k=8), [5, 6, 7], rng.choice([-1.0, 1.0])) for _ in range(4)]
        versions.learner.accumulate(batch)
        result = versions.learner.step(1e-6)
        with timed("compare"):
            publisher.publish(version, result)
            publisher.wait()
        if version == 1:
            held, whole = (one_ranks_version(versions.folder.version(1), each) for each in (PARTS, 1))
            continue
        folder, patches = versions.folder.patch(version), Patches()
        with timed("CRC"):
            patches.read(version, folder, manifest_in(folder).patch.files)
        with timed("unpack whole"):
            staged = whole.stage(patches)
        whole.apply(staged, list)
        with timed("unpack a part"):
            staged = held.stage(patches)
        assert staged.digest == manifest_in(folder).digest
        with timed("apply"):
            held.apply(staged, list)
        with timed("verify"):
            assert not held.mismatches()
        found["bytes"].append(result.published_bytes / values)
        found["share"].append(
            sum(len(each.unpack()[0]) for own in patches.changes.values() for each in own) / values
        )
    print(f"changed: {found['share'][0]:.2%} at step 2, and {found['share'][-1]:.2%} at step {STEPS}")
    return {stage: statistics.median(each[-TIMED_STEPS:]) for stage, each in found.items()}


def project(rates, values, in_whole, trainer_ranks, worker_ranks):
    """The seconds of each stage, with patches read from the shared disk."""
    nbytes, own = rates["bytes"] * values, values * PARTS / worker_ranks
    return {
        "compare": rates["compare"] * values / trainer_ranks / CORES_PER_RANK,
        "write": nbytes / DISK_BYTES_PER_S / max(1, trainer_ranks // 8),
        "read": nbytes / DISK_BYTES_PER_S,
        "CRC": rates["CRC"] * values / CORES_PER_RANK,
        "unpack": rates["unpack whole"] * in_whole / worker_ranks
        + rates["unpack a part"] * (values - in_whole),
        "apply": rates["apply"] * own / CORES_PER_RANK,
        "verify": rates["verify"] * own / CORES_PER_RANK,
    }


if __name__ == "__main__":
    if not FOR_MODELS.items() <= os.environ.items():  # the allocator's settings, as a run's roles have them
        os.execve(sys.executable, sys.orig_argv, os.environ | FOR_MODELS)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        rates = measure(Path(scratch))
    print(f"{rates['share']:.2%} of values change, in {rates['bytes'] / rates['share']:.2f} bytes each")
    stages = [stage for stage in rates if stage not in ("bytes", "share")]
    print(", ".join(f"{stage} {rates[stage] * 1e9:.3f} ns" for stage in stages))
    for name, (billions, in_whole, *ranks) in MODELS.items():
        seconds = project(rates, billions * 1e9, in_whole * 1e9, *ranks)
        stages = ", ".join(f"{stage} {each:.1f}" for stage, each in seconds.items())
        total, sending = sum(seconds.values()), rates["bytes"] * billions * 1e9 * WORKERS / LINK_BYTES_PER_S
        print(f"{name}: {rates['bytes'] * billions:.2f} GB; {stages}")
        print(f"  {total:.1f} s by files, {total + sending:.1f} s by broadcast")
