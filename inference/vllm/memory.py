"""How much of its GPUs' memory vLLM may take."""

import logging
import math
import subprocess
from pathlib import Path

from safetensors import safe_open

log = logging.getLogger(__name__)

_WORKING_SHARE = 0.15  # of its own part: for activations, CUDA graphs and a transfer's buffers
_MIN_WORKING_BYTES = 3 << 30
_MIN_CACHE_BYTES = 2 << 30  # below that, our reserve may be what keeps a long sequence from fitting


def cache_bytes(budget_bytes: float, weight_bytes: float) -> int | None:
    """The KV cache that fits in one rank's part of a shared GPU; None if there is little room for one.

    vLLM would size it by how the free memory falls while it starts. That charges it with what a trainer
    takes meanwhile, and fails if the trainer gives any back.
    """
    room = budget_bytes - weight_bytes - max(_MIN_WORKING_BYTES, _WORKING_SHARE * budget_bytes)
    if room >= _MIN_CACHE_BYTES:
        return int(room)
    text = "%.1f GiB of weights leave little room for a cache in this worker's %.1f GiB of a shared GPU"
    log.warning(text, weight_bytes / 2**30, budget_bytes / 2**30)
    return None


def gpu_bytes(gpus: list[str]) -> int | None:
    """The memory of the smallest of these GPUs; None if nvidia-smi does not say."""
    query = ["nvidia-smi", f"--id={','.join(gpus)}", "--query-gpu=memory.total"]
    query.append("--format=csv,noheader,nounits")
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
        return min(map(int, listing.split())) << 20
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        log.warning("vLLM will size its own cache, as the GPU's memory is unknown: %s", error)
        return None


def parameter_count(folder: Path) -> int:
    """Counts a checkpoint's parameters from its files' headers."""
    count = 0
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "numpy") as file:
            count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return count
