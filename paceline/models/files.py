"""Reads a folder of safetensors."""

import json
from pathlib import Path

from safetensors import safe_open
from torch import Tensor


def mapped_tensors(folder: Path) -> dict[str, Tensor]:
    """Backed by the page cache, so they cost no memory of our own."""
    index = folder / "model.safetensors.index.json"
    names = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
    tensors: dict[str, Tensor] = {}
    for file_name in sorted(set(names)):
        with safe_open(folder / file_name, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return tensors
