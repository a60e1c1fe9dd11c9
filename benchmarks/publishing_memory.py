"""How much each of four ranks' memory grows while it publishes SmolLM2 in bfloat16, beside its own shard.

Run it under torchrun, as docs/benchmarks.md shows.
"""

import argparse
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch

from benchmarks.weight_checks import MODEL
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import Probe
from tests.support.learners import config_of
from tests.support.samples import sample
from trainer.learner import Learner
from trainer.parallel.layout import local
from trainer.publishing import Publisher
from trainer.ranks import Ranks


def private_bytes():
    """Leaves out mapped files, which are the kernel's cache."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def growth_during(publisher, version, result):
    """The most that memory grew, and by how much it has grown at the end."""
    before, seen, is_done = private_bytes(), [], threading.Event()

    def watch():
        while not is_done.is_set():
            seen.append(private_bytes())
            time.sleep(0.002)

    (watcher := threading.Thread(target=watch)).start()
    publisher.publish(version, result)
    publisher.wait()
    is_done.set()
    watcher.join()
    after = private_bytes()
    return max(*seen, after) - before, max(0, after - before)


def measure(ranks, run_dir, deltas):
    config = config_of(MODEL, run_dir, "bfloat16", deltas)
    RunFolder(run_dir).claim(config)
    learner = Learner(config, ranks)
    publisher = Publisher(learner.policy, config, ranks, lambda version: None)
    publisher._prober.probe = lambda version: Probe([], [], 0.0)  # a forward pass is training's memory
    kept = peak = 0
    for version in (1, 2, 3):
        learner.accumulate([sample([1000 + version, 2000 + ranks.rank, 3000], [2])])
        most, left = growth_during(publisher, version, learner.step(1e-6))
        peak, kept = max(peak, kept + most), kept + left
    shard = sum(local(each).nbytes for each in learner.policy.model.parameters())
    figures = torch.tensor([peak, shard])
    torch.distributed.all_reduce(figures, torch.distributed.ReduceOp.MAX)
    return figures.tolist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deltas", action="store_true")
    deltas, ranks = parser.parse_args().deltas, Ranks()
    with tempfile.TemporaryDirectory() as scratch:
        peak, shard = measure(ranks, Path(ranks.broadcast(scratch.encode()).decode()), deltas)
        ranks.barrier()
    if ranks.is_first:
        print(f"at most {peak / 1e6:.0f} MB a rank: {peak / shard:.2f} of its {shard / 1e6:.0f} MB shard")
    torch.distributed.destroy_process_group()
