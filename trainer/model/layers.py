"""Compiles a model's layers, and recomputes their activations when a pass is too large to keep them."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch._functorch import config as autograd_settings
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental import _config as shape_settings
from torch.utils.checkpoint import checkpoint

from paceline._core.models.trees import attention

log = logging.getLogger(__name__)

_MIN_COMPILED_TOKENS = 16  # tiny sizes would each be compiled anew


def _tokens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The length of a layer's first input. Some models keep several streams, on either side of that axis."""
    hidden = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    return max(hidden.shape[:-1], default=0)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `function` for any length. A part that fails to compile runs uncompiled, with a warning.

    Passes without gradients are rare and small, and stay uncompiled too.
    """
    logging.getLogger("torch._dynamo.convert_frame").addFilter(_FIRST_FAILURE)
    # Layouts differ in every batch, so attention stays outside the graphs.
    transformers.AttentionInterface.register(attention.NAME, torch.compiler.disable(_attention_as_a_copy))
    fast = torch.compile(function, dynamic=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or _tokens(args, kwargs) < _MIN_COMPILED_TOKENS:
            return function(*args, **kwargs)
        # For each call, since settings belong to a thread, and a GPU's backward pass recomputes on another.
        with (
            torch._dynamo.config.patch(suppress_errors=True),
            # Or a failure would come in the backward pass, which has nothing to fall back on.
            autograd_settings.patch(force_non_lazy_backward_lowering=True),
            # Or two sizes that happen to be equal must stay so.
            shape_settings.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return fast(*args, **kwargs)

    return call


class _FirstFailure(logging.Filter):
    """torch logs pages for each function that it gives up on. This puts one warning in their place."""

    has_warned = False

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        if not self.has_warned:
            self.has_warned = True
            reason = record.exc_info[1] if record.exc_info else record.getMessage()
            log.warning("training will be slower and take more memory, since compiling failed: %s", reason)
        return False


_FIRST_FAILURE = _FirstFailure()


def _attention_as_a_copy(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Some layouts give a view and some do not, and the graph that follows would be compiled for each."""
    return attention.tree_attention(*args, **kwargs)[0].clone(memory_format=torch.contiguous_format), None


def recomputed(
    forward: Callable[..., Any], above_tokens: float, offloads: bool = False
) -> Callable[..., Any]:
    """With `offloads`, the one thing that a recomputed layer keeps, its input, waits in host memory."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or _tokens(args, kwargs) <= above_tokens:
            return forward(*args, **kwargs)
        with saved_tensors_hooks(_to_host, _from_host) if offloads else contextlib.nullcontext():
            return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)

    return call


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device | None]:
    """Both copies are queued on the training stream, which keeps them in order. The host does not wait."""
    if not tensor.requires_grad:  # such as positions, which all layers share
        return tensor, None
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return copy.copy_(tensor, non_blocking=True), tensor.device


def _from_host(saved: tuple[Tensor, torch.device | None]) -> Tensor:
    tensor, device = saved
    return tensor if device is None else tensor.to(device, non_blocking=True, copy=True)
