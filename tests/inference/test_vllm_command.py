"""The flags that vLLM gets. nvidia-smi is a script here, which reports one GPU of 80 GiB."""

import json

import msgspec
import pytest

from inference.vllm import memory
from inference.vllm.command import serve_arguments
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.process.gpus import visible_gpus
from tests.support.families import save_family
from tests.support.models import plain_model

GIB = 2**30


@pytest.fixture
def flags(tmp_path, monkeypatch, tiny_model):
    scripted = tmp_path / "nvidia-smi"
    scripted.write_text('#!/bin/sh\nif [ "$1" = -L ]; then echo "GPU 0: A (UUID: x)"; else echo 81920; fi\n')
    scripted.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("inference.vllm.command.visible_gpus", visible_gpus.__wrapped__)

    def flags(*args, share=None, folder=tiny_model):
        tables = {
            "run": {"dir": "-"},
            "model": {"name": str(tiny_model)},
            "inference": {"vllm": {"args": args}},
        }
        words = serve_arguments(msgspec.convert(tables, Config), 8000, share, folder)
        return dict(zip(words, [*words[1:], None], strict=True))  # as in vLLM, the last counts

    return flags


def test_alone_on_a_gpu_it_leaves_room_for_transfers(flags):
    assert flags()["--gpu-memory-utilization"] == "0.9" and "--kv-cache-memory-bytes" not in flags()
    assert flags("--gpu_memory_utilization=0.8")["--gpu-memory-utilization"] == "0.8"


def test_on_a_shared_gpu_its_cache_does_not_depend_on_what_the_trainer_does(flags, tiny_model):
    weights = 2 * plain_model(tiny_model).num_parameters()
    for args, share in (((), 0.3), (("--gpu-memory-utilization", "0.5"), 0.5)):
        found = flags(*args, share=0.3)
        assert float(found["--gpu-memory-utilization"]) == share
        assert int(found["--kv-cache-memory-bytes"]) == pytest.approx(
            0.85 * share * 80 * GIB - weights, abs=2
        )
    assert flags("--kv-cache-memory-bytes", "4G", share=0.3)["--kv-cache-memory-bytes"] == "4G"


def test_weights_that_fill_its_part_leave_the_cache_to_vllm(caplog):
    assert memory.cache_bytes(10 * GIB, 5 * GIB) == 2 * GIB
    assert memory.cache_bytes(10 * GIB, 6 * GIB) is None and "6.0 GiB of weights" in caplog.text


def test_logits_stay_float32_beside_the_users_overrides(flags):
    found = flags("--hf-overrides", '{"rope_parameters": {"factor": 4.0}}', "--max-num-seqs", "9")
    assert json.loads(found["--hf-overrides.head_dtype"]) == "float32"
    assert json.loads(found["--hf-overrides.rope_parameters"]) == {"factor": 4.0}
    assert found["--max-num-seqs"] == "9" and "--hf-overrides" not in found
    assert flags('--hf-overrides={"head_dtype": "model"}')["--hf-overrides.head_dtype"] == '"model"'


def test_ministrals_scaling_of_queries_is_passed_under_the_key_that_vllm_reads(flags, tmp_path):
    found = flags(folder=save_family(tmp_path / "model", "mistral3"))
    scaling = {"beta": 0.1, "original_max_position_embeddings": 8}
    assert json.loads(found["--hf-overrides.text_config"]) == {"llama_4_scaling": scaling}
    assert "--hf-overrides.text_config" not in flags()
    found = flags('--hf-overrides={"text_config": {"sliding_window": 9}}', folder=tmp_path / "model")
    assert json.loads(found["--hf-overrides.text_config"]) == {
        "llama_4_scaling": scaling,
        "sliding_window": 9,
    }


def test_a_config_file_counts_before_our_defaults_and_after_the_users_flags(flags, tmp_path):
    file = tmp_path / "vllm.yaml"
    file.write_text(
        "gpu_memory_utilization: 0.6\nkv-cache-memory-bytes: 5G\nhf-overrides:\n  rope_theta: 9\n"
    )
    found = flags("--config", str(file), share=0.3)
    assert (found["--gpu-memory-utilization"], found["--kv-cache-memory-bytes"]) == ("0.6", "5G")
    assert (found["--hf-overrides.rope_theta"], found["--config"]) == ("9", str(file))
    assert flags("--gpu-memory-utilization=0.7", "--config", str(file))["--gpu-memory-utilization"] == "0.7"


@pytest.mark.parametrize(
    "args", [("--hf-overrides", "[1]"), ("--gpu-memory-utilization", "most"), ("--config", "missing.yaml")]
)
def test_a_bad_value_names_its_flag(flags, args):
    with pytest.raises(FatalError, match=f"inference.vllm.args: argument {args[0]}"):
        flags(*args)


@pytest.mark.parametrize("router_replay", [False, True])
def test_router_replay_asks_for_the_routed_experts(tiny_model, router_replay):
    tables = {"run": {"dir": "-"}, "model": {"name": "m"}, "trainer": {"router_replay": router_replay}}
    words = serve_arguments(msgspec.convert(tables, Config), 8000, None, tiny_model)
    assert ("--enable-return-routed-experts" in words) == router_replay
