"""Publishing from many ranks: its numbers on four real ones, and its size for GLM-4.5-Air on fake tensors."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import transformers

from orchestrator.cli.export import export_weights
from paceline._core.config.schema import TrainerConfig
from paceline._core.errors import FatalError
from paceline._core.models.checkpoint.files import mapped_tensors
from paceline._core.models.checkpoint.hub_layout import HubLayout
from paceline._core.models.checksums import checksum, weights_digest
from paceline._core.models.loading import empty_model, load_model, weight_tensors
from paceline._core.models.patches.rebuilding import rebuild
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import StepResult, StoredVersions, manifest_in, remove_old_versions
from tests.orchestrator.daemon.fleet.test_version_checks import versions_of
from tests.support.adapters import save_adapter, with_adapter
from tests.support.families import plain_family
from tests.support.models import plain_model, save_tiny_model
from tests.support.samples import random_samples
from tests.trainer.test_wrappers import with_fused_projections, with_transposed_experts
from trainer.parallel.layout import ParallelLayout
from trainer.publishing.placement import Placement
from trainer.publishing.whole import _writers


def uneven_experts(folder):
    """Of four ranks, the last has no expert and fewer rows."""
    shape = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "vocab_size": 322}
    save_tiny_model(folder, kind="qwen3_moe", **shape)


LORA = {"lora": {"rank": 2}, "lr": 1e-2}
CASES = {
    "experts": (uneven_experts, {}),
    "replicas": (uneven_experts, {"replicas": 2}),
    "transposed experts and a tower": (with_transposed_experts, {}),
    "fused projections": (with_fused_projections, {"replicas": 2}),
    "LoRA on experts": (uneven_experts, LORA),
    "LoRA on fused projections": (with_fused_projections, LORA | {"replicas": 2, "lr": 1e-5}),
}


@pytest.fixture(scope="module")
def homes(tmp_path_factory):
    homes = {case: tmp_path_factory.mktemp("case") for case in CASES}
    for case, (make, settings) in CASES.items():
        make(homes[case] / "base")
        (homes[case] / "settings.json").write_text(json.dumps({"lr": 1e-5} | settings))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = ["--nproc-per-node=4", "-m", "tests.trainer.publishing_ranks"]
    subprocess.run([*torchrun, *script, *homes.values()], check=True)
    return homes


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_four_ranks_write_the_trained_bits_as_patches_and_whole(homes, case, tmp_path):
    home = homes[case]
    run, rebuilt = RunFolder(home / "run"), tmp_path / "rebuilt"
    whole = mapped_tensors(run.version(3))
    digest = weights_digest({name: checksum(tensor) for name, tensor in whole.items()})
    assert manifest_in(run.version(3)).digest == manifest_in(run.patch(3)).digest == digest
    assert manifest_in(run.version(1)).digest != digest
    rebuild(shutil.copytree(run.version(1), rebuilt), run.patch(2), run.patch(3))
    torch.testing.assert_close(mapped_tensors(rebuilt), whole, atol=0, rtol=0)

    published = weight_tensors(load_model(run.version(3), torch.float32))
    if "LoRA" in case:
        export_weights(run, tmp_path / "adapter", adapter=True)
        merged = weight_tensors(
            with_adapter(plain_family(home / "base"), tmp_path / "adapter").merge_and_unload()
        )
        torch.testing.assert_close(published, merged, atol=1e-6, rtol=2**-8)
        return
    assert len(list(run.patch(3).glob("rank-*"))) == 4
    for name, tensor in torch.load(home / "trained.pt").items():
        assert torch.equal(published[name].bfloat16(), tensor.bfloat16()), name


def test_each_of_64_ranks_publishes_its_own_share_of_glm_4_5_air(tmp_path):
    sizes = {"vocab_size": 151_552, "hidden_size": 4096, "intermediate_size": 10_944, "num_hidden_layers": 46}
    heads = {"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "attention_bias": True}
    experts = {"n_routed_experts": 128, "moe_intermediate_size": 1408, "first_k_dense_replace": 1}
    transformers.AutoConfig.for_model("glm4_moe", **sizes | heads | experts).save_pretrained(tmp_path)
    model = empty_model(tmp_path)
    headers = {name: each for name, each in weight_tensors(model).items() if ".experts." not in name}
    for layer in range(1, 46):
        for name, shape in {"gate": (1408, 4096), "up": (1408, 4096), "down": (4096, 1408)}.items():
            names = (f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight" for expert in range(128))
            headers |= dict.fromkeys(names, torch.empty(shape, device="meta"))
    layout = HubLayout("Air", model, headers)
    ranks = SimpleNamespace(rank=5, count=64)
    policy = SimpleNamespace(model=model, layout=layout, lora=None, carried=[], dtype=torch.bfloat16)
    policy.parallel = ParallelLayout(TrainerConfig(), ranks)
    placement = Placement(policy, headers, ranks)

    assert round(placement.nbytes / 1e9) == 214 and not placement.gathered
    held, written, moved = Counter(), Counter(), 0
    for name, writer in _writers(placement, 64).items():
        for rank, _, size in placement.tensors[name].pieces:
            held[rank] += 2 * size
            written[writer] += 2 * size
            moved += 2 * size * (rank != writer)
    share = placement.nbytes / 64
    assert max(held.values()) < 1.001 * share and max(written.values()) < 1.35 * share
    assert moved < 0.07 * placement.nbytes


async def test_whole_versions_come_when_patches_do_not_pay(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("trainer.publishing.publisher._LONGEST_CHAIN", 3)
    versions = versions_of(tiny_model, tmp_path, "bfloat16", deltas=True)
    versions.kept = range(10)
    assert versions.folder.identity().format == 1
    for lr in (1e-6, 1e-6, 1e-1, 1e-6, 1e-6, 1e-6, 1e-6):
        await versions.train(random_samples(versions.newest), lr)
    stored = StoredVersions(versions.folder)
    assert stored.wholes == {1, 3, 6} and stored.patches >= {2, 4, 5, 7} and 3 not in stored.patches
    assert versions.folder.identity().format == 2
    assert not list(versions.folder.weights.glob(".partial*"))


async def test_a_restarted_trainer_adds_a_whole_version_only_with_the_published_bits(tmp_path, tiny_model):
    versions = versions_of(tiny_model, tmp_path, "bfloat16", deltas=True)
    for seed in range(2):
        await versions.train(random_samples(seed), 1e-5)
    weight = versions.learner.policy.model.model.norm.weight.data
    for factor, wholes in ((2, {1}), (0.5, {1, 2})):
        weight.mul_(factor)
        versions.set_deltas(True)
        versions.add_whole()
        assert StoredVersions(versions.folder).wholes == wholes


async def test_a_patch_never_holds_a_non_finite_value(tmp_path, tiny_model):
    versions = versions_of(tiny_model, tmp_path, "bfloat16", deltas=True)
    await versions.train(random_samples(0), 1e-5)
    versions._publisher._prober.probe = lambda version: None
    versions.learner.policy.model.model.norm.weight.data.to_local()[3] = torch.nan
    versions._publisher.publish(2, StepResult(loss_tokens=1))
    with pytest.raises(FatalError, match=r"made model\.norm\.weight non-finite"):
        versions._publisher.wait()
    assert StoredVersions(versions.folder).newest == 1


async def test_patches_of_a_run_that_starts_from_an_adapter_give_its_whole_version(tmp_path, tiny_model):
    save_adapter(tmp_path / "start", plain_model(tiny_model), target_modules=["q_proj", "up_proj"])
    lora = {"rank": 4, "alpha": 8, "targets": ["q_proj"]}
    versions = versions_of(tmp_path / "start", tmp_path / "run", "float32", deltas=True, lora=lora)
    for seed in range(2):
        await versions.train(random_samples(seed), 1e-2)
    rebuild(shutil.copytree(versions.folder.version(1), tmp_path / "rebuilt"), versions.folder.patch(2))
    versions.add_whole()
    rebuilt, whole = map(mapped_tensors, (tmp_path / "rebuilt", versions.folder.version(2)))
    torch.testing.assert_close(rebuilt, whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("keep", "held", "wholes", "patches"),
    [
        ([], [], {8}, {9, 10, 11}),
        ([], [0, 6, 10], {8}, {7, 8, 9, 10, 11}),
        ([3], [], {1, 8}, {2, 3, 9, 10, 11}),
        ([0, 4], [], {4, 8}, {9, 10, 11}),
    ],
    ids=["the newest", "a worker that is behind", "a lease on a patch", "a lease on a whole version"],
)
def test_only_what_some_chain_needs_stays_on_disk(tmp_path, keep, held, wholes, patches):
    run = RunFolder(tmp_path)
    for path in (*map(run.version, (1, 4, 8)), *map(run.patch, range(2, 12))):
        path.mkdir(parents=True)
    remove_old_versions(run, 10, keep, held)
    assert (StoredVersions(run).wholes, StoredVersions(run).patches) == (wholes, patches)
