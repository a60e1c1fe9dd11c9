"""The command line and environment of `vllm serve`."""

import os
import shutil
import sysconfig
from pathlib import Path

from inference.protocol import EXTENSION_FLAGS
from paceline.config.schema import Config
from paceline.hub import model_folder
from paceline.process.gpus import visible_gpus

VERSION = "0.35.0"


def find_vllm(config: Config) -> str | None:
    """By default the one in this Python environment, or else the first on PATH."""
    if command := config.inference.vllm.command:
        return shutil.which(command)
    return shutil.which("vllm", path=sysconfig.get_path("scripts")) or shutil.which("vllm")


def serve_arguments(config: Config, port: int, memory_share: float | None) -> list[str]:
    """The user's come last, and so win."""
    model, vllm = config.model, config.inference.vllm
    dtype = model.dtype if model.dtype != "auto" else "bfloat16" if visible_gpus() else "float32"
    settings = {
        "--served-model-name": model.name,
        "--host": config.inference.host,
        "--port": port,
        "--max-model-len": model.max_length,
        "--dtype": dtype,
        "--tensor-parallel-size": vllm.tensor_parallel,
        "--logprobs-mode": "processed_logprobs",
        "--generation-config": "vllm",
        **EXTENSION_FLAGS,
        **({"--gpu-memory-utilization": memory_share} if memory_share else {}),
    }
    flags = [str(word) for pair in settings.items() for word in pair]
    switches = ["--enable-scale-out", "--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    return ["serve", str(model_folder(model.name)), *flags, *switches, *vllm.args]


def serve_environment(config: Config, scratch: Path) -> dict[str, str]:
    """vLLM may be in another Python environment, which must get our extension but none of our libraries."""
    for package in ("inference", "paceline"):
        (scratch / package).symlink_to(Path(__file__).parents[2] / package)
    environment = {"VLLM_NO_USAGE_STATS": "1", **os.environ, **config.inference.vllm.env}
    search_path = os.pathsep.join(filter(None, [str(scratch), environment.get("PYTHONPATH")]))
    return environment | {"PYTHONPATH": search_path, "VLLM_SERVER_DEV_MODE": "1"}
