"""Attention over a prefix tree, plugged into unmodified transformers models.

A forward pass gets one packed row of tokens and a `TreeLayout`, which says which keys each token may see.
Keys come from the row itself in the trainer, and from a cache in the engine.
"""

import abc
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from paceline._core.errors import FatalError

NAME = "paceline_tree"

# Options that do not change the result. Like the models' own attention, ours takes the window from the mask.
_IDLE_OPTIONS = {
    *("position_ids", "cache_position", "sliding_window", "is_causal"),
    *("use_cache", "return_dict", "logits_to_keep", "output_router_logits", "output_hidden_states"),
}


class TreesDoNotFit(FatalError):
    """The model does something that would come out wrong in a prefix tree."""


class KeyValueStore(Protocol):
    def exchange(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the row's keys and values, and returns all of the layer's: [tokens, heads, size]."""


@dataclass(frozen=True)
class Run:
    """The tokens that one sequence adds to the row."""

    path: NDArray[np.int64]
    """For each token of the sequence, the index of its key."""
    positions: NDArray[np.int64]
    """Which of them are in the row, ascending."""


@dataclass(frozen=True)
class Scoring:
    """How a layer weighs the keys on a token's path."""

    scale: float
    window: int | None = None
    """How many tokens a query sees, itself included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, a score that joins the softmax and has no value."""

    @property
    def is_plain_softmax(self) -> bool:
        return not self.softcap and self.sinks is None


class TreeLayout(abc.ABC):
    """Which keys each token of a packed row may see. Not a dataclass, since FSDP would copy one."""

    def __init__(self, runs: list[Run], device: torch.device, store: KeyValueStore | None = None) -> None:
        self.runs = runs
        self.positions = to_device(np.concatenate([run.positions for run in runs]), device)
        self.store = store
        self.calls = itertools.count()
        """Numbers the layers for the store, since some models call one module several times."""

    @abc.abstractmethod
    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """From [1, heads, row, size] and keys of [tokens, heads, size], to [1, row, heads, size]."""

    def on_whole_row(self, function: Callable[[Any, int], Any], inputs: Any) -> Any:
        """Calls `function` with the inputs and the length of the whole row, which ranks may divide."""
        return function(inputs, len(self.positions))


def to_device(array: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A blocking copy, or one from memory that is not pinned, may wait for all that the GPU has to do."""
    tensor = torch.from_numpy(array).to(dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def model_inputs(token_ids: Tensor, layout: TreeLayout | None) -> dict[str, Any]:
    """The arguments of a forward pass. Without a layout, the tokens are one sequence."""
    inputs = {"input_ids": token_ids[None], "use_cache": False}
    return inputs | {"position_ids": layout.positions[None], "tree_layout": layout} if layout else inputs


def tree_logits(model: nn.Module, token_ids: Tensor, layout: TreeLayout, rows: Tensor) -> Tensor:
    """[rows, vocabulary]: the logits that follow the tokens at `rows`, and no others."""
    logits = model(**model_inputs(token_ids, layout), logits_to_keep=rows).logits[0]
    return logits if len(logits) == len(rows) else logits[rows]  # some models ignore `logits_to_keep`


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_layout: TreeLayout,
    **options: Any,
) -> tuple[Tensor, None]:
    """The function that transformers calls. The module has its `attention_kind` from `survey`."""
    if attention_mask is not None:
        raise TreesDoNotFit(f"{type(module).__name__} makes a mask of its own")
    scoring = read_scoring(query, module.attention_kind.window, **options)
    keys, values = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if tree_layout.store:
        keys, values = tree_layout.store.exchange(next(tree_layout.calls), keys, values)
    return tree_layout.attend(query, keys, values, scoring), None


def read_scoring(
    query: Tensor,
    window: int | None,
    /,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> Scoring:
    """The scoring that a model's options for its attention function ask for. An unknown one is refused."""
    for name, value in others.items():
        if name not in _IDLE_OPTIONS and (isinstance(value, Tensor) or value):
            raise TreesDoNotFit(f"its attention takes {name}, which tree attention lacks")
    return Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, window, softcap, s_aux)
