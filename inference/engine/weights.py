"""Replaces a live model's weights with those in a folder of safetensors."""

from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import safe_open

from paceline.models.loading import load_model, weight_tensors


def reload_weights(model: torch.nn.Module, folder: Path) -> None:
    """Leaves the model as it was unless the folder has every tensor in the right shape."""
    targets = weight_tensors(model)
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in sorted(folder.glob("*.safetensors"))]
        if not files:
            raise ValueError(f"{folder} has no *.safetensors files")
        sources = {name: file.get_tensor(name) for file in files for name in file.keys()}  # noqa: SIM118
        if not sources.keys() >= targets.keys():  # a hub checkpoint may use names that transformers converts
            sources = weight_tensors(load_model(folder, next(model.parameters()).dtype))
        for name, target in targets.items():
            if name not in sources or sources[name].shape != target.shape:
                raise ValueError(f"{folder} has no tensor {name} of shape {list(target.shape)}")
        for name, target in targets.items():
            target.copy_(sources[name])
