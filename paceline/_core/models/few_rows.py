"""Linear layers for passes of a few tokens on a CPU, as in decoding.

For a few rows, MKL's plain product is far slower than reading the weight, and often uses one thread.
As a batch of products with thin slices of the weight, it is up to 2.5 times as fast, and uses all threads.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_SLICE_ROWS = 32
_VECTOR_WIDTH = 16


class _Rows(NamedTuple):
    """The counts of rows for which each form of the sliced product is the fastest way."""

    as_rows: range = range(0)
    as_columns: range = range(0)


# Measured on an Intel Xeon and on an AMD EPYC. Other kinds of CPU keep the plain product.
_BY_CPU = {"AVX512": _Rows(range(4, 16), range(16, 49)), "AVX2": _Rows(range(1, 49))}
_CPU = torch.backends.cpu.get_cpu_capability() if torch.backends.mkl.is_available() else ""
_SLICED = _BY_CPU.get(_CPU, _Rows())


def few_rows_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, by the fastest way for this many rows."""
    # Each call counts here, since the weights stream through the caches and push the interpreter out.
    outputs, inputs = weight.shape
    rows = hidden.numel() // inputs
    if not (_suits(weight) and _are_few(rows) and outputs % _SLICE_ROWS == 0):
        return linear(hidden, weight, bias)
    count = outputs // _SLICE_ROWS
    slices, flat = weight.view(count, _SLICE_ROWS, inputs), hidden.reshape(rows, inputs)
    if rows in _SLICED.as_rows:
        product = torch.bmm(flat.expand(count, -1, -1), slices.mT).transpose(0, 1)
    else:
        columns = flat.new_zeros(inputs, rows + -rows % _VECTOR_WIDTH)  # a partial vector is slow
        columns[:, :rows] = flat.T
        product = torch.bmm(slices, columns.expand(count, -1, -1)).permute(2, 0, 1)[:rows]
    output = product.contiguous().view(*hidden.shape[:-1], outputs)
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


def _are_few(rows: int) -> bool:
    return rows in _SLICED.as_rows or rows in _SLICED.as_columns
