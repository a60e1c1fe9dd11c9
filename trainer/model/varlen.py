"""Tree attention on a GPU with no mask: each run's queries attend to its path's gathered keys."""

import inspect
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from paceline.models.attention import TreeLayout
from paceline.models.blocks import Run, tree_layout

log = logging.getLogger(__name__)

_TAKES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_MOST_KEYS_KEPT_PER_TOKEN = 8
_LONG_SEQUENCE = 4096
_LENGTH_STEP = 1024  # cuDNN plans anew for each length


class VarlenLayout(TreeLayout):
    def __init__(self, runs: list[Run], device: torch.device) -> None:
        """Each run's positions must be the last of its path, as packing makes them."""
        super().__init__(torch.from_numpy(np.concatenate([run.positions for run in runs])).to(device), [])
        self._keys = torch.from_numpy(np.concatenate([run.path for run in runs])).to(device)
        lengths = [len(run.positions) for run in runs], [len(run.path) for run in runs]
        self._starts = [
            torch.tensor(np.cumsum([0, *each]), dtype=torch.int32, device=device) for each in lengths
        ]
        self._longest = list(map(max, lengths))
        self._is_one_sequence = len(runs) == 1

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if self._is_one_sequence and len(keys) >= _LONG_SEQUENCE and not window:
            return _causal(query, keys, values, scale)
        if len(self._keys) > _MOST_KEYS_KEPT_PER_TOKEN * len(keys) and torch.is_grad_enabled():
            return checkpoint(self._over_paths, query, keys, values, scale, window, use_reentrant=False)
        return self._over_paths(query, keys, values, scale, window)

    def _over_paths(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        queries = query[0].transpose(0, 1).contiguous()
        if len(self._keys) > len(keys):
            keys, values = keys.index_select(0, self._keys), values.index_select(0, self._keys)
        options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
        if _TAKES_GROUPED_HEADS:
            options["enable_gqa"] = True
        else:
            keys, values = (
                each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values)
            )
        attend: Any = varlen.varlen_attn
        return attend(
            queries, keys.contiguous(), values.contiguous(), *self._starts, *self._longest, **options
        )[None]


def _causal(query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    length = len(keys)
    inputs = (query, keys.transpose(0, 1)[None], values.transpose(0, 1)[None])
    query, keys, values = (pad(each, (0, 0, 0, -length % _LENGTH_STEP)) for each in inputs)
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel(backends, set_priority=True):
        output = scaled_dot_product_attention(
            query, keys, values, is_causal=True, scale=scale, enable_gqa=True
        )
    return output[:, :, :length].transpose(1, 2)


def varlen_works(config: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels run here, for this model's heads, and agree with masked attention."""
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    fork = [Run(np.arange(24), np.arange(24)), Run(np.r_[:9, 24:31], np.arange(9, 16))]
    chain = [Run(np.arange(_LONG_SEQUENCE + 1), np.arange(_LONG_SEQUENCE + 1))]
    generator = torch.Generator(device).manual_seed(0)
    try:
        for runs, window in ((fork, None), (fork, 5), (chain, None)):
            length = sum(len(run.positions) for run in runs)
            of_keys = (length, getattr(config, "num_key_value_heads", None) or heads, size)
            inputs = [
                torch.randn(shape, generator=generator, device=device, dtype=dtype, requires_grad=True)
                for shape in ((1, heads, length, size), of_keys, of_keys)
            ]
            results = []
            for layout in (VarlenLayout(runs, device), tree_layout(runs, device)):
                output = layout.attend(inputs[0], inputs[1], inputs[2], 0.05, window)
                results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
            for ours, masked in zip(*results, strict=True):
                if not (ours - masked).float().norm() < 0.05 * masked.float().norm():
                    raise ValueError("its results differ from masked attention's")
    except (RuntimeError, ValueError, TypeError) as error:
        log.warning("using masked attention, which is slower, since the varlen kernel fails here: %s", error)
        return False
    return True
