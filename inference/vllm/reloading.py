"""vLLM's start and end of a reload, which a patch leaves out where they are seen to do nothing.

They lay weights out for the kernels, and renew the tensors that are derived from weights. A plain dense
model has neither, and then they only walk over all modules, which takes longer than writing a patch.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

log = logging.getLogger(f"vllm.{__name__}")  # vLLM shows only its own loggers' notes

_FILLS = (torch.ops.aten.fill_.Scalar, torch.ops.aten.zero_.default)


class Reloads:
    """The reloads of one rank's model."""

    def __init__(self, model: torch.nn.Module, start: Callable[[], None], finish: Callable[[], None]) -> None:
        self._model, self._start, self._finish = model, start, finish
        self._is_needed: bool | None = None
        self._watch: _Watch | None = None
        self._is_open = False

    def start(self, in_place: bool) -> None:
        """`in_place` says that the update writes straight to the tensors that the model computes with."""
        # An update that failed may have left the model half laid out.
        if in_place and self._is_needed is False and not self._is_open:
            return
        self._watch = _Watch(self._model) if in_place and self._is_needed is None else None
        self._is_open = True
        with self._watch or contextlib.nullcontext():
            self._start()

    def finish(self) -> None:
        if not self._is_open:
            return
        with self._watch or contextlib.nullcontext():
            self._finish()
        self._is_open = False
        if self._watch:
            self._is_needed = self._watch.saw_work()
            log.info(
                "patches %s vLLM's start and end of a reload", "need" if self._is_needed else "leave out"
            )


class _Watch(TorchDispatchMode):
    """Notes whether code computes with any tensor, moves a parameter or drops what a module has cached."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._model, self._before = model, list(_state(model))
        self._storages = set(map(_storage, model.parameters()))
        self._has_computed = False

    def saw_work(self) -> bool:
        return self._has_computed or self._before != list(_state(self._model))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # `to` and `reshape` count as views, but may copy.
        is_view = func.is_view and isinstance(result, Tensor) and _storage(result) == _storage(args[0])
        if not (is_view or self._sets_a_constant(func, args)):
            self._has_computed = True
        return result

    def _sets_a_constant(self, func: Any, args: Any) -> bool:
        """Attention layers reset their scales to 1."""
        return func in _FILLS and _storage(args[0]) not in self._storages


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _state(model: torch.nn.Module) -> Iterator[object]:
    for name, each in model.named_parameters():
        yield name, each.data_ptr(), each.shape, each.stride(), each.dtype
    for module in model.modules():
        attributes = vars(module) | module._buffers
        yield {name: _outline(value) for name, value in attributes.items()}


def _outline(value: object) -> object:
    if isinstance(value, int | float | str):
        return value
    return len(value) if isinstance(value, dict | list | set) else type(value)
