"""Prefix trees for mixers: the modules that mix tokens other than through transformers' attention interface.

Gated delta nets, Mamba layers and short convolutions read the row as one sequence, which a packed tree is
not. So each is run on the tree's segments, and the rest of its layer stays shared. A branch starts from its
parent's states if the mixer is shown to give the same results that way, and else from the root.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from paceline._core.models.trees.branches import measure_memory, problem_with_states, run_plan
from paceline._core.models.trees.mixer_call import MixerCall, cache_argument
from paceline._core.models.trees.segments import Costs, Plan
from paceline._core.models.trees.structure import find_mixers

log = logging.getLogger(__name__)

# What one more call of a mixer costs, in tokens.
_CALL_COST = {"cpu": 64, "cuda": 1024}
_MIN_CHECKED_TOKENS = 8


class Mixers:
    """Makes a model's mixers follow the `tree_layout` that it is called with, if any."""

    def __init__(self, model: Any) -> None:
        self.modules = find_mixers(model)
        self.continues: dict[nn.Module, bool] = {}
        """For each mixer that has been checked, whether its branches start from their parents' states."""
        self.kept_bytes = 0
        """Of activations for each token, in all mixers together."""
        self.find_problem: Callable[[MixerCall, Any], str | None] = problem_with_states
        self._memory: dict[type, tuple[int, int]] = {}
        self._config = model.config.get_text_config()
        self._pass: _Pass | None = None
        self._depth = 0
        self._hooks = []
        self._replaced = {mixer: vars(mixer).get("forward") for mixer in self.modules}
        for mixer in self.modules:
            forward = functools.partial(self._mix, mixer, mixer.forward, cache_argument(mixer))
            mixer.forward = torch.compiler.disable(forward)  # trees differ in every batch
        # Hooks, since many models hand no keyword arguments on to their layers or mixers.
        for each in model.modules() if self.modules else ():
            if isinstance(each, PreTrainedModel):
                self._hooks.append(each.register_forward_pre_hook(self._enter, with_kwargs=True))
                self._hooks.append(each.register_forward_hook(self._leave, always_call=True))

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for mixer, forward in self._replaced.items():
            del mixer.forward
            if forward:
                mixer.forward = forward
        self._replaced = {}

    def _enter(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not self._depth:
            layout = kwargs.get("tree_layout")
            self._pass = None if layout is None else _Pass(layout)
        self._depth += 1

    def _leave(self, model: nn.Module, args: Any, output: Any) -> None:
        """Has the backward pass restore its layout, since it may recompute layers after other passes."""
        self._depth -= 1
        if not self._depth:
            this_pass = self._pass
            for each in tree_leaves(output):
                if isinstance(each, Tensor) and each.requires_grad:
                    each.register_hook(lambda _: setattr(self, "_pass", this_pass))

    def _mix(
        self,
        mixer: nn.Module,
        forward: Callable[..., Any],
        cache_at: tuple[int, str] | None,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        kwargs.pop("tree_layout", None)
        if self._pass is None:
            return forward(*args, **kwargs)
        this_pass = self._pass

        def on_row(arguments: Any, size: int) -> Any:
            call = MixerCall(mixer, forward, cache_at, arguments, size)
            if this_pass.layout.store:
                return this_pass.layout.store.mix(call)
            can_check = size >= _MIN_CHECKED_TOKENS and not torch.is_inference_mode_enabled()
            if can_check and mixer not in self.continues:
                self._check(call)
            if len(this_pass.layout.runs) == 1:
                return forward(*arguments[0], **arguments[1])
            _, shortest = self._memory.get(type(mixer), (0, 0))
            return run_plan(call, this_pass.plan(shortest, self.continues.get(mixer, False)), self._config)

        return this_pass.layout.on_whole_row(on_row, (args, kwargs))

    def _check(self, call: MixerCall) -> None:
        """Runs inside the first pass, since only there does a sharded layer have its weights."""
        kind = type(call.module)
        problem = self.find_problem(call, self._config)
        if problem and all(does for each, does in self.continues.items() if type(each) is kind):
            log.warning(
                "in training, %s computes each branch from the root, since when it starts from a state, %s",
                kind.__name__,
                problem,
            )
        self.continues[call.module] = not problem
        if kind not in self._memory:
            self._memory[kind] = measure_memory(call)
        self.kept_bytes += self._memory[kind][0]


class _Pass:
    """A layout, with the plans that its mixers share."""

    def __init__(self, layout: Any) -> None:
        self.layout = layout
        self._plans: dict[tuple[int, bool], Plan] = {}

    def plan(self, shortest: int, cuts: bool) -> Plan:
        if (shortest, cuts) not in self._plans:
            device, paths = self.layout.positions.device, [run.path for run in self.layout.runs]
            self._plans[shortest, cuts] = Plan(paths, device, Costs(_CALL_COST[device.type], shortest), cuts)
        return self._plans[shortest, cuts]


def _about_missing_kernels(record: logging.LogRecord) -> bool:
    """transformers warns once for each kernel that it lacks. A CPU could run none of them."""
    if "reference PyTorch implementation" not in record.getMessage():
        return True
    record.msg += " Paceline's `kernels` extra installs it."
    return torch.cuda.is_available()


logging.getLogger("transformers.integrations.hub_kernels").addFilter(_about_missing_kernels)
