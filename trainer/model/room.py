"""How many tokens fit in a pass, by a rough count. `paceline plan` gives the exact figure for the result."""

from typing import Any

import numpy as np
import torch
from torch import nn

from paceline._core.config.schema import Config
from paceline._core.models.loading import attention_shape, widest_layer
from paceline._core.models.trees.blocks import MAX_KEYS_PER_TOKEN
from paceline._core.models.trees.mixers import Mixers
from paceline._core.models.trees.structure import decoder_layers
from trainer.packing import Budget
from trainer.parallel.layout import local
from trainer.ranks import Ranks

_SHARE_FOR_ACTIVATIONS = 0.33
_USABLE_SHARE = {True: 0.85, False: 0.25}  # of a GPU's memory, and of a machine's
_LEAST_TOKENS = {True: 8192, False: 2048}
_MOST_TOKENS = 65_536  # by then a rank's arithmetic hides the gathers
_BYTES_PER_GATHERED_WEIGHT = 12  # two layers' weights, a buffer, and the gradients before they are reduced
_HEAD_BYTES = 2 << 30
_BYTES_PER_LOGIT = 12


class Room:
    """The memory that a sharded model's training state leaves on a rank."""

    def __init__(
        self,
        model: Any,
        run: Config,
        ranks: Ranks,
        dtype: torch.dtype,
        mixers: Mixers | None,
        has_plain_head: bool,
    ) -> None:
        config, layers = run.trainer, decoder_layers(model)
        self._config, self._ranks, self._longest = config, ranks, run.model.max_length
        # Weights alone, or with gradient and two moments.
        state = sum(local(each).nbytes * (4 if each.requires_grad else 1) for each in model.parameters())
        if config.loss.kl:
            state += sum(local(each).numel() for each in model.parameters()) * dtype.itemsize
        self._state_bytes = 0 if config.cpu_offload else state
        in_layers = [self._gathered_weights(each) for each in layers]
        outside = self._gathered_weights(model) - sum(in_layers)
        gathered = max(in_layers, default=0) + outside // 2  # the embedding and the head are gathered once
        self._fixed_bytes = gathered * _BYTES_PER_GATHERED_WEIGHT + _HEAD_BYTES
        shape = widest_layer(model)
        layer_bytes, input_bytes = (
            _values_per_token(shape) * dtype.itemsize,
            shape.hidden_size * dtype.itemsize,
        )
        # Under context parallelism, each rank runs a mixer on the whole row.
        mixer_bytes = mixers.kept_bytes * config.context_parallel if mixers else 0
        logits = 0 if has_plain_head else shape.vocab_size * _BYTES_PER_LOGIT
        self._kept_per_token = shape.num_hidden_layers * layer_bytes + mixer_bytes + logits
        one_layer = layer_bytes + (mixer_bytes // len(mixers.modules) if mixers and mixer_bytes else 0)
        inputs = 0 if config.offload_activations else shape.num_hidden_layers * input_bytes
        margin = 2 if config.expert_parallel > 1 else 1.25  # for gradients, and for uneven routing
        self._recomputed_per_token = max(margin * one_layer, logits) + inputs

    def kept_tokens(self) -> int:
        """A rank's longest pass that need not recompute its activations. Every rank must call this.

        Recomputing repeats a layer's exchanges, so all ranks must decide alike.
        """
        free = self._ranks.memory_bytes - self._state_bytes
        return self._ranks.least(int(_SHARE_FOR_ACTIVATIONS * free / self._kept_per_token))

    def budget(self) -> Budget:
        """Every rank must call this."""
        config, on_gpu, context = self._config, self._ranks.has_gpu, self._config.context_parallel
        if config.micro_batch_tokens:
            return Budget(config.micro_batch_tokens, config.micro_batch_tokens)
        free = _USABLE_SHARE[on_gpu] * self._ranks.memory_bytes - self._state_bytes - self._fixed_bytes
        per_token = self._kept_per_token if config.recompute is False else self._recomputed_per_token
        fitting = max(_LEAST_TOKENS[False], self._ranks.least(int(free / per_token)))
        preferred = _LEAST_TOKENS[on_gpu]
        if on_gpu and self._ranks.count > config.replicas:  # every pass gathers all the weights
            preferred = fitting
        elif on_gpu:
            preferred = max(preferred, self.kept_tokens())
        # Twice the longest sample leaves room for the replies to any prompt.
        capacity = min(fitting * context, max(_MOST_TOKENS * context, 2 * self._longest))
        return Budget(min(preferred, fitting, _MOST_TOKENS) * context, capacity)

    def _gathered_weights(self, module: nn.Module) -> int:
        parts = self._config.expert_parallel
        return sum(each.numel() // (parts if each.ndim == 3 else 1) for each in module.parameters())


def _values_per_token(config: Any) -> int:
    """What one layer keeps for the backward pass."""

    def largest(key: str) -> int:
        return int(np.max(getattr(config, key, None) or 0))  # some configs list a size for each layer

    hidden = config.hidden_size
    inner = largest("intermediate_size") or 4 * hidden
    if experts := largest("num_experts_per_tok"):
        inner = experts * ((largest("moe_intermediate_size") or inner) + hidden)
    _, key_heads, head_size = attention_shape(config)
    return 20 * hidden + 4 * inner + 2 * MAX_KEYS_PER_TOKEN * max(key_heads, 1) * head_size
