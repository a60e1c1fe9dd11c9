"""The command line and environment of `vllm serve`."""

import argparse
import json
import os
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import msgspec
import yaml

from inference.protocol import EXTENSION_FLAGS, ROUTED_EXPERTS_FLAG
from inference.vllm import memory
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.model_description import read_object, rope_tables, text_config
from paceline._core.process.gpus import SHARE_OF_OWN_GPU, visible_gpus

VERSION = "0.35.0"

_ITEM_BYTES = {"bfloat16": 2, "float32": 4}


def find_vllm(config: Config) -> str | None:
    """The `vllm` command: as configured, or from this Python environment, or the first on PATH."""
    if command := config.inference.vllm.command:
        return shutil.which(command)
    return shutil.which("vllm", path=sysconfig.get_path("scripts")) or shutil.which("vllm")


def serve_dtype(config: Config) -> str:
    if config.model.dtype != "auto":
        return config.model.dtype
    return "bfloat16" if visible_gpus() else "float32"


def serve_arguments(config: Config, port: int, memory_share: float | None, folder: Path) -> list[str]:
    """The user's arguments come last, and so win. `memory_share` is None for a worker with its own GPUs."""
    model, vllm, dtype = config.model, config.inference.vllm, serve_dtype(config)
    given, others = _read_user_arguments(vllm.args)
    settings = {
        "--served-model-name": model.name,
        "--host": config.inference.host,
        "--port": port,
        "--max-model-len": model.max_length,
        "--dtype": dtype,
        "--tensor-parallel-size": vllm.tensor_parallel,
        "--logprobs-mode": "processed_logprobs",
        "--generation-config": "vllm",
        "--scheduling-policy": "priority",
        **EXTENSION_FLAGS,
    }
    # Logits are float32, as the trainer's are. vLLM merges dotted flags, but lets them replace a whole one.
    overrides: dict[str, Any] = {"head_dtype": "float32"} | given.hf_overrides
    _add_query_scaling(overrides, folder)
    for key, value in overrides.items():
        settings[f"--hf-overrides.{key}"] = json.dumps(value)
    share = given.gpu_memory_utilization or memory_share or (SHARE_OF_OWN_GPU if visible_gpus() else None)
    if share:
        settings["--gpu-memory-utilization"] = share
    if given.kv_cache_memory_bytes:
        settings["--kv-cache-memory-bytes"] = given.kv_cache_memory_bytes
    elif share and memory_share and (cache := _cache_bytes(config, folder, dtype, share)):
        settings["--kv-cache-memory-bytes"] = cache
    flags = [str(word) for pair in settings.items() for word in pair]
    switches = ["--enable-scale-out", "--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    switches.append("--language-model-only")  # prompts have no images, so a wrapper's towers would be idle
    if config.trainer.router_replay:
        switches.append(ROUTED_EXPERTS_FLAG)
    return ["serve", str(folder), *flags, *switches, *others]


def _add_query_scaling(overrides: dict[str, Any], folder: Path) -> None:
    """Ministral 3 scales its queries by position. vLLM reads that only under Mistral's own key."""
    config = read_object(folder / "config.json")
    for rope in rope_tables(text_config(config)):
        if beta := rope.get("llama_4_scaling_beta"):
            key = "original_max_position_embeddings"
            table = overrides if text_config(config) is config else overrides.setdefault("text_config", {})
            table.setdefault("llama_4_scaling", {"beta": beta, key: rope[key]})


def _read_user_arguments(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Returns the arguments that ours depend on, parsed, and the rest as they were given."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument(
        "--gpu-memory-utilization", "--gpu_memory_utilization", "--device-memory-utilization", type=float
    )
    parser.add_argument("--hf-overrides", "--hf_overrides", type=_json_object, default={})
    parser.add_argument("--kv-cache-memory-bytes", "--kv_cache_memory_bytes")
    parser.add_argument("--config", type=_flags_in_file)
    try:
        given, others = parser.parse_known_args(arguments)
        if given.config:  # vLLM lets any flag beat the file, so ours must start from what the file says
            path, flags = given.config
            from_file, _ = parser.parse_known_args(flags)
            given, _ = parser.parse_known_args(arguments, from_file)
            others += ["--config", path]
    except argparse.ArgumentError as error:
        raise FatalError(f"inference.vllm.args: {error}") from None
    return given, others


def _flags_in_file(path: str) -> tuple[str, list[str]]:
    try:
        settings = msgspec.convert(yaml.safe_load(Path(path).read_bytes()), dict[str, object])
    except (OSError, yaml.YAMLError, msgspec.ValidationError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error}") from None
    texts = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in settings.items()}
    return path, [f"--{key}={text}" for key, text in texts.items()]


def _json_object(text: str) -> dict[str, object]:
    try:
        return msgspec.json.decode(text, type=dict[str, object])
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(f"must be a JSON object: {error}") from None


def _cache_bytes(config: Config, folder: Path, dtype: str, share: float) -> int | None:
    if not (gpu_bytes := memory.gpu_bytes(visible_gpus())):
        return None
    weight_bytes = memory.parameter_count(folder) * _ITEM_BYTES[dtype]
    return memory.cache_bytes(share * gpu_bytes, weight_bytes / config.inference.vllm.tensor_parallel)


def serve_environment(config: Config, scratch: Path) -> dict[str, str]:
    """vLLM may be in another Python environment, which must get our extension but none of our libraries."""
    for package in ("inference", "paceline"):
        (scratch / package).symlink_to(Path(__file__).parents[2] / package)
    environment = {"VLLM_NO_USAGE_STATS": "1", **os.environ, **config.inference.vllm.env}
    search_path = os.pathsep.join(filter(None, [str(scratch), environment.get("PYTHONPATH")]))
    return environment | {"PYTHONPATH": search_path, "VLLM_SERVER_DEV_MODE": "1"}
