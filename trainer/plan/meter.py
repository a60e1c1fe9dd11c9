"""Counts the bytes of live fake tensors, by what they are for, and the bytes of collectives."""

import contextlib
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WEIGHTS, OPTIMIZER, GRADIENTS = "weights", "optimizer state", "gradients"
GATHERED, ACTIVATIONS, OFFLOADED = (
    "gathered weights and FSDP's buffers",
    "activations",
    "offloaded activations",
)

_ALIGNMENT = 512
_TORCH = torch.__path__[0]


class Meter(TorchDispatchMode):
    """It changes torch's storages for good, so give it a process of its own."""

    def __init__(self, on_host: set[str]) -> None:
        """The parts `on_host` do not count toward the peak."""
        super().__init__()
        self.part = WEIGHTS
        """What new tensors are for, unless FSDP or offloading makes them."""
        self.live: Counter[str] = Counter()
        self.at_peak: Counter[str] = Counter()
        self.host_peak = 0
        self.sent: Counter[str] = Counter()
        """By kind: "exchanged" for activations, and "gathered" for weights and gradients."""
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self._on_host, self._peak = on_host, 0
        self._storages: dict[int, tuple[str, int]] = {}
        self._modes = contextlib.ExitStack()
        resize = torch.UntypedStorage.resize_

        def resize_(storage: Any, size: int) -> Any:  # how FSDP frees and renews what it gathers
            if id(storage) in self._storages:
                self._count(id(storage), self._storages[id(storage)][0], size)
            return resize(storage, size)

        torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign,assignment]

    def start(self) -> None:
        """From now on, new tensors are fake."""
        self._modes.enter_context(self._fakes)
        self._modes.enter_context(self)

    def stop(self) -> None:
        self._modes.close()

    @contextlib.contextmanager
    def making(self, part: str) -> Iterator[None]:
        before, self.part = self.part, part
        yield
        self.part = before

    def forget_peak(self) -> None:
        self._peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(each, DTensor) for each in types):
            return NotImplemented  # it comes back with the local tensors
        if func is torch.ops.aten._grouped_mm.default:
            result = _grouped_product(*args)
        else:
            result = func(*args, **kwargs or {})
        if func.namespace == "c10d":
            kind = "exchanged" if "alltoall" in func.__name__ else "gathered"
            self.sent[kind] += max(
                each.nbytes for each in tree_leaves(args) if isinstance(each, torch.Tensor)
            )
        elif func.namespace != "prim":
            for each in result if isinstance(result, tuple | list) else (result,):
                if isinstance(each, FakeTensor) and not each.is_meta:
                    self._note(each.untyped_storage())
        return result

    def _note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._storages and (part := self._part_by_caller()):
            self._count(id(storage), part, storage.nbytes())
            weakref.finalize(storage, self._forget, id(storage))

    def _part_by_caller(self) -> str | None:
        frame: FrameType | None = sys._getframe(3)
        while frame and (file := frame.f_code.co_filename).startswith(_TORCH):
            if file.endswith("_sharding_prop.py"):  # whole tensors, made only to work out shapes
                return None
            if "/fsdp/" in file and self.part == ACTIVATIONS:
                return GATHERED
            frame = frame.f_back
        return OFFLOADED if frame and frame.f_code.co_name == "_to_host" else self.part

    def _count(self, key: int, part: str, size: int) -> None:
        size = -(-size // _ALIGNMENT) * _ALIGNMENT
        self.live[part] += size - self._storages.get(key, (part, 0))[1]
        self._storages[key] = part, size
        on_host = sum(self.live[each] for each in self._on_host)
        self.host_peak = max(self.host_peak, on_host)
        if self.live.total() - on_host > self._peak:
            self._peak = self.live.total() - on_host
            self.at_peak = Counter(
                {part: size for part, size in self.live.items() if part not in self._on_host}
            )

    def _forget(self, key: int) -> None:
        part, size = self._storages.pop(key)
        self.live[part] -= size


def _grouped_product(left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """torch's own shape rule takes only bfloat16."""
    groups = (len(offsets),) if right.ndim == 2 else ()
    return left.new_empty(*groups, len(left), right.shape[-1])
