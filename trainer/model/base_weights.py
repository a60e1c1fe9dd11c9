"""The base model's tensors, one at a time, for a model that starts with none."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline._core.errors import FatalError
from paceline._core.models.loading import load_model, open_checkpoint, weight_tensors


class BaseWeights:
    def __init__(self, folder: Path, empty_model: Any, checks_ties: bool = True) -> None:
        self.folder = folder
        self._files, self.layout = open_checkpoint(folder, empty_model)
        self.carried = self.layout.carried
        for name, first in self.layout.tied_copies.items() if checks_ties else ():
            if not torch.equal(self._files[first].float(), self._files[name].float()):
                raise FatalError(
                    f"the config.json of {folder} ties {name} to {first}, but their values differ; "
                    "set its tie_word_embeddings to false"
                )
        loaded = weight_tensors(load_model(folder, torch.float32)) if self.layout.defaults else {}
        self._defaults = {name: loaded[name] for name in self.layout.defaults}

    def read(self, name: str, like: Tensor) -> Tensor:
        tensor = torch.empty(like.shape, dtype=like.dtype)
        if name in self._defaults:
            return tensor.copy_(self._defaults[name])
        return self.layout.fill(name, tensor, self._files)

    def read_rows(self, name: str, whole: Tensor, rows: range, out: Tensor) -> None:
        """Copies some rows of a live tensor to `out`. It reads no others, if the checkpoint allows."""
        row = whole.shape[1:].numel()
        start, end = rows.start * row, rows.stop * row
        windows = {} if name in self._defaults else self.layout.windows(name)
        parts = {
            part: each.rows_within(start, end) for part, each in windows.items() if each.shape and each.size
        }
        if sum(window.size for _, window in parts.values()) != out.numel():
            out.copy_(self.read(name, whole).reshape(-1)[start:end].view(out.shape))
            return
        for part, (first, window) in parts.items():
            if window.size:
                window.of(out).copy_(self._files[part][first : first + window.shape[0]])
