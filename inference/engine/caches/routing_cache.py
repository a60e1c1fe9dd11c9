"""The routing cache: the experts that each cached token was computed with, in the slots of the KV cache."""

import functools
import inspect
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from paceline._core.models.trees.structure import decoder_layers, stacks_to_replay


class RoutingCache:
    """Notes which experts a model's layers are given, and keeps that by slot, on the host."""

    def __init__(self, model: Any, capacity: int) -> None:
        stacks = stacks_to_replay(model)
        self._capacity, self._layer_count = capacity, len(decoder_layers(model))
        self._dtype = np.min_scalar_type(max(stack.num_experts for stack in stacks.values()) - 1)
        self._last_pass: dict[int, Tensor] = {}
        self._experts = np.zeros(0, self._dtype)
        for layer, stack in stacks.items():
            name = list(inspect.signature(stack.forward).parameters)[1]
            stack.register_forward_pre_hook(functools.partial(self._note, layer, name), with_kwargs=True)

    def store(self, slots: ArrayLike) -> None:
        """Keeps the routing of the pass that has just ended. `slots` has one entry for each of its tokens."""
        chosen = torch.stack(list(self._last_pass.values()), dim=1).cpu().numpy()
        if not len(self._experts):  # k comes from the first pass. As in vLLM, dense layers stay 0.
            self._experts = np.zeros((self._capacity, self._layer_count, chosen.shape[-1]), self._dtype)
        self._experts[np.asarray(slots)[:, None], list(self._last_pass)] = chosen
        self._last_pass.clear()

    def read(self, slots: ArrayLike) -> NDArray[Any]:
        """A copy, of [slots, layers, k]."""
        return self._experts[np.asarray(slots, np.int64)]

    def _note(self, layer: int, name: str, stack: nn.Module, args: Any, kwargs: Any) -> None:
        self._last_pass[layer] = (args[1] if len(args) > 1 else kwargs[name]).flatten(0, -2)
