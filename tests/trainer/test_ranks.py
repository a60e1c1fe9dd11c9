"""Real ranks under torchrun, over gloo."""

import os
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch

from tests.support.models import plain_model
from tests.support.samples import random_samples, sample, unpacked_loss

SAMPLES = random_samples(0, count=14)
LONG = sample([n % 300 for n in range(1001)], list(range(1, 1001)))
CASES = {
    "in two": [SAMPLES[:7], SAMPLES[7:]],
    "in fourteen": [[each] for each in SAMPLES],
    "uneven": [[sample([5, 6], [1], advantage=-1.0)], [LONG]],
    "one rank idle": [[], [LONG]],
    "clipped": [SAMPLES[:7], SAMPLES[7:]],
    "not finite": [SAMPLES, [sample([5, 6], [1], logprobs=[float("nan")])]],
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, tiny_model):
    scratch = tmp_path_factory.mktemp("ranks")
    (scratch / "cases").write_bytes(msgspec.msgpack.encode(CASES))
    script = Path(__file__).with_name("rank_script.py")
    for ranks in (2, 1):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*torchrun, f"--nproc-per-node={ranks}", script, tiny_model, scratch]
        subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    return {ranks: torch.load(scratch / f"{ranks}.pt") for ranks in (1, 2)}


@pytest.mark.parametrize("case", ["in two", "in fourteen", "uneven", "one rank idle", "clipped"])
def test_two_ranks_give_the_gradients_of_one_and_of_the_plain_loss(outcomes, tiny_model, case):
    model = plain_model(tiny_model)
    loss = unpacked_loss(model, [each for batch in CASES[case] for each in batch])
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01 if case == "clipped" else 1e9)
    expected = {name: each.grad for name, each in model.named_parameters()}
    tolerance = 1e-4 * max(each.abs().max().item() for each in expected.values())
    for ranks in (1, 2):
        result, gradients = outcomes[ranks][case]
        assert (result["loss"], result["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        torch.testing.assert_close(gradients, expected, atol=tolerance, rtol=0)


def test_a_non_finite_gradient_is_reported_and_never_applied(outcomes):
    assert all(outcomes[ranks]["not finite"][0]["non_finite"] for ranks in (1, 2))
    assert all(each.isfinite().all() for each in outcomes[2]["resumed"].values())


def test_one_rank_goes_on_from_the_checkpoint_of_two_as_they_would(outcomes):
    torch.testing.assert_close(outcomes[1]["resumed"], outcomes[2]["resumed"], atol=1e-4, rtol=0)
