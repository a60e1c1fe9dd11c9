"""Lends the machine's idle cores to a model's passes on a CPU.

The trainer and the workers each have a share of the cores, and often wait for each other.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paceline._core.process.children import CORES_VARIABLE

_LOAD = Path("/proc/loadavg")
_LEAST_WEIGHTS = 1 << 22
"""A smaller model's operations are too short to share out."""
_VALUES_PER_THREAD = 1 << 15
"""The least that torch gives a thread."""


class IdleCores:
    """Sets torch's count of threads anew at each layer, so that a borrowed core is soon given back."""

    def __init__(self, layers: Iterable[nn.Module], is_wanted: bool) -> None:
        self._layers = list(layers)
        self._own = torch.get_num_threads()
        self._cores = int(os.environ.get(CORES_VARIABLE, 0))
        weights = sum(each.numel() for layer in self._layers for each in layer.parameters())
        is_wanted = is_wanted and weights >= _LEAST_WEIGHTS
        self._can_borrow = is_wanted and self._cores > self._own and _running_threads() > 0

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._can_borrow:
                stack.callback(_use_threads, self._own)
                for layer in self._layers:
                    stack.enter_context(layer.register_forward_hook(self._after_layer))
                self._adjust()
            yield

    def _after_layer(self, layer: nn.Module, args: Any, output: Any) -> None:
        self._adjust()
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(lambda gradient: self._adjust())

    def _adjust(self) -> None:
        threads = torch.get_num_threads()
        if threads > 1:
            # They spin for a moment after an operation, so now all of ours count as running.
            torch.zeros(threads * _VALUES_PER_THREAD, dtype=torch.uint8)
        others = max(0, _running_threads() - threads)
        _use_threads(max(self._own, self._cores - others))


def _use_threads(count: int) -> None:
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


def _running_threads() -> int:
    """On the whole machine, at this moment. It is 0 where the system does not tell."""
    try:
        return int(_LOAD.read_bytes().split()[3].partition(b"/")[0])
    except (OSError, IndexError, ValueError):
        return 0
