"""Context and expert parallelism on real gloo ranks, against one rank."""

import functools
import shutil
import subprocess
import sys

import pytest
import torch

from paceline._core.models.checkpoint.files import mapped_tensors
from paceline._core.models.loading import load_model, weight_tensors
from paceline._core.models.patches.rebuilding import rebuild
from paceline._core.runfolder.layout import RunFolder
from tests.support.families import save_family
from tests.support.learners import config_of
from tests.trainer.parallel_cases import CASES, first_step

pytestmark = pytest.mark.slow
EACH_CASE = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def scratch(request, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("parallel")
    own = (each for each in request.session.items if each.module is request.module)
    names = {each.callspec.params["name"] for each in own}
    save_family(scratch / "six_experts", "glm4_moe", n_routed_experts=6)
    for family in {CASES[name].family for name in names} - {"six_experts"}:
        save_family(scratch / family, family)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    for ranks in {CASES[name].ranks for name in names}:
        script = [f"--nproc-per-node={ranks}", "-m", "tests.trainer.parallel_cases"]
        subprocess.run([*torchrun, *script, scratch, *names], check=True, timeout=600)
    return scratch


@functools.cache
def outcome_of(scratch, name):
    return torch.load(scratch / f"{name}.pt")


@EACH_CASE
def test_a_layout_gives_the_loss_and_gradients_of_one_rank(scratch, name):
    case, found = CASES[name], outcome_of(scratch, name)
    _, expected = first_step(case, config_of(scratch / case.family, scratch / "none", **case.settings))
    assert found["result"] == pytest.approx(expected["result"], rel=1e-4, abs=1e-6)
    assert len(set(found["kept_tokens"])) == 1, "ranks would not recompute alike"
    largest = max(each.abs().max().item() for each in expected["gradients"].values())
    assert found["gradients"].keys() == expected["gradients"].keys()
    for key, gradient in expected["gradients"].items():
        gap = (found["gradients"][key] - gradient).norm()
        assert gap <= 1e-4 * max(gradient.norm(), 0.01 * largest), key


@pytest.mark.parametrize("name", ["MoE, one token"])
def test_an_expert_without_tokens_has_no_gradient(scratch, name):
    gradient = outcome_of(scratch, name)["gradients"]["model.layers.1.mlp.experts.down_proj"]
    assert gradient.flatten(1).any(1).sum() == 2


@EACH_CASE
def test_its_checkpoint_loads_under_another_layout(scratch, name):
    found = outcome_of(scratch, name)
    torch.testing.assert_close(found["resumed"], found["state"], atol=0, rtol=0)


@EACH_CASE
def test_it_publishes_the_trained_bits_whole_and_as_a_patch(scratch, name, tmp_path):
    run = RunFolder(scratch / name)
    rebuilt = shutil.copytree(run.version(1), tmp_path / "rebuilt")
    rebuild(rebuilt, run.patch(2))  # this checks the trainer's digest
    before, after = mapped_tensors(run.version(1)), mapped_tensors(rebuilt)
    assert not all(torch.equal(before[key], after[key]) for key in before)
    if "lora" not in CASES[name].settings:
        published = weight_tensors(load_model(rebuilt, torch.float32))
        for key, (weight, _) in outcome_of(scratch, name)["state"].items():
            assert torch.equal(published[key], weight), key
