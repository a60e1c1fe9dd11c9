"""Random training samples, and the loss of each computed on its own."""

import random

from msgspec.structs import replace

from paceline._core.arrays import count, pack_floats, pack_ints
from paceline._core.wire import Sample


def sample(token_ids, positions, advantage=1.0, logprobs=None, temperatures=None):
    return Sample(
        token_ids=pack_ints(token_ids),
        loss_positions=pack_ints(positions),
        logprobs=pack_floats(logprobs or [-6.0] * len(positions)),
        temperatures=pack_floats(temperatures or [1.0] * len(positions)),
        advantage=advantage,
    )


def random_samples(seed, count=12, longest=20):
    """With twins, with samples that are another's prefix, and with forks inside replies."""
    rng, sequences, samples = random.Random(seed), [[]], []
    for _ in range(count):
        stem = rng.choice(sequences)
        tokens = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])]
        tokens += rng.choices(range(256, 260), k=rng.choice([0, rng.randint(1, longest)]))
        tokens += [7, 8][len(tokens) :]
        sequences.append(tokens)
        positions = rng.sample(range(1, len(tokens)), rng.randint(1, len(tokens) - 1))
        logprobs = [rng.uniform(-9, -4) for _ in positions]
        temperatures = rng.choices([0.6, 1.3], k=len(positions))
        samples.append(sample(tokens, positions, rng.uniform(-1, 1), logprobs, temperatures))
    return samples


def mixed_samples(seed):
    """In turn: a demonstration, one with a teacher, one with an advantage for each token, and a plain one."""
    rng, samples = random.Random(seed), []
    for index, each in enumerate(random_samples(seed)):
        tokens = count(each.loss_positions)
        ones, drawn = pack_floats([1] * tokens), pack_floats([rng.uniform(-8, -3) for _ in range(tokens)])
        taught = {"teacher_logprobs": drawn, "teacher_weights": pack_floats([0.5] * tokens)}
        kinds = [
            replace(each, loss_arrays={"supervised": ones}, advantage=1.0, temperatures=ones),
            replace(each, loss_arrays=taught),
            replace(each, loss_arrays={"advantages": drawn}),
            each,
        ]
        samples.append(kinds[index % 4])
    return samples
