import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from paceline._core.arrays import TokenArray
from paceline._core.errors import FatalError
from paceline._core.wire import GroupSamples, Position
from tests.support.samples import random_samples, sample
from trainer.balancing import Balancer, Costs
from trainer.packing import Budget, pack, split
from trainer.rounds import commands

CPU = torch.device("cpu")
COSTS = Costs(per_token=100, per_pair=1)


def packed_size(samples):
    return len(pack(samples, CPU).token_ids) if samples else 0


def group(prompt_length, reply_lengths, first_token=0):
    prompt = [first_token] * prompt_length
    return [sample(prompt + [1 + n] * length, [prompt_length]) for n, length in enumerate(reply_lengths)]


def test_shared_tokens_are_computed_once_and_logits_only_for_loss():
    prompt = list(range(30))
    packed = pack([sample([*prompt, 40 + n, 50, 51], [30, 31, 32]) for n in range(4)], CPU)
    sizes = len(packed.token_ids), len(packed.reads.rows), len(packed.reads.targets)
    assert sizes == (30 + 4 * 2, 1 + 4 * 2, 12)


def test_per_token_arrays_follow_their_tokens_into_the_row():
    def marked(tokens, values):
        return replace(sample(tokens, [1]), arrays={"mark": TokenArray.of(np.array(values, np.uint8))})

    samples = [
        marked([1, 2, 5, 6, 0], [21, 22, 25]),
        sample([7, 8, 0], [1]),
        marked([1, 2, 3, 0], [11, 12, 13]),
    ]
    packed = pack(samples, CPU)
    assert packed.token_ids.tolist() == [1, 2, 3, 5, 6, 7, 8]
    assert packed.arrays["mark"].values.tolist() == [11, 12, 13, 25, 0, 0, 0]
    assert packed.arrays["mark"].is_given.tolist() == [True] * 4 + [False] * 3


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("seed", range(12))
def test_rounds_keep_every_sample_and_the_capacity(seed, groups):
    samples = random_samples(seed, count=60)
    capacity = max(packed_size([each]) for each in samples) + seed
    balancer = Balancer(groups, Budget(random.Random(seed).randint(1, capacity), capacity), COSTS)
    rounds, pending = [], []
    for start in range(0, len(samples), 6):
        ready, pending = balancer.ready_rounds(pending + samples[start : start + 6])
        rounds += ready
    rounds += balancer.last_rounds(pending)
    assert all(len(each) == groups and any(each) for each in rounds)
    batches = [batch for each in rounds for batch in each]
    assert sorted(id(each) for batch in batches for each in batch) == sorted(map(id, samples))
    assert max(map(packed_size, batches)) <= capacity


@pytest.mark.parametrize("groups", [1, 3])
def test_without_trees_each_micro_batch_is_one_sequence(groups):
    for batches in Balancer(groups, Budget(0, 0), COSTS).last_rounds(random_samples(0, count=30)):
        for packed in (pack(batch, CPU) for batch in batches if batch):
            assert len(packed.runs[-1].path) == len(packed.token_ids)


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("prompt_length", [1900, 2100, 30_000])
def test_a_shared_prompt_is_computed_once_however_long_it_is(prompt_length, groups):
    rounds = Balancer(groups, Budget(2048, 65_536), COSTS).last_rounds(group(prompt_length, [101] * 8))
    assert sum(packed_size(batch) for each in rounds for batch in each) == prompt_length + 8 * 100


def test_samples_that_share_little_are_cut_at_the_preferred_size():
    assert [each.tokens for each in split(group(10, [1001] * 4), Budget(2048, 65_536))] == [2010, 2010]


def test_a_long_sample_is_matched_by_cost_and_not_by_tokens():
    samples = [each for n, length in enumerate([400, 200, 200, 200]) for each in group(1, [length], n)]
    ((first, second),) = Balancer(2, Budget(600, 600), COSTS).last_rounds(samples)
    assert (packed_size(first), packed_size(second)) == (400, 600)


def test_a_round_starts_before_its_step_is_complete():
    samples = [each for n in range(9) for each in group(1, [50], n)]
    ready, pending = Balancer(2, Budget(100, 100), COSTS).ready_rounds(samples)
    assert ready and pending


def test_a_sample_that_is_too_long_is_an_error_naming_the_setting():
    scripted_receiver = SimpleNamespace(take=lambda _: GroupSamples(Position(3), [sample([1] * 11, [10])]))
    with pytest.raises(FatalError, match=r"11 tokens, but model\.max_length is now 10"):
        next(commands(scripted_receiver, lambda: Balancer(1, Budget(100, 100), COSTS), 10, lambda: None))
