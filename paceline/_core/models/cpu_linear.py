"""Float32 linear layers on a CPU, where torch's plain product, which is MKL's, is slow in two cases.

For a few rows, as in decoding, it is far slower than reading the weight, and gains little from more threads.
As a batch of products with thin slices of the weight, it is up to 2.5 times as fast, and uses all threads.

On an AMD CPU with AVX512, it has half of oneDNN's speed for any number of rows.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from paceline._core.models import onednn

_Product = Callable[[Tensor, Tensor], Tensor]
"""Takes [rows, inputs] and a weight. Read in order, its result's values are [rows, outputs]."""

_THIN_SLICE = 32
_MIN_ONEDNN_WEIGHTS = 1 << 16  # below this, making a kernel takes longer than it saves


def _cpu_kind() -> str:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return ""
    vectors = torch.backends.cpu.get_cpu_capability()
    is_amd = torch.cpu.get_capabilities()["cpu_name"].startswith("AMD")
    return "AMD AVX512" if is_amd and vectors == "AVX512" else vectors


_CPU = _cpu_kind()
if _CPU == "AMD AVX512":
    onednn.keep_few_kernels()


def cpu_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, by the fastest way for this CPU and this many rows."""
    # Each call counts here, since the weights stream through the caches and push the interpreter out.
    if not _suits(weight):
        return linear(hidden, weight, bias)
    outputs, inputs = weight.shape
    rows = hidden.numel() // inputs
    product = _fastest_product(_CPU, rows, inputs, outputs, torch.get_num_threads(), torch.is_grad_enabled())
    if not product:
        return linear(hidden, weight, bias)
    output = product(hidden.reshape(rows, inputs), weight).contiguous().view(*hidden.shape[:-1], outputs)
    return output if bias is None else output + bias


def speed_up_linear_layers(model: nn.Module) -> None:
    """Changes the model's linear layers in place, so that their weights keep their names and ties."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = _CpuLinear


class _CpuLinear(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return cpu_linear(hidden, self.weight, self.bias)


def _suits(weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    # Not fake tensors, since a plan must not depend on the machine that makes it.
    return type(weight) in (nn.Parameter, Tensor) and weight.is_cpu and weight.dtype == torch.float32


@functools.lru_cache(1024)
def _fastest_product(
    cpu: str, rows: int, inputs: int, outputs: int, threads: int, with_gradients: bool
) -> _Product | None:
    """Measured on an Intel Xeon (AVX512) and on two AMD EPYCs. None stands for the plain product."""
    if cpu == "AMD AVX512" and rows and inputs * outputs >= _MIN_ONEDNN_WEIGHTS:
        return onednn.ProductWithGradients.apply if with_gradients else onednn.product
    if with_gradients or outputs % _THIN_SLICE:
        return None
    if cpu == "AVX512" and 4 <= rows <= 48:
        return functools.partial(_as_rows, _THIN_SLICE) if rows < 16 else _as_columns
    if cpu == "AVX2" and threads > 1 and 1 <= rows <= 256:
        # Thick slices are faster, if every thread gets as many.
        thick = (size for size in (96, 64) if outputs % (size * threads) == 0)
        return functools.partial(_as_rows, next(thick, _THIN_SLICE))
    if cpu == "AVX2" and 5 <= rows <= 24:
        return _swapped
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


def _swapped(flat: Tensor, weight: Tensor) -> Tensor:
    """The operands change places, so that oneDNN rearranges the few rows and not the weight."""
    rows = flat.shape[0]
    padded = pad(flat, (0, 0, 0, -rows % 8))  # a partial vector is slow
    return onednn.product(weight, padded).T[:rows]
