"""Tree attention with masks, on any device. A row's tokens are grouped in blocks that waste little work."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from paceline._core.models.trees.attention import KeyValueStore, Run, Scoring, TreeLayout, to_device

MAX_KEYS_PER_TOKEN = 5
"""The most gathered keys that a layer keeps, per token. The backward pass gathers any others again."""

_KEYS_ALWAYS_KEPT = 1 << 15
_MAX_QUERIES = 512
# What one more attention call costs, and gathering one key for it, in query-key pairs.
_CALL_COST = {"cpu": 1 << 12, "cuda": 1 << 20}
_GATHER_COST = 8


def tree_layout(runs: list[Run], device: torch.device, store: KeyValueStore | None = None) -> TreeLayout:
    """The row must hold the runs' tokens in the order given. Runs that share a prefix should be adjacent."""
    return _BlockLayout(runs, device, store)


class _BlockLayout(TreeLayout):
    @functools.cached_property
    def _blocks(self) -> list["_Block"]:
        """Made on first use, since some models have no attention."""
        # All blocks' keys and masks together are quadratic in a sequence's length, so only some are kept.
        # An engine's row is short, however long its sequences are.
        room = max(MAX_KEYS_PER_TOKEN * len(self.positions), _KEYS_ALWAYS_KEPT)
        blocks = []
        for together, key_count in _grouped(_pieces(self.runs), _CALL_COST[self.positions.device.type]):
            room -= key_count
            blocks.append(_Block(together, is_kept=room >= 0 or self.store is not None))
        return blocks

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        is_causal = self.store is None and len(self.runs) == 1 and not scoring.window
        # On a GPU, float32 would get a kernel whose memory is quadratic.
        if is_causal and scoring.is_plain_softmax and not query.is_cuda:
            keys, values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
            return _fused(query, keys, values, None, scoring.scale).transpose(1, 2)
        outputs = []
        for block, own in zip(
            self._blocks, query.split([each.size for each in self._blocks], 2), strict=True
        ):
            if not torch.is_grad_enabled() or (block.is_kept and scoring.is_plain_softmax):
                outputs.append(block.attend(own, keys, values, scoring))
            else:
                outputs.append(checkpoint(block.attend, own, keys, values, scoring, use_reentrant=False))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


class _Block:
    """A stretch of the row whose queries attend in one call."""

    def __init__(self, runs: list[Run], is_kept: bool) -> None:
        self.size = sum(len(run.positions) for run in runs)
        self.is_kept = is_kept
        self._runs = runs
        self._masks: dict[int | None, tuple[Tensor, Tensor]] = {}
        """By window. All layers share their memory."""

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        seen, bias = self._masks.get(scoring.window) or _mask(self._runs, scoring.window, query)
        if self.is_kept:
            self._masks[scoring.window] = seen, bias
        keys, values = (each.index_select(0, seen).transpose(0, 1)[None] for each in (keys, values))
        if not scoring.is_plain_softmax:
            return _unfused(query, keys, values, bias, scoring).transpose(1, 2)
        fused = _fused_on_gpu if query.is_cuda else _fused
        return fused(query, keys, values, bias, scoring.scale).transpose(1, 2)


def shared_length(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _pieces(runs: list[Run]) -> Iterator[Run]:
    for run in runs:
        for start in range(0, len(run.positions), _MAX_QUERIES):
            positions = run.positions[start : start + _MAX_QUERIES]
            yield Run(run.path[: positions[-1] + 1], positions)


def _grouped(runs: Iterable[Run], call_cost: int) -> Iterator[tuple[list[Run], int]]:
    """Each block's runs and count of keys.

    A block scores all its queries against all its keys, so a run joins only while the pairs that the whole
    block wastes cost less than a new call, which would gather the shared keys again.
    """
    together: list[Run] = []
    queries = keys = needed_pairs = 0
    for run in runs:
        own_pairs = len(run.positions) * len(run.path)
        if together:
            shared = shared_length(together[-1].path, run.path)
            joint_queries, joint_keys = queries + len(run.positions), keys + len(run.path) - shared
            wasted_pairs = joint_queries * joint_keys - needed_pairs - own_pairs
            if joint_queries <= _MAX_QUERIES and wasted_pairs <= call_cost + _GATHER_COST * shared:
                together.append(run)
                queries, keys, needed_pairs = joint_queries, joint_keys, needed_pairs + own_pairs
                continue
            yield together, keys
        together, queries, keys, needed_pairs = [run], len(run.positions), len(run.path), own_pairs
    yield together, keys


def _mask(runs: list[Run], window: int | None, like: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the keys that any of the runs' queries sees, and the additive mask over them."""
    starts = [max(0, run.positions[0] - window + 1) if window else 0 for run in runs]
    paths = [run.path[start:] for run, start in zip(runs, starts, strict=True)]
    keys, columns = np.unique(np.concatenate(paths), return_inverse=True)
    key_positions = np.empty(len(keys), dtype=np.int64)
    key_positions[columns] = np.concatenate(
        [np.arange(start, len(run.path)) for run, start in zip(runs, starts, strict=True)]
    )
    on_path = np.zeros((len(runs), len(keys)), dtype=bool)
    on_path[np.repeat(np.arange(len(runs)), [len(path) for path in paths]), columns] = True
    owners = np.repeat(np.arange(len(runs)), [len(run.positions) for run in runs])
    positions = np.concatenate([run.positions for run in runs])

    def tensor(array: NDArray[np.generic]) -> Tensor:
        return to_device(array, like.device)

    of_queries, of_keys = tensor(positions)[:, None], tensor(key_positions)
    visible = tensor(on_path)[tensor(owners)] & (of_keys <= of_queries)
    if window:
        visible &= of_keys > of_queries - window
    return tensor(keys), like.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)


def _fused(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Without a bias it is causal. The CPU's kernel needs values of the size of keys."""
    value_size, size = values.shape[-1], max(keys.shape[-1], values.shape[-1])
    if keys.shape[-1] != value_size:
        query, keys, values = (pad(each, (0, size - each.shape[-1])) for each in (query, keys, values))
        return _fused(query, keys, values, bias, scale)[..., :value_size]
    return scaled_dot_product_attention(
        query, keys, values, bias, is_causal=bias is None, scale=scale, enable_gqa=True
    )


def _fused_on_gpu(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Uses the memory-efficient kernel, which needs a key head for each query head.

    torch's own choice may be cuDNN, which builds a plan for each new shape, and so for each sampled token.
    """
    keys, values = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (keys, values))
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return scaled_dot_product_attention(query, keys, values, bias, is_causal=bias is None, scale=scale)


def _unfused(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scoring: Scoring) -> Tensor:
    """For soft caps and sinks, which no kernel with a mask has. Scores are float32, as in the kernels."""
    heads, length = query.shape[1:3]
    by_key_head = (1, keys.shape[1], -1)
    scaled = query.float().reshape(*by_key_head, query.shape[-1]) * scoring.scale
    scores = (scaled @ keys.float().mT).view(1, heads, length, -1)
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    scores = scores + bias
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(1, heads, 1, 1).expand(-1, -1, length, -1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype)
    return (weights.reshape(*by_key_head, keys.shape[2]) @ values).view(1, heads, length, -1)
