"""The base model's tensors, one at a time, for a model that starts with none."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.models.files import mapped_tensors
from paceline.models.hub_layout import HubLayout
from paceline.models.loading import load_model, weight_tensors

log = logging.getLogger(__name__)


class Source:
    def __init__(self, folder: Path, empty_model: Any) -> None:
        self.layout = HubLayout(empty_model)
        self._files, self._loaded = mapped_tensors(folder), {}
        expected = {
            part: view.shape
            for name, tensor in weight_tensors(empty_model).items()
            for part, view in self.layout.views(name, tensor).items()
        }
        if any(
            part not in self._files or self._files[part].shape != shape for part, shape in expected.items()
        ):
            log.info("only transformers knows this checkpoint's names, so each rank loads all of it")
            model = load_model(folder, torch.float32)
            self.layout, self._loaded = HubLayout(model), weight_tensors(model)

    def read(self, name: str, like: Tensor) -> Tensor:
        tensor = torch.empty(like.shape, dtype=like.dtype)
        if self._loaded:
            return tensor.copy_(self._loaded[name])
        for part, view in self.layout.views(name, tensor).items():
            view.copy_(self._files[part])
        return tensor
