"""Tree attention on a GPU with no mask: each run's queries attend to its path's gathered keys."""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from paceline._core.models.trees.attention import Run, Scoring, TreeLayout, to_device
from paceline._core.models.trees.blocks import MAX_KEYS_PER_TOKEN, tree_layout
from paceline._core.models.trees.survey import AttentionKind

log = logging.getLogger(__name__)

LayOut = Callable[[list[Run], torch.device], TreeLayout]

_TAKES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_LARGEST_HEAD = 256
_LONG_SEQUENCE = 4096
_LENGTH_STEP = 1024  # cuDNN plans anew for each length


class VarlenLayout(TreeLayout):
    def __init__(self, runs: list[Run], device: torch.device, uses_cudnn: bool = False) -> None:
        """Each run's positions must be the last of its path, as packing makes them."""
        super().__init__(runs, device)
        limit = MAX_KEYS_PER_TOKEN * len(self.positions)
        self._sections = [_Section(part, device) for part in _with_keys_up_to(limit, runs)]
        self._is_for_cudnn = uses_cudnn and len(runs) == 1 and len(self.positions) >= _LONG_SEQUENCE
        self._with_masks = functools.cache(lambda: tree_layout(runs, device))

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        size, value_size = keys.shape[-1], values.shape[-1]
        if size > _LARGEST_HEAD or value_size > size or scoring.softcap:
            return self._with_masks().attend(query, keys, values, scoring)
        if value_size < size:  # as in DeepSeek's latent attention
            return self.attend(query, keys, pad(values, (0, size - value_size)), scoring)[..., :value_size]
        if self._is_for_cudnn and not scoring.window and scoring.is_plain_softmax:
            return _causal(query, keys, values, scoring.scale)
        queries = query[0].transpose(0, 1).contiguous()
        if len(self._sections) == 1:
            return self._sections[0].attend(queries, keys, values, scoring)[None]
        parts = zip(self._sections, queries.split([section.size for section in self._sections]), strict=True)
        outputs = [
            checkpoint(section.attend, own, keys, values, scoring, use_reentrant=False)
            for section, own in parts
        ]
        return torch.cat(outputs)[None]


class _Section:
    def __init__(self, runs: list[Run], device: torch.device) -> None:
        self._keys = to_device(np.concatenate([run.path for run in runs]), device)
        lengths = [len(run.positions) for run in runs], [len(run.path) for run in runs]
        self._starts = [to_device(np.cumsum([0, *each]), device, torch.int32) for each in lengths]
        self._longest, self.size = list(map(max, lengths)), sum(lengths[0])

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        keys, values = keys.index_select(0, self._keys), values.index_select(0, self._keys)
        if scoring.sinks is None:
            return self._kernel(queries, keys, values, scoring)
        output, logsumexp = self._kernel(
            queries, keys, values, scoring, return_aux=varlen.AuxRequest(lse=True)
        )
        logsumexp = logsumexp.detach().T
        if torch.is_grad_enabled():
            # The kernel drops the gradient of its logsumexp. The mean score has the same gradient, as long as
            # the weights of that mean are held fixed.
            mean_key = self._kernel(queries.detach(), keys.detach(), keys, scoring)
            mean_score = (queries * mean_key).sum(-1, dtype=torch.float32) * scoring.scale
            logsumexp = logsumexp + (mean_score - mean_score.detach())
        return output * torch.sigmoid(logsumexp - scoring.sinks)[..., None].to(output.dtype)

    def _kernel(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring, **options: Any) -> Any:
        options |= {"scale": scoring.scale, "window_size": (scoring.window - 1 if scoring.window else -1, 0)}
        if _TAKES_GROUPED_HEADS:
            options["enable_gqa"] = True
        else:
            keys, values = (
                each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values)
            )
        kernel: Any = varlen.varlen_attn
        return kernel(queries, keys, values, *self._starts, *self._longest, **options)


def fastest_layout(kinds: Iterable[AttentionKind], device: torch.device, dtype: torch.dtype) -> LayOut:
    """Uses each kernel only if it runs here, for each kind of layer, and agrees with plain attention."""
    fork = [Run(np.arange(24), np.arange(24)), Run(np.r_[:9, 24:31], np.arange(9, 16))]
    chain = [Run(np.arange(_LONG_SEQUENCE + 1), np.arange(_LONG_SEQUENCE + 1))]
    # A window must be short to show in the fork.
    distinct = {dataclasses.replace(kind, window=kind.window and 5) for kind in kinds if not kind.has_softcap}
    if not all(_agrees("varlen", fork, kind, device, dtype) for kind in distinct):
        return tree_layout
    for_cudnn = (kind for kind in distinct if not kind.window and not kind.has_sinks)
    uses_cudnn = all(_agrees("cuDNN", chain, kind, device, dtype) for kind in for_cudnn)
    return functools.partial(VarlenLayout, uses_cudnn=uses_cudnn)


def _agrees(
    kernel: str, runs: list[Run], kind: AttentionKind, device: torch.device, dtype: torch.dtype
) -> bool:
    length, generator = sum(len(run.positions) for run in runs), torch.Generator(device).manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype, requires_grad=True)

    query = drawn(1, kind.heads, length, kind.size)
    keys, values = drawn(length, kind.key_heads, kind.size), drawn(length, kind.key_heads, kind.value_size)
    scoring = Scoring(0.05, kind.window, sinks=drawn(kind.heads) if kind.has_sinks else None)
    inputs = [each for each in (query, keys, values, scoring.sinks) if each is not None]
    try:
        results = []
        for layout in (VarlenLayout(runs, device, uses_cudnn=True), tree_layout(runs, device)):
            output = layout.attend(query, keys, values, scoring)
            results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
        for ours, plain in zip(*results, strict=True):
            if not (ours - plain).float().norm() < 0.05 * plain.float().norm():
                raise ValueError("its results differ from plain attention's")
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        log.warning("attention will be slower, since the %s kernel fails here: %s", kernel, error)
        return False
    return True


def _with_keys_up_to(limit: int, runs: list[Run]) -> Iterator[list[Run]]:
    start = keys = 0
    for index, run in enumerate(runs):
        if keys + len(run.path) > limit:
            yield runs[start:index]
            start, keys = index, 0
        keys += len(run.path)
    yield runs[start:]


def _causal(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    length = len(keys)
    inputs = (query, keys.transpose(0, 1)[None], values.transpose(0, 1)[None])
    query, keys, values = (pad(each, (0, 0, 0, -length % _LENGTH_STEP)) for each in inputs)
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel(backends, set_priority=True):
        output = scaled_dot_product_attention(
            query, keys, values, is_causal=True, scale=scale, enable_gqa=True
        )
    return output[:, :, :length].transpose(1, 2)
