"""Layers with a LoRA update. Their tensors have the names and shapes of peft's.

peft's own layer for experts merges a whole stack at every call, and computes that stack's whole gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import linear, pad
from torch.overrides import TorchFunctionMode

from paceline._core.errors import FatalError
from paceline._core.models.checkpoint.adapters import WRAPPED, Update
from trainer.model.experts import own_experts
from trainer.parallel.layout import local

_RANK_STEP = 8  # `grouped_mm` wants rows of a multiple of 16 bytes


class Adapted(nn.Module):
    """A module, and the two factors of an update to one of its weights."""

    def __init__(self, base_layer: nn.Module, parameter: str, update: Update) -> None:
        super().__init__()
        self.base_layer, self.update, self.is_on = base_layer, update, True
        # Within another wrapper, if the module has several adapted weights.
        names = {name.replace(WRAPPED[1:] + ".", ""): name for name, _ in base_layer.named_parameters()}
        self._weight_name = names[parameter]
        weight = base_layer.get_parameter(self._weight_name)
        self.is_stack = weight.ndim == 3
        self.lora_A, self.lora_B = (
            nn.ModuleDict({"default": nn.Linear(inputs, outputs, bias=False, device="meta")})
            for outputs, inputs in update.shapes(weight)
        )

    def __getattr__(self, name: str) -> Any:
        """The model may look at its layer's attributes, such as the type of its weight."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("base_layer"), name)

    @property
    def factors(self) -> tuple[Any, Any]:
        return self.lora_A["default"].weight, self.lora_B["default"].weight

    def switch_off(self) -> None:
        self.is_on = False
        for factor in self.factors:
            factor.requires_grad_(False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return (self.adapted_forward if self.is_on else self.base_layer)(*args, **kwargs)

    def _weight(self) -> Tensor:
        owner, _, name = self._weight_name.rpartition(".")
        return getattr(self.base_layer.get_submodule(owner), name)


class AdaptedLinear(Adapted):
    def adapted_forward(self, inputs: Tensor) -> Tensor:
        down, up = self.factors
        return self.base_layer(inputs) + linear(linear(inputs, down) * self.update.scale, up)


class AdaptedExperts(Adapted):
    """For experts that transformers runs with `grouped_mm`: adds a low-rank product to that of the stack."""

    @torch.compiler.disable
    def adapted_forward(self, *args: Any, **kwargs: Any) -> Any:
        with _AddingProduct(self._weight, self._low_rank_product) as mode:
            output = self.base_layer(*args, **kwargs)
        if not mode.has_added:
            raise FatalError(
                f"trainer.lora: {self.update.weight} cannot be adapted; leave it out of the targets"
            )
        return output

    def _low_rank_product(self, grouped_mm: Callable[..., Tensor], inputs: Tensor, offs: Tensor) -> Tensor:
        has_tokens = (offs.diff(prepend=offs.new_zeros(1)) > 0)[:, None, None]
        factors = (each[own_experts(self)] for each in self.update.by_expert(*self.factors))
        # Or the gradient of an idle expert could be garbage, as experts.py explains.
        down, up = (each.where(has_tokens, each.detach()) for each in factors)
        extra = -self.update.rank % _RANK_STEP
        narrow = grouped_mm(inputs, pad(down, (0, 0, 0, extra)).mT, offs=offs) * self.update.scale
        return grouped_mm(narrow, pad(up, (0, extra)).mT, offs=offs)


class MergingExperts(Adapted):
    """For experts with code of their own: gives that code a merged stack, for each call."""

    def adapted_forward(self, *args: Any, **kwargs: Any) -> Any:
        merged = self.update.added_to(self._weight(), *self.factors)
        return functional_call(self.base_layer, {self._weight_name: merged}, args, kwargs, tie_weights=False)


class _AddingProduct(TorchFunctionMode):
    """Adds to each `grouped_mm` with one stack. So biases, gates and routing remain the model's own code."""

    def __init__(self, stack: Callable[[], Tensor], product: Callable[..., Tensor]) -> None:
        """`stack` is asked late, since FSDP may gather it only within the call."""
        super().__init__()
        self._stack, self._product, self.has_added = stack, product, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_product = "grouped_mm" in getattr(func, "__name__", "")
        if is_product and args[1].untyped_storage() is local(self._stack()).untyped_storage():
            self.has_added = True
            return result + self._product(func, args[0], kwargs["offs"])
        return result


def wrap(model: nn.Module, weight: str, update: Update) -> Adapted:
    """Puts an adapted layer in the place of the module that holds the weight."""
    owner, _, parameter = weight.rpartition(".")
    module = model.get_submodule(owner)
    kind: type[Adapted] = AdaptedLinear
    if getattr(module, parameter).ndim == 3:
        takes_interface = hasattr(module, "is_concatenated")  # by `use_experts_implementation`
        implementation = getattr(module.config, "_experts_implementation", "") if takes_interface else ""
        kind = AdaptedExperts if "grouped_mm" in str(implementation) else MergingExperts
    layer = kind(module, parameter, update).eval()
    model.set_submodule(owner, layer)
    return layer
