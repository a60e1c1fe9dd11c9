"""Linear layers for short passes on a CPU, as in decoding.

For a few rows, MKL's plain product is far slower than reading the weight, and gains little from more threads.
As a batch of products with thin slices of the weight, it is up to 2.5 times as fast, and uses all threads.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

_Product = Callable[[Tensor, Tensor], Tensor]
"""Takes [rows, inputs] and a weight. Read in order, its result's values are [rows, outputs]."""

_THIN_SLICE = 32
_CPU = torch.backends.cpu.get_cpu_capability() if torch.backends.mkl.is_available() else ""


def few_rows_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, by the fastest way for this many rows."""
    # Each call counts here, since the weights stream through the caches and push the interpreter out.
    outputs, inputs = weight.shape
    rows = hidden.numel() // inputs
    product = _fastest_product(_CPU, rows, outputs, torch.get_num_threads()) if _suits(weight) else None
    if not product:
        return linear(hidden, weight, bias)
    output = product(hidden.reshape(rows, inputs), weight).contiguous().view(*hidden.shape[:-1], outputs)
    return output if bias is None else output + bias


def speed_up_few_rows(model: nn.Module) -> None:
    """Changes the model's linear layers in place, so that their weights keep their names and ties."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = _FewRowsLinear


class _FewRowsLinear(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return few_rows_linear(hidden, self.weight, self.bias)


def _suits(weight: Tensor) -> bool:
    return not torch.is_grad_enabled() and weight.is_cpu and weight.dtype == torch.float32


@functools.lru_cache(1024)
def _fastest_product(cpu: str, rows: int, outputs: int, threads: int) -> _Product | None:
    """Measured on an Intel Xeon (AVX512) and on an AMD EPYC (AVX2). None stands for the plain product."""
    if outputs % _THIN_SLICE:
        return None
    if cpu == "AVX512" and 4 <= rows <= 48:
        return functools.partial(_as_rows, _THIN_SLICE) if rows < 16 else _as_columns
    if cpu == "AVX2" and threads > 1 and 1 <= rows <= 256:
        # Thick slices are faster, if every thread gets as many.
        thick = (size for size in (96, 64) if outputs % (size * threads) == 0)
        return functools.partial(_as_rows, next(thick, _THIN_SLICE))
    if cpu == "AVX2" and 5 <= rows <= 24 and torch.backends.mkldnn.is_available():
        return _by_onednn
    return None


def _as_rows(slice_size: int, flat: Tensor, weight: Tensor) -> Tensor:
    slices = weight.view(-1, slice_size, weight.shape[1])
    return torch.bmm(flat.expand(slices.shape[0], -1, -1), slices.mT).transpose(0, 1)


def _as_columns(flat: Tensor, weight: Tensor) -> Tensor:
    rows, inputs = flat.shape
    slices = weight.view(-1, _THIN_SLICE, inputs)
    columns = flat.new_zeros(inputs, rows + -rows % 16)  # a partial vector is slow
    columns[:, :rows] = flat.T
    return torch.bmm(slices, columns.expand(slices.shape[0], -1, -1)).permute(2, 0, 1)[:rows]


def _by_onednn(flat: Tensor, weight: Tensor) -> Tensor:
    """The operands change places, so that oneDNN rearranges the few rows and not the weight."""
    rows = flat.shape[0]
    padded = pad(flat, (0, 0, 0, -rows % 8))  # a partial vector is slow
    product: Tensor = torch.ops.mkldnn._linear_pointwise(weight, padded, None, "none", [], "")
    return product.T[:rows]
