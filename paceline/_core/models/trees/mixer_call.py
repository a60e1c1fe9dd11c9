"""A layer's call to its mixer, which can be made for any tokens of the packed row."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from torch.utils.checkpoint import checkpoint

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
_ALL = slice(None)


def cache_argument(module: nn.Module) -> tuple[int, str] | None:
    """The place and the name of the argument by which a module takes transformers' cache."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return next(((place, name) for place, name in enumerate(names) if name in _CACHE_ARGUMENTS), None)


class MixerCall:
    """A mixer with its arguments. Tensors that begin with [1, row] have an entry for each token."""

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        cache_at: tuple[int, str] | None,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        size: int,
    ) -> None:
        self.module = module
        self.takes_cache = cache_at is not None
        self._forward = forward
        self._cache_at = cache_at
        self._arguments = arguments
        self._size = size
        self._outputs: list[list[Tensor | None]] = []

    def run(self, rows: Tensor, cache: Any = None, wanted: Tensor | slice = _ALL) -> None:
        """Runs the mixer on the sequences `rows`, which are [batch, length] indices into the row.

        It keeps the outputs at the places `wanted` of the flattened rows.
        """
        self._keep(rows, self._output(rows, cache), wanted)

    def run_and_forget(self, rows: Tensor, new_cache: Callable[[], Any], wanted: Tensor) -> None:
        """Like `run`, but the backward pass computes the activations again."""
        self._keep(rows, checkpoint(lambda: self._output(rows, new_cache()), use_reentrant=False), wanted)

    def result(self, order: Tensor | None = None) -> Any:
        """The mixer's output for the row: the tokens of all runs end to end, or those at `order`."""

        def joined(parts: tuple[Any, ...]) -> Tensor | None:
            if any(part is None for part in parts):
                return None
            tokens = torch.cat(parts) if len(parts) > 1 else parts[0]
            return (tokens if order is None else tokens.index_select(0, order))[None]

        return tree_unflatten([joined(parts) for parts in zip(*self._outputs, strict=True)], self._structure)

    def inputs(self) -> list[Tensor]:
        return [each for each in tree_leaves(self._arguments) if has_tokens(each, (1, self._size))]

    def with_inputs(self, change: Callable[[Tensor], Tensor], size: int) -> "MixerCall":
        """A new call, on a row of `size` tokens."""
        return MixerCall(self.module, self._forward, self._cache_at, self._changed(change), size)

    def _changed(self, change: Callable[[Tensor], Tensor]) -> Any:
        return tree_map(lambda x: change(x) if has_tokens(x, (1, self._size)) else x, self._arguments)

    def _output(self, rows: Tensor, cache: Any) -> Any:
        args, kwargs = self._changed(lambda x: x[0].index_select(0, rows.flatten()).unflatten(0, rows.shape))
        if cache is not None:
            assert self._cache_at
            place, name = self._cache_at
            if place < len(args):
                args = (*args[:place], cache, *args[place + 1 :])
            else:
                kwargs[name] = cache
        return self._forward(*args, **kwargs)

    def _keep(self, rows: Tensor, output: Any, wanted: Tensor | slice) -> None:
        leaves, self._structure = tree_flatten(output)
        self._outputs.append([x.flatten(0, 1)[wanted] if has_tokens(x, rows.shape) else None for x in leaves])


def has_tokens(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == shape
