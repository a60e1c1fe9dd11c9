"""Linear layers for passes of a few tokens on a CPU, as in decoding.

For a few rows, MKL's plain product is far slower than reading the weight, and often uses one thread.
As a batch of products with thin slices of the weight, it is up to 2.5 times as fast, and uses all threads.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_SLICE_ROWS = 32
_MIN_ROWS = 4  # with fewer, the plain product runs at the speed of memory
_MAX_ROWS = 48
_VECTOR_WIDTH = 16
# The only kind of CPU on which this has been measured.
_IS_FASTER = torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def few_rows_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, by the fastest way for this many rows."""
    # Each call counts here, since the weights stream through the caches and push the interpreter out.
    outputs, inputs = weight.shape
    rows = hidden.numel() // inputs
    if not (_suits(weight) and _MIN_ROWS <= rows <= _MAX_ROWS and outputs % _SLICE_ROWS == 0):
        return linear(hidden, weight, bias)
    count = outputs // _SLICE_ROWS
    slices, flat = weight.view(count, _SLICE_ROWS, inputs), hidden.reshape(rows, inputs)
    if rows < _VECTOR_WIDTH:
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
    return _IS_FASTER and not torch.is_grad_enabled() and weight.is_cpu and weight.dtype == torch.float32
