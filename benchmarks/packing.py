"""How busy the ranks are, if a round lasts as long as its dearest micro-batch.

The rounds are the trainer's own, for made-up episodes that arrive a group at a time. The baseline deals
micro-batches out in token order. docs/benchmarks.md has the set-up.
"""

import time
from typing import NamedTuple

import numpy as np

from paceline._core.arrays import pack_floats, pack_ints
from paceline._core.wire import Sample
from trainer.balancing import Balancer, Costs
from trainer.packing import Budget, split

STEPS, GROUP_SIZE = 6, 8


class Job(NamedTuple):
    ranks: int
    context: int
    tokens: int
    """Of a micro-batch: the default, as `paceline plan` prints it."""
    groups: int
    prompt: int
    median: int
    longest: int
    costs: Costs


JOBS = {
    "8B": Job(4, 1, 42_424, 64, 150, 3500, 7318, Costs(6 * 7.6e9, 12 * 36 * 4096)),
    "30B-A3B": Job(16, 1, 52_695, 32, 1500, 12_000, 32_768, Costs(6 * 3.0e9, 12 * 48 * 4096)),
    "GLM-4.5-Air": Job(64, 8, 171_248, 32, 3000, 35_000, 131_072, Costs(6 * 12.8e9, 12 * 46 * 12_288)),
}


def group_of(job, rng):
    prompt, typical = rng.integers(0, 150_000, job.prompt), job.median * rng.lognormal(0, 0.5)
    lengths = np.clip(typical * rng.lognormal(0, 0.35, GROUP_SIZE), job.prompt + 50, job.longest).astype(int)
    loss = {"loss_positions": pack_ints([1]), "logprobs": pack_floats([0]), "temperatures": pack_floats([1])}
    tokens = (np.r_[prompt, rng.integers(0, 150_000, length - job.prompt)] for length in lengths)
    return [Sample(token_ids=pack_ints(each), advantage=1.0, **loss) for each in tokens]


def by_cost(job, groups):
    """The rounds, and how many began before the last group."""
    balancer = Balancer(job.ranks // job.context, Budget(job.tokens, job.tokens), job.costs)
    rounds, pending = [], []
    for group in groups:
        ready, pending = balancer.ready_rounds(pending + group)
        rounds += ready
    return rounds + balancer.last_rounds(pending), len(rounds)


def in_token_order(job, groups):
    batches = [each.samples for group in groups for each in split(group, Budget(8192, 8192))]
    return [batches[start : start + job.ranks] for start in range(0, len(batches), job.ranks)], 0


def cost(job, samples):
    return sum(map(job.costs.of, split(samples, Budget(2**40, 2**40))))


def simulate(job, make_rounds):
    rng = np.random.default_rng(0)
    work = least = spent = count = early = seconds = 0
    for _ in range(STEPS):
        groups = [group_of(job, rng) for _ in range(job.groups)]
        started = time.perf_counter()
        rounds, before_the_end = make_rounds(job, groups)
        seconds += time.perf_counter() - started
        for batches in rounds:
            costs = [cost(job, each) for each in batches]
            work, spent = work + sum(costs), spent + max(costs) * job.ranks / job.context
        least += sum(cost(job, group) for group in groups)
        count, early = count + len(rounds), early + before_the_end
    return (
        f"busy {work / spent:.1%}, or {least / spent:.1%} without repeated prompts; {count / STEPS:.1f} "
        f"rounds a step, {early / STEPS:.1f} of them early; planned in {seconds / STEPS:.2f} s"
    )


if __name__ == "__main__":
    for name, job in JOBS.items():
        print(f"{name}\n  in token order: {simulate(job._replace(context=1), in_token_order)}")
        print(f"  by cost:        {simulate(job, by_cost)}")
