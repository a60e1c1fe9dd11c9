"""The arithmetic of patches, each part against a plain way of getting the same."""

import itertools
import random
from fractions import Fraction

import msgspec
import numpy as np
import pytest
import torch

from inference.transfer.load_check import Destination, LoadCheck, TensorSpec
from inference.transfer.patching import HeldVersion, within_part
from paceline._core.models.checkpoint.window import Window
from paceline._core.models.checksums import Summary, checksum
from paceline._core.models.patches.changes import Changes, add_differences, bits_of
from paceline._core.models.patches.files import Patches
from paceline._core.models.patches.low_rank import LowRank, _rounded

DTYPES = pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])


def as_unsigned(tensor):
    return tensor.view(torch.uint8).numpy().view(f"u{tensor.element_size()}")


def random_bits(rng, count, dtype):
    """Any bit pattern, so with NaNs, infinities and both zeros."""
    return torch.from_numpy(rng.integers(0, 256, count * dtype.itemsize, np.uint8)).view(dtype)


@DTYPES
@pytest.mark.parametrize("count", [1, 7, 16_384, 100_003])
@pytest.mark.parametrize("share", [0.0005, 0.02, 1.0])
def test_changes_give_the_new_bits_and_the_new_checksum(dtype, count, share):
    rng = np.random.default_rng(count)
    old = random_bits(rng, count, dtype)
    new, where = old.clone(), np.flatnonzero(rng.random(count) < share)
    bits_of(new)[where] += 1
    new[where[::9].copy()] = random_bits(rng, len(where[::9]) + 1, dtype)[1:]
    differences = as_unsigned(new)[where].astype(np.int64) - as_unsigned(old)[where].astype(np.int64)
    encoded = msgspec.msgpack.encode(Changes.of("weight", where, differences))
    positions, differences = msgspec.msgpack.decode(encoded, type=Changes).unpack()

    summary = Summary(old.nbytes)
    summary.add_bytes(0, old.view(torch.uint8).numpy())
    summary.add_changes(positions, differences, dtype.itemsize)
    add_differences(old, torch.from_numpy(positions), torch.from_numpy(differences))
    assert torch.equal(bits_of(old), bits_of(new))
    assert summary.checksum() == checksum(new)


def test_a_rank_takes_the_trainers_checksum_only_for_a_tensor_that_it_has_no_part_of():
    tensors = {name: torch.ones(9) for name in ("mine", "theirs")}
    check = LoadCheck({"mine": [Destination((), tensors["mine"].clone())], "theirs": []}, to_copy=set())
    list(check.adding(tensors.items()))
    held = HeldVersion([TensorSpec(name, torch.float32, (9,)) for name in tensors], check)
    patches, where, difference = Patches(), np.array([4]), np.array([1])
    for name in tensors:
        patches.changes[name].append(Changes.of(name, where, difference))
    bits_of(tensors["mine"])[4] += 1
    assert held.stage(patches, "wrong given").checksums == {
        "mine": checksum(tensors["mine"]),
        "theirs": "given",
    }


def test_a_typical_change_takes_under_three_bytes():
    rng = np.random.default_rng(0)
    where = np.flatnonzero(rng.random(1_000_000) < 0.02)
    changes = Changes.of(
        "weight", where, rng.choice([-1, 1, 2, 30_000], len(where), p=[0.45, 0.45, 0.08, 0.02])
    )
    assert len(msgspec.msgpack.encode(changes)) < 2.5 * len(where)


@pytest.mark.parametrize("seed", range(20))
def test_the_summaries_of_any_pieces_add_up_to_the_checksum(seed):
    rng = np.random.default_rng(seed)
    tensor = random_bits(rng, int(rng.choice([5, 32_768, rng.integers(1, 200_000)])), torch.bfloat16)
    data, total = tensor.view(torch.uint8).numpy(), Summary(tensor.nbytes)
    for start, end in itertools.pairwise([0, *sorted(2 * rng.integers(0, len(tensor), 4)), len(data)]):
        piece = Summary(tensor.nbytes)
        piece.add_bytes(int(start), data[start:end])
        total.words += piece.words
    assert total.checksum() == checksum(tensor)


@pytest.mark.parametrize("seed", range(40))
def test_changes_reach_their_place_in_any_part_of_a_tensor(seed):
    rng = random.Random(seed)
    shape = tuple(rng.randint(1, 7) for _ in range(rng.randint(1, 3)))
    ends = [sorted(rng.sample(range(size + 1), 2)) for size in shape]
    part = tuple(slice(*each) for each in ends[: rng.randint(0, len(shape))])
    expected = torch.zeros(shape, dtype=torch.int16)
    positions = np.array(sorted(rng.sample(range(expected.numel()), expected.numel() // 2)), np.int64)
    expected.view(-1)[positions] = torch.from_numpy(positions + 1).short()
    held = torch.zeros(expected[part].shape[::-1], dtype=torch.int16).permute(*reversed(range(len(shape))))
    add_differences(held, *map(torch.from_numpy, within_part(positions, positions + 1, shape, part)))
    assert torch.equal(held, expected[part])


@pytest.mark.parametrize("window", [Window((4, 3), (3, 1), 6), Window((3, 2, 4), (8, 1, 2), 0)])
def test_a_windows_rows_are_found_between_any_two_positions(window):
    whole = torch.arange(24)
    for start, end in itertools.combinations(range(25), 2):
        first, own = window.rows_within(start, end)
        rows = [at for at, row in enumerate(window.of(whole)) if start <= row.min() and row.max() < end]
        assert list(range(first, first + own.shape[0])) == rows
        if rows:
            assert torch.equal(own.of(whole[start:end]), window.of(whole)[rows])


def test_a_low_rank_product_has_no_rounding_that_could_depend_on_the_machine():
    torch.manual_seed(0)
    left, right = (torch.randn(*shape) * torch.rand(*shape) ** 9 for shape in ((5, 64), (64, 6)))
    base, order = torch.randn(5, 6), torch.randperm(64)
    merged = LowRank(left, right, 2.0).merged(base, Window.over((5, 6)), torch.float32)
    shuffled = LowRank(left[:, order], right[order], 2.0).merged(base, Window.over((5, 6)), torch.float32)
    assert torch.equal(bits_of(merged), bits_of(shuffled))
    torch.testing.assert_close(merged, base + 2 * left @ right, atol=2e-6, rtol=0)
    rows, columns = _rounded(left, -1, 23), _rounded(right, -2, 23)
    for row, column in itertools.product(range(5), range(6)):
        pairs = zip(rows[row].tolist(), columns[:, column].tolist(), strict=True)
        assert Fraction((rows @ columns)[row, column].item()) == sum(
            Fraction(a) * Fraction(b) for a, b in pairs
        )
