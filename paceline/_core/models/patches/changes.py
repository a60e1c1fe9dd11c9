"""The changed values of a tensor, packed.

A change is a value's position and the difference of its bits, read as an unsigned integer. Most differences
are 1 or -1, and with them a worker can work out the checksum of a tensor that it holds only a part of.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.int64]

_WIDTHS = (1, 2, 4)
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Packed(msgspec.Struct, array_like=True):
    """Unsigned integers of `width` bytes. The largest stands for the next one in `wide`, which have eight."""

    width: int
    narrow: memoryview
    wide: memoryview


class Changes(msgspec.Struct, array_like=True, tag=0):
    """Some changes of one tensor, in the order of their positions."""

    name: str
    gaps: _Packed
    differences: _Packed
    """With the sign in the lowest bit."""

    @classmethod
    def of(cls, name: str, positions: Integers, differences: Integers) -> "Changes":
        gaps = positions.copy()
        gaps[1:] -= positions[:-1]
        return cls(name, _pack(gaps), _pack((differences << 1) ^ (differences >> 63)))

    @property
    def count(self) -> int:
        return self.gaps.narrow.nbytes // self.gaps.width

    def unpack(self) -> tuple[Integers, Integers]:
        """The positions and the differences."""
        return _unpack(self.gaps).cumsum(), _unpack(self.differences, _unfolded)


def bits_of(tensor: Tensor) -> Tensor:
    """A view of a tensor as integers of the same size."""
    return tensor.view(_SIGNED[tensor.element_size()])


def add_differences(tensor: Tensor, positions: Tensor, differences: Tensor) -> None:
    """Changes a tensor in place. Any strides will do."""
    bits = bits_of(tensor)
    bits.put_(positions.to(bits.device).long(), differences.to(bits), accumulate=True)


def _pack(values: Integers) -> _Packed:
    unsigned = values.view(np.uint64)
    too_large = {width: unsigned >= _largest(width) for width in _WIDTHS}
    width = min(_WIDTHS, key=lambda width: width * len(values) + 8 * np.count_nonzero(too_large[width]))
    narrow = np.minimum(unsigned, _largest(width)).astype(f"u{width}")
    return _Packed(width, narrow.data, unsigned[too_large[width]].data)


def _unpack(packed: _Packed, decode: Callable[[NDArray[Any]], NDArray[Any]] = lambda each: each) -> Integers:
    """`decode` runs before the values are widened, when there are fewer bytes to go through."""
    narrow = np.frombuffer(packed.narrow, f"u{packed.width}")
    values = decode(narrow).astype(np.int64)
    if packed.wide.nbytes:
        values[narrow == _largest(packed.width)] = decode(np.frombuffer(packed.wide, np.uint64))
    return values


def _unfolded(folded: NDArray[Any]) -> NDArray[Any]:
    return ((folded >> 1) ^ -(folded & 1)).view(f"i{folded.itemsize}")


def _largest(width: int) -> int:
    return (1 << 8 * width) - 1
