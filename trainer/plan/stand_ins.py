"""What a dry run uses in place of other ranks, of a GPU, and of code that needs values."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from trainer.hardware import Gpu
from trainer.parallel.experts import Dispatcher
from trainer.ranks import Ranks

UNEVEN_ROUTING = 1.5
"""The rows that the busiest rank's experts get, over the mean."""

_CHUNK = 64


class PretendRanks(Ranks):
    """The first of `count` ranks. Its collectives do nothing, and its tensors are on the CPU."""

    def __init__(self, count: int, gpu: Gpu | None, share: float) -> None:
        self.device, self.rank, self.count = torch.device("cpu"), 0, count
        self._gpu, self._share = gpu, share
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)

    @property
    def has_gpu(self) -> bool:
        return self._gpu is not None

    @property
    def memory_bytes(self) -> int:
        return int(self._gpu.memory_bytes * self._share) if self._gpu else super().memory_bytes

    def least(self, value: int) -> int:
        return value

    def barrier(self) -> None:
        pass


class NoWeights:
    """In place of a checkpoint."""

    layout, carried = None, ()


class UnevenDispatcher(Dispatcher):
    """In place of the router's choices."""

    def _sizes(self, wanted: Tensor, asked: Tensor, total: int) -> list[list[int]]:
        sent = [len(range(rank, total, self._ranks)) for rank in range(self._ranks)]
        return [sent, [int(UNEVEN_ROUTING * each) for each in sent]]


def use_delta_rule_kernel(mixers: list[nn.Module]) -> None:
    """In place of transformers' reference, a Python loop that takes other memory than a GPU's kernel."""
    for code in {inspect.getmodule(type(each)) for each in mixers}:
        if hasattr(code, "torch_chunk_gated_delta_rule"):
            vars(code)["torch_chunk_gated_delta_rule"] = _delta_rule
            for mixer in mixers:
                if "chunk_gated_delta_rule" in vars(mixer):  # older versions keep it on the module
                    vars(mixer)["chunk_gated_delta_rule"] = _delta_rule


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    output = _DeltaRule.apply(query, key, value, g, beta)
    state = value.new_empty(len(value), value.shape[2], key.shape[3], value.shape[3], dtype=torch.float32)
    return output, state if options.get("output_final_state") else None


class _DeltaRule(torch.autograd.Function):
    """Makes tensors of the sizes that flash-linear-attention's chunked kernel does."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        within_chunks = value.new_empty(*value.shape[:3], _CHUNK)
        ctx.save_for_backward(torch.empty_like(query), torch.empty_like(key), value, g, beta, within_chunks)
        _held = _working_tensors(key, value)
        return torch.empty_like(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        *inputs, _ = ctx.saved_tensors
        _held = [_working_tensors(inputs[1], inputs[2]) for _ in ("values", "gradients")]
        return tuple(map(torch.empty_like, inputs))


def _working_tensors(key: Tensor, value: Tensor) -> list[Tensor]:
    batch, length, heads, size = value.shape
    states = value.new_empty(batch, -(-length // _CHUNK), heads, key.shape[3], size)
    return [states, torch.empty_like(key), torch.empty_like(value), torch.empty_like(value)]
