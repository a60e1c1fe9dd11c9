"""LoRA, in peft's format. Workers hold the merged weights, so that their engines need know nothing of it."""

import json
import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline._core.config.schema import LoraConfig
from paceline._core.errors import FatalError
from paceline._core.models.checkpoint.adapters import WRAPPED, Adapter, Update, is_transposed
from paceline._core.seeds import derive_seed
from trainer.model.base_weights import BaseWeights
from trainer.model.lora_layers import Adapted, MergingExperts, wrap
from trainer.model.lora_targets import target_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EarlierAdapter:
    """An adapter whose targets and tensor names a run keeps: its own so far, or the one it starts from."""

    weights_file: Path
    config_file: Path
    base: Path | None = None
    """For the one that it starts from, the model without it."""


class Lora:
    """A model's adapters. Making this adds them, and freezes all else."""

    def __init__(
        self, model: Any, weights: BaseWeights, config: LoraConfig, seed: int, earlier: EarlierAdapter | None
    ) -> None:
        self._config, self._seed, self.base_weights = config, seed, weights
        adapter = Adapter(earlier.weights_file, earlier.config_file, model) if earlier else None
        self._start = adapter if earlier and earlier.base else None
        self._earlier_config = adapter.config if adapter else None
        self.fixed: dict[str, Tensor] = {}
        """The factors of a starting adapter that are not trained, under the names that peft saves."""
        if earlier and earlier.base:  # the rest of the model has the adapter's other updates merged in
            self.base_weights = BaseWeights(earlier.base, model)
        updates = self._earlier_updates(model, adapter) if adapter else self._new_updates(model)
        model.requires_grad_(False)
        self._layers = {weight: wrap(model, weight, update) for weight, update in updates.items()}
        self._paths = {layer: name for name, layer in model.named_modules() if isinstance(layer, Adapted)}
        self._layer_at = {name: layer for layer, name in self._paths.items()}

    @property
    def is_new(self) -> bool:
        return self._earlier_config is None

    @property
    def base_folder(self) -> Path:
        """The model that the adapter is added to."""
        return self.base_weights.folder

    @property
    def merges_in_passes(self) -> bool:
        return any(isinstance(layer, MergingExperts) for layer in self._layers.values())

    def adapts(self, weight: str) -> bool:
        return weight in self._layers

    def initial_value(self, name: str, shape: torch.Size) -> Tensor:
        """An adapter's tensor: the starting adapter's, or as peft would draw it, but alike on every rank."""
        path, _, factor = name.rpartition(".lora_")
        update, is_up = self._layer_at[path].update, factor.startswith("B")
        if self._start:
            return self._start.factors(update)[is_up].to(torch.float32, copy=True)
        if is_up:
            return torch.zeros(shape)
        bound = 1 / math.sqrt(shape[1])
        generator = torch.Generator().manual_seed(derive_seed(self._seed, f"{update.key}.lora_{factor}"))
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    def drop_idle(self) -> None:
        """Switches off the adapters that a trial pass gave no gradient, such as a sparse indexer's."""
        idle = [weight for weight, layer in self._layers.items() if layer.factors[1].grad is None]
        for weight in idle:
            self._layers.pop(weight).switch_off()
        if not self._layers:
            raise FatalError("trainer.lora.targets: none of these layers gets a gradient")
        if idle:
            log.info("%d weights, such as %s, get no gradient and so no adapter", len(idle), idle[0])

    def is_stack(self, weight: str) -> bool:
        return self._layers[weight].is_stack

    def factor_names(self) -> Iterator[tuple[str, Update, list[str]]]:
        """Each adapted weight, with its update and the live names of its two factors."""
        for weight, layer in self._layers.items():
            yield weight, layer.update, [f"{self._paths[layer]}.lora_{each}.default.weight" for each in "AB"]

    def merged(self, name: str, live: Tensor, adapter: dict[str, Tensor]) -> Tensor:
        """A weight with its adapter merged in. It starts from the checkpoint, since `live` may be rounded."""
        update, blank = self._layers[name].update, torch.empty(live.shape, device="meta")
        down, up = (adapter[each] for each in update.names)
        return update.added_to(self.base_weights.read(name, blank), down, up)

    def description(self, base_model: str) -> bytes:
        """The adapter_config.json. Full names, since peft takes a bare `up_proj` for the experts' too."""
        if self._earlier_config:
            return json.dumps(self._earlier_config, indent=2).encode()
        stacks = [weight for weight, layer in self._layers.items() if layer.is_stack]
        linear = {weight: layer for weight, layer in self._layers.items() if weight not in stacks}
        fields = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "inference_mode": True,
            "r": self._config.rank,
            "lora_alpha": self._config.alpha or self._config.rank,
            "fan_in_fan_out": any(layer.update.is_transposed for layer in linear.values()),
            "target_modules": [weight.removesuffix(".weight") for weight in linear],
            "target_parameters": stacks or None,
        }
        return json.dumps(fields, indent=2).encode()

    def _new_updates(self, model: Any) -> dict[str, Update]:
        rank, weights = self._config.rank, target_weights(model, self._config.targets)
        scale, updates = (self._config.alpha or rank) / rank, {}
        to_come = Counter(weight.rpartition(".")[0] for weight in weights)
        for weight in weights:
            owner = weight.rpartition(".")[0]
            to_come[owner] -= 1
            key = owner + WRAPPED * to_come[owner]  # a module's later wrappers enclose this one
            updates[weight] = Update(key, weight, rank, scale, is_transposed(model.get_submodule(owner)))
        return updates

    def _earlier_updates(self, model: Any, adapter: Adapter) -> dict[str, Update]:
        updates = {update.weight: update for update in adapter.updates}
        # A run's own targets stand, even those that a new run would not get.
        wanted = list(dict(model.named_parameters()))
        if self._start:  # no trial pass follows, so a layer that might be bypassed stays merged
            safe = set(target_weights(model, ()))
            wanted = [weight for weight in target_weights(model, self._config.targets) if weight in safe]
        trained = {weight: updates[weight] for weight in wanted if weight in updates}
        if not trained:
            raise FatalError("trainer.lora: the adapter of model.name has none of the layers to train")
        if fixed := [update for update in adapter.updates if update.weight not in trained]:
            log.info("the adapter stays as it is for %d weights, such as %s", len(fixed), fixed[0].key)
            # Copies, since the run's old versions are deleted.
            self.fixed = {name: adapter.tensors[name].clone() for update in fixed for name in update.names}
        return trained


def base_name(name: str) -> str | None:
    """What the tensor is called in the model without adapters; None for an adapter's own."""
    return None if ".lora_" in name else name.replace(WRAPPED, "")
