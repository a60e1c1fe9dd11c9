"""LoRA on each family, against plain transformers and peft."""

import shutil
import subprocess
import sys

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from paceline._core.errors import FatalError
from paceline._core.models.checkpoint.files import mapped_tensors
from paceline._core.runfolder.layout import RunFolder
from tests.support.adapters import assert_same_logprobs, exports_of, peft_gradients, train, with_adapter
from tests.support.families import FAMILIES, plain_family, save_family
from tests.support.formulas import sample_logprobs
from tests.support.learners import gradients_of, learner_of, one_rank
from tests.support.models import plain_model, save_tiny_model
from tests.support.samples import random_samples
from trainer.checkpoints import Checkpoints
from trainer.parallel.layout import local

LORA = {"rank": 4, "alpha": 8}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
OTHERS = {"gpt2": {}, "mamba": {}, "falcon_mamba": {}, "granitemoe": EXPERTS, "phimoe": EXPERTS}
OTHERS["llama4_text"] = EXPERTS | {"intermediate_size_mlp": 16}  # its experts have code of their own
QUICK = ("qwen3_5_moe", "nemotron_h", "glm_moe_dsa", "gpt_oss", "gpt2")


def save(folder, kind):
    if kind in OTHERS:
        return save_tiny_model(folder, kind=kind, **OTHERS[kind])
    return save_family(folder, kind)


def assert_same_gradients(found, expected):
    tolerance = 1e-4 * max(each.abs().max() for each in expected.values())
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def adapted(learner):
    """The modules with adapters, from their layer's number on."""
    names = learner.state()["model"]
    return {name.partition("layers.")[2].partition(".lora_")[0] for name in names}


@pytest.mark.parametrize(
    "kind",
    [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in FAMILIES | OTHERS],
)
def test_both_exports_and_the_gradients_agree_with_peft(tmp_path, kind):
    base = save(tmp_path / "base", kind)
    learner = train(base, tmp_path / "run", lora=LORA)
    merged, adapter = exports_of(tmp_path / "run")
    assert not list(merged.glob("adapter*"))
    assert_same_logprobs(learner, plain_family(merged))
    theirs = with_adapter(plain_family(base), adapter)
    assert_same_logprobs(learner, theirs)
    assert all(each.any() for each in load_file(adapter / "adapter_model.safetensors").values())

    samples = random_samples(2, count=3)
    for each in samples:
        learner.accumulate([each])
    learner.finish_gradients()
    assert_same_gradients(gradients_of(learner.policy.model), peft_gradients(theirs, samples))


def test_experts_mlps_and_mamba_are_adapted_but_not_routers_or_a_weight_that_a_kernel_takes(tmp_path):
    learner = learner_of(save(tmp_path, "nemotron_h"), lora=LORA)
    assert adapted(learner) == {
        "0.mixer.in_proj",
        *("1.mixer.experts", "1.mixer.experts.base_layer"),
        *("1.mixer.shared_experts.up_proj", "1.mixer.shared_experts.down_proj"),
        *(f"2.mixer.{each}_proj" for each in "qkvo"),
        *("3.mixer.up_proj", "3.mixer.down_proj"),
    }


def test_a_sparse_indexer_gets_no_adapter(tmp_path):
    modules = adapted(learner_of(save(tmp_path, "glm_moe_dsa"), lora=LORA))
    assert "1.self_attn.kv_b_proj" in modules and not any("indexer" in name for name in modules)


def test_targets_name_layers_and_stacks_and_an_unknown_one_is_refused(tmp_path):
    base = save(tmp_path / "base", "glm4_moe")
    learner = train(base, tmp_path / "run", lora=LORA | {"targets": ["down_proj"]})
    assert adapted(learner) == {"0.mlp.down_proj", "1.mlp.experts", "1.mlp.shared_experts.down_proj"}
    assert_same_logprobs(learner, with_adapter(plain_family(base), exports_of(tmp_path / "run")[1]))
    with pytest.raises(FatalError, match=r"gate cannot be adapted; these can: .*gate_up_proj"):
        learner_of(base, lora=LORA | {"targets": ["gate"]})


@pytest.mark.parametrize(
    ("kind", "targets", "trained"),
    [("bloom", ["dense"], "dense"), ("falcon_mamba", ["dt_proj", "x_proj"], "x_proj")],
)
def test_a_target_that_the_model_might_bypass_is_trained_if_it_is_called(tmp_path, kind, targets, trained):
    base = save_tiny_model(tmp_path / "base", kind=kind)
    learner = train(base, tmp_path / "run", lora=LORA | {"targets": targets})
    assert {name.split(".")[-4] for name in learner.state()["model"]} == {trained}
    assert_same_logprobs(learner, plain_model(exports_of(tmp_path / "run")[0]))


def test_in_bfloat16_only_what_is_trained_is_float32_and_merging_rounds_once(tmp_path):
    base = save(tmp_path / "base", "granitemoe")
    learner = train(base, tmp_path / "run", dtype="bfloat16", lora=LORA, loss={"kl": 0.1})
    for name, each in learner.policy.named_parameters():
        assert each.dtype == (torch.float32 if ".lora_" in name else torch.bfloat16)
    assert {each.dtype for each in learner._reference.parameters()} == {torch.bfloat16}
    moments = learner.state()["optimizer"].values()
    assert {local(each["exp_avg"]).dtype for each in moments} == {torch.float32}

    merged, adapter = exports_of(tmp_path / "run")
    exact = with_adapter(plain_model(base), adapter).merge_and_unload()
    exact.bfloat16().save_pretrained(tmp_path / "exact")
    expected = mapped_tensors(tmp_path / "exact")
    for name, tensor in mapped_tensors(merged).items():
        assert (tensor != expected[name]).float().mean() < 0.01  # sums in another order may round apart


@pytest.mark.slow
def test_two_ranks_give_pefts_gradients_and_publish_what_they_compute(tmp_path):
    types = {"glm_moe_dsa": "float32", "nemotron_h": "float32", "granitemoe": "bfloat16"}
    homes = [save(tmp_path / kind / dtype / "base", kind).parent for kind, dtype in types.items()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", "tests.trainer.lora_rank_script", *homes], check=True
    )
    for home in homes:
        gradients, held_in, logprobs = torch.load(home / "outcome.pt")
        assert held_in == {(True, torch.float32), (False, getattr(torch, home.name))}
        merged, adapter = exports_of(home / "run")
        served = sample_logprobs(plain_family(merged), random_samples(5, count=1)[0])
        if home.name == "bfloat16":
            assert (logprobs - served).abs().median() < 0.05
            continue
        torch.testing.assert_close(logprobs, served, atol=2e-4, rtol=0)
        expected = peft_gradients(
            with_adapter(plain_family(home / "base"), adapter), random_samples(2, count=2)
        )
        assert_same_gradients(gradients, expected)


def as_released(base, run):
    """What release 4a62d8c left after one step: peft's adapters on attention, in the text-only class."""
    model = plain_model(base)
    linear = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    targets = [name for name in linear if "attn" in name]
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)
    trained = {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}
    moments = {
        name: {"step": torch.ones(()), "exp_avg": each * 0.1, "exp_avg_sq": each.square()}
        for name, each in trained.items()
    }
    dcp.save({"model": trained, "optimizer": moments}, checkpoint_id=run.checkpoint(1), no_dist=True)
    saved = {f"base_model.model.{name.replace('.default', '')}": each for name, each in trained.items()}
    config.save_pretrained(run.version(1))
    shutil.move(run.version(1) / "adapter_config.json", run.version(1) / "adapter.config")
    save_file(saved, run.version(1) / "adapter.weights")
    return model, saved


@pytest.mark.parametrize("kind", ["glm_moe_dsa", "qwen3_5_moe"])
def test_a_run_of_the_first_release_goes_on_with_its_targets_and_names(tmp_path, kind):
    base, run = save(tmp_path / "base", kind), RunFolder(tmp_path / "run")
    model, saved = as_released(base, run)
    learner = learner_of(base, run_dir=run.path, lora=LORA)
    Checkpoints(run, one_rank(), keep=1).load(learner.state(), 1)
    assert_same_logprobs(learner, model)
    train(base, run.path, learner, version=2, lora=LORA)
    _, adapter = exports_of(run.path)
    assert load_file(adapter / "adapter_model.safetensors").keys() == saved.keys()
    assert_same_logprobs(learner, with_adapter(plain_model(base), adapter))
