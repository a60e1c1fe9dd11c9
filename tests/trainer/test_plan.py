"""`paceline plan`, through the command. benchmarks/plan_accuracy.py holds its figures against real ranks."""

import json

import pytest

from paceline._core.config.loading import load_config
from tests.support.runs import paceline
from tests.support.shapes import save_shape

AIR, SMALL = "zai-org/GLM-4.5-Air", "Qwen/Qwen3-0.6B"
GIB = 2**30


def plan(config, folder, *settings, gpu="H100", code=0):
    assignments = [f"--set={each}" for each in (f"model.name={folder}", *settings)]
    return json.loads(paceline("plan", config, *assignments, f"--gpu={gpu}", "--json", code=code).stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "billions"),
    [("one-gpu", 0.6), ("one-node", 8.2), ("multi-node", 30.5), ("qwen35-moe", 34.7), ("glm-air", 106.9)],
)
def test_every_gpu_config_fits_on_h100s(tmp_path, config, billions):
    found = plan(config, save_shape(tmp_path, load_config([config]).model.name))
    assert found["fits"] and found["takes_trees"] and found["trainer_peak_gib"] < 70
    assert round(found["parameters"] / 1e9, 1) == billions
    assert found["micro_batch_tokens"] >= load_config([config]).model.max_length - 1


@pytest.mark.slow
def test_a_run_that_does_not_fit_is_told_settings_that_do(tmp_path):
    folder = save_shape(tmp_path, AIR, num_hidden_layers=4)
    settings = ["trainer={context_parallel=1, expert_parallel=1}", "model.max_length=65536"]
    found = plan("glm-air", folder, *settings, gpu="l40s", code=1)
    assert not found["fits"] and found["trainer_peak_gib"] > found["trainer_room_gib"]
    changes = [f"{key}={json.dumps(value)}" for key, value in found["changes"].items()]
    assert (
        plan("glm-air", folder, *settings, *changes, gpu="L40S")["trainer_peak_gib"]
        == found["peak_with_changes_gib"]
    )


@pytest.mark.slow
def test_advice_for_more_ranks_also_finds_the_workers_a_node(tmp_path):
    folder = save_shape(tmp_path, "Qwen/Qwen3-8B", num_hidden_layers=8, intermediate_size=160_000)
    changes = plan("one-node", folder, code=1)["changes"]
    assert changes["trainer.ranks"] >= 8 and changes["slurm.worker_nodes"] == 1
    settings = [f"{key}={json.dumps(value)}" for key, value in changes.items()]
    assert plan("one-node", folder, *settings)["fits"]


@pytest.mark.slow
def test_the_default_micro_batch_has_room_for_logits_that_are_not_chunked(tmp_path):
    changes = {"model_type": "cohere", "vocab_size": 256_000, "num_hidden_layers": 2}
    assert plan("one-node", save_shape(tmp_path, "Qwen/Qwen3-8B", **changes))["trainer_peak_gib"] < 70


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"text_config": "x"}, {"max_position_embeddings": "8k"}])
def test_an_odd_model_is_bad_input_and_no_verdict(tmp_path, changes):
    folder = save_shape(tmp_path, SMALL, **changes)
    assert "Traceback" not in paceline("plan", "one-node", f"--set=model.name={folder}", code=2).stderr


@pytest.mark.slow
def test_offloading_moves_each_layers_input_to_the_host(tmp_path):
    folder = save_shape(tmp_path, SMALL, num_hidden_layers=6, vocab_size=1024)
    settings = ["model.max_length=32769", "trainer={micro_batch_tokens=32769, recompute=true}"]
    kept, moved = (
        plan("one-node", folder, *settings, f"trainer.offload_activations={x}") for x in ("false", "true")
    )
    one_input = 32_769 * 1024 * 2 / GIB
    assert moved["trainer_host_gib"] == pytest.approx(6 * one_input, rel=0.01)
    assert kept["trainer_peak_gib"] - moved["trainer_peak_gib"] > 4 * one_input


def test_the_parts_of_the_peak_and_the_disk_follow_from_the_shape(tmp_path):
    folder = save_shape(tmp_path, SMALL, num_hidden_layers=2)
    found = plan("one-node", folder, "trainer.micro_batch_tokens=8192")
    parts, count = found["trainer_parts_gib"], found["parameters"]
    state = parts["weights"], parts["gradients"], parts["optimizer state"] / 2
    assert state == pytest.approx([4 * count / 4 / GIB] * 3, rel=0.01)
    assert sum(parts.values()) == pytest.approx(found["trainer_peak_gib"], rel=0.01)
    assert (found["checkpoint_gb"], found["version_gb"]) == (12 * count / 1e9, 2 * count / 1e9)
    keys_and_values = 2 * 2 * 8 * 128 * 2
    assert found["worker_cache_tokens"] == round(found["worker_cache_gib"] * GIB / keys_and_values)
    assert "never against a GPU" in found["checked"]


@pytest.mark.slow
def test_the_text_gives_the_verdict_and_an_unknown_gpu_is_bad_input(tiny_model):
    arguments = "plan", "quickstart", f"--set=model.name={tiny_model}"
    assert "It fits." in paceline(*arguments, "--gpu=cpu").stdout
    assert "these are: H100 PCIe" in paceline(*arguments, "--gpu=--H9", code=2).stderr


@pytest.mark.slow
def test_a_run_that_samples_nothing_needs_no_room_for_a_worker(tmp_path):
    folder = save_shape(tmp_path, SMALL, num_hidden_layers=2)
    printed = paceline("plan", "sft", f"--set=model.name={folder}").stdout
    assert "Workers: none" in printed and "for 8 episodes" in printed and "It fits." in printed
