"""Router replay: each token goes to the experts that the sampler chose for it.

A router's `topk` is given those experts in place of the highest scores. So the weights are the model's own
scores at them, normalised by the model's own code.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paceline._core.errors import FatalError
from paceline._core.models.trees.attention import to_device
from paceline._core.models.trees.structure import decoder_layers, stacks_to_replay
from trainer.model.lora_layers import Adapted
from trainer.packing import RowArray


class RouterReplay:
    """Makes a model's routers follow the routing of the pass that began last, also when it is recomputed."""

    def __init__(self, model: Any, device: torch.device) -> None:
        layers = decoder_layers(model)
        self._device, self._layer_count = device, len(layers)
        self._routing: tuple[Tensor, Tensor] | None = None
        self._differs: list[Tensor] = []
        for number, stack in stacks_to_replay(model).items():
            block = _block_of(stack, layers[number])
            forward = functools.partial(self._forward, block.forward, number, stack.num_experts)
            block.forward = torch.compiler.disable(forward)

    def begin_pass(self, routing: RowArray | None, own: Callable[[Tensor], Tensor]) -> None:
        """`own` gives this rank's stretch of the row. A token without a routing gets the router's choice."""
        self._routing, self._differs = None, []
        if routing is None:
            return
        if routing.values.shape[1] < self._layer_count:
            raise FatalError(
                f"a worker reported the experts of {routing.values.shape[1]} layers, "
                f"but the model has {self._layer_count}"
            )
        experts, is_given = (
            to_device(routing.values, self._device, torch.int16),
            to_device(routing.is_given, self._device),
        )
        self._routing = own(experts), own(is_given)

    def counts(self) -> Tensor:
        """Of the last pass: the tokens with a routing, and those that some layer would have rerouted."""
        if self._routing is None:
            return torch.zeros(2, device=self._device)
        if not self._differs:
            raise FatalError("trainer.router_replay: this model does not choose experts by their top scores")
        return torch.stack([self._routing[1].sum(), torch.stack(self._differs).any(0).sum()])

    def _forward(
        self, forward: Callable[..., Any], layer: int, count: int, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._routing is None:
            return forward(*args, **kwargs)
        experts, is_given = self._routing
        with _GivenChoice(experts[:, layer].long(), is_given, count) as choice:
            output = forward(*args, **kwargs)
        if choice.differs is not None:  # some layers choose by the token's id, as the sampler's do
            self._differs.append(choice.differs)
        return output


class _GivenChoice(TorchFunctionMode):
    """Changes the result of a `topk` over all experts, and not of one that chooses groups of them."""

    def __init__(self, experts: Tensor, is_given: Tensor, count: int) -> None:
        super().__init__()
        self._experts, self._is_given, self._count = experts, is_given, count
        self.differs: Tensor | None = None
        self._masking: tuple[Tensor, Tensor] | None = None
        """The last `masked_fill`'s result and input. A router may blank the groups that it passed over."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is Tensor.masked_fill:
            self._masking = result, args[0]
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, (tokens, k) = args[0], self._experts.shape
        is_over_experts = scores.shape[-1] == self._count and scores.numel() == tokens * self._count
        if not is_over_experts or result.indices.numel() != tokens * k:
            return result
        own = result.indices.reshape(tokens, k)
        chosen = self._experts.where(self._is_given[:, None], own)
        self.differs = (chosen.sort().values != own.sort().values).any(-1)
        chosen = chosen.view(result.indices.shape)
        if self._masking and self._masking[0] is scores:
            scores = self._masking[1]
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))


def _block_of(stack: nn.Module, layer: nn.Module) -> nn.Module:
    """The module that calls the experts, and so also their router."""
    holders = [
        each for each in layer.modules() if each is not stack and any(x is stack for x in each.modules())
    ]
    return [each for each in holders if not isinstance(each, Adapted)][-1]
