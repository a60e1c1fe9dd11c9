"""Each layout's attention, against the formula."""

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from paceline._core.models.trees import blocks
from paceline._core.models.trees.attention import Run, Scoring
from paceline._core.models.trees.survey import AttentionKind
from tests.support.kernels import scripted_varlen
from tests.support.samples import random_samples
from trainer.model import varlen
from trainer.packing import pack

CPU = torch.device("cpu")
KINDS = {
    "plain": AttentionKind(4, 2, 8, 8),
    "window": AttentionKind(4, 2, 8, 8, window=5),
    "sinks": AttentionKind(4, 2, 8, 8, has_sinks=True),
    "sinks and window": AttentionKind(4, 2, 8, 8, window=5, has_sinks=True),
    "soft cap": AttentionKind(4, 2, 8, 8, has_softcap=True),
    "short values": AttentionKind(4, 4, 24, 16),
    "long values": AttentionKind(4, 2, 16, 24),
    "large heads": AttentionKind(2, 1, 512, 512),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that short rows are split and recomputed as long ones are."""
    monkeypatch.setattr(blocks, "_MAX_QUERIES", 16)
    monkeypatch.setattr(blocks, "_KEYS_ALWAYS_KEPT", 0)
    monkeypatch.setattr(varlen.varlen, "varlen_attn", scripted_varlen)
    for module in (blocks, varlen):
        monkeypatch.setattr(module, "MAX_KEYS_PER_TOKEN", 1)


def random_inputs(kind, length):
    torch.manual_seed(0)
    shapes = [(1, kind.heads, length, kind.size)]
    shapes += [(length, kind.key_heads, size) for size in (kind.size, kind.value_size)]
    sinks = torch.randn(kind.heads, requires_grad=True) if kind.has_sinks else None
    scoring = Scoring(kind.size**-0.5, kind.window, 1.5 if kind.has_softcap else None, sinks)
    return *(torch.randn(shape, requires_grad=True) for shape in shapes), scoring


def by_the_formula(runs, query, keys, values, scoring):
    heads, length = query.shape[1:3]
    visible = torch.zeros(length, length, dtype=torch.bool)
    for run in runs:
        for position in run.positions:
            visible[run.path[position], run.path[: position + 1][-(scoring.window or length) :]] = True
    keys, values = (each.repeat_interleave(heads // each.shape[1], 1) for each in (keys, values))
    scores = torch.einsum("hqd,khd->hqk", query[0], keys) * scoring.scale
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    weights = scores.exp() * visible
    total = weights.sum(-1, keepdim=True)
    if scoring.sinks is not None:
        total = total + scoring.sinks.exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / total, values)[None]


@pytest.mark.parametrize("count", [1, 8], ids=["sequence", "tree"])
@pytest.mark.parametrize("lay_out", [blocks.tree_layout, varlen.VarlenLayout])
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients_are_the_formulas(kind, lay_out, count):
    packed = pack(random_samples(0, count=count), CPU)
    *tensors, scoring = inputs = random_inputs(KINDS[kind], len(packed.token_ids))
    tensors += [] if scoring.sinks is None else [scoring.sinks]
    ours, expected = (
        [output, *torch.autograd.grad(output.sin().sum(), tensors)]
        for output in (lay_out(packed.runs, CPU).attend(*inputs), by_the_formula(packed.runs, *inputs))
    )
    torch.testing.assert_close(ours, expected, atol=5e-5, rtol=1e-4)


def test_a_kernel_whose_logsumexp_is_wrong_is_left_out_for_sinks(monkeypatch, caplog):
    def in_base_two(*args, **options):
        result = scripted_varlen(*args, **options)
        return (result[0], result[1] / np.log(2)) if options.get("return_aux") else result

    kinds = [KINDS["sinks and window"]]
    assert varlen.fastest_layout(kinds, CPU, torch.float32) is not varlen.tree_layout
    monkeypatch.setattr(varlen.varlen, "varlen_attn", in_base_two)
    assert varlen.fastest_layout(kinds, CPU, torch.float32) is varlen.tree_layout
    assert "its results differ" in caplog.text


class PeakBytes(TorchDispatchMode):
    """The most memory that tensors made in here hold at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()}
        for each in filter(torch.is_tensor, tree_leaves(result)):
            self._sizes[StorageWeakRef(each.untyped_storage())] = each.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


@pytest.mark.parametrize("kind", ["plain", "window", "sinks", "soft cap", "short values"])
def test_the_memory_of_both_passes_is_linear_in_tokens(kind):
    def peak_bytes(length):
        runs = [Run(np.arange(length), np.arange(length)), Run(np.r_[:3, length], np.array([3]))]
        inputs = random_inputs(KINDS[kind], length + 1)
        with PeakBytes() as memory:
            blocks.tree_layout(runs, CPU).attend(*inputs).sum().backward()
        return memory.peak

    assert peak_bytes(512) < 4.4 * peak_bytes(128)


def block_sizes(runs):
    return [len(together) for together, _ in blocks._grouped(runs, call_cost=1 << 12)]


def decoding(count, shared, own):
    paths = (np.r_[:shared, shared + own * index : shared + own * (index + 1)] for index in range(count))
    return [Run(path, np.array([shared + own - 1])) for path in paths]


def test_sequences_attend_together_while_that_wastes_less_than_a_call_costs(monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_QUERIES", 512)
    assert block_sizes(decoding(130, shared=0, own=25)) == [13] * 10
    assert block_sizes(decoding(8, shared=0, own=5000)) == [1] * 8
    assert block_sizes(decoding(8, shared=30_000, own=1000)) == [8]
