"""Token arrays as little-endian bytes: how records store them and how the trainer receives them."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

ROUTED_EXPERTS = "routed_experts"
"""The name of a `TokenArray` of [tokens, layers, k]: the experts that the sampler chose for each input token.

It has a row for every layer of the model. Those of layers without experts mean nothing.
"""

# The names in `Sample.loss_arrays`, which have one float for each loss token.
ADVANTAGES = "advantages"
"""In place of the sample's one advantage, where turns or roles have their own."""
SUPERVISED = "supervised"
"""1 for a token of a demonstration."""
TEACHER_LOGPROBS = "teacher_logprobs"
"""At temperature 1."""
TEACHER_WEIGHTS = "teacher_weights"
"""The teacher's coefficient, or 0 for a token that it has not scored."""


class TokenArray(msgspec.Struct, frozen=True):
    """An array with one entry for each of some consecutive tokens. Turns and samples carry them by name."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, values: NDArray[Any]) -> "TokenArray":
        return cls(values.dtype.str, values.shape, values.tobytes())

    @property
    def values(self) -> NDArray[Any]:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


def pack_ints(values: ArrayLike) -> bytes:
    return np.asarray(values, dtype="<i4").tobytes()


def pack_floats(values: ArrayLike) -> bytes:
    return np.asarray(values, dtype="<f4").tobytes()


def ints(packed: bytes) -> NDArray[np.int32]:
    return np.frombuffer(packed, dtype="<i4")


def floats(packed: bytes) -> NDArray[np.float32]:
    return np.frombuffer(packed, dtype="<f4")


def count(packed: bytes) -> int:
    return len(packed) // 4
