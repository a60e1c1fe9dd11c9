"""Finds a transformers model's layers, its attention and its mixers, from their classes alone."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from paceline._core.errors import FatalError
from paceline._core.models.trees.mixer_call import cache_argument


def decoder_layers(model: Any) -> list[nn.Module]:
    """Some models also name parts of their layers as units. Sharding both would lose the parts' weights."""
    kinds = model._no_split_modules or ()
    # FSDP gives each layer a subclass.
    layers = _outermost(model, lambda module: any(each.__name__ in kinds for each in type(module).__mro__))
    return list(dict.fromkeys(layers))


def find_mixers(model: Any) -> list[nn.Module]:
    """The outermost parts of layers that take a cache or hold a convolution, and have no attention."""
    mixers = (mixer for layer in decoder_layers(model) for mixer in _outermost(layer, _is_mixer))
    return list(dict.fromkeys(mixers))


def expert_stacks(model: Any) -> dict[int, nn.Module]:
    """By the number of their layer: the modules that go through transformers' interface for experts.

    Each is called with the hidden states, the chosen experts of [tokens, k], and their weights.
    """
    return {
        number: module
        for number, layer in enumerate(decoder_layers(model))
        for module in layer.modules()
        if "is_concatenated" in vars(module)  # set by `use_experts_implementation`
    }


def stacks_to_replay(model: Any) -> dict[int, Any]:
    """`expert_stacks`, of a model that must have some for router replay."""
    if not (stacks := expert_stacks(model)):
        raise FatalError("trainer.router_replay needs a model with stacks of experts")
    return stacks


def is_attention(module: nn.Module) -> bool:
    """Whether its own forward pass calls transformers' attention interface."""
    return "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names


def _is_mixer(module: nn.Module) -> bool:
    convolves = any(isinstance(each, nn.Conv1d) for each in module.children())
    return bool(convolves or cache_argument(module)) and not any(map(is_attention, module.modules()))


def _outermost(module: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    for child in module.children():
        if is_wanted(child):
            yield child
        else:
            yield from _outermost(child, is_wanted)
