"""Runs a mixer over a tree's segments, and checks that it may start a branch from its parent's states."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves

from paceline._core.models.trees.mixer_call import MixerCall
from paceline._core.models.trees.segments import Costs, Plan, Segment
from paceline._core.models.trees.states import States

_MEASURED_TOKENS = 256  # a multiple of the usual chunks

# The check's tree: a stem, a second fork that is closer to it than a convolution is wide, and three leaves.
_PATHS = [np.r_[:16], np.r_[:10, 16:17], np.r_[:8, 17:22]]
_SIZE = 22
_FAR_LEAVES, _START_OF_STEM = slice(10, 17), slice(0, 6)


def run_plan(call: MixerCall, plan: Plan, config: Any) -> Any:
    """The mixer's output for the row. Gradients flow from each branch through its parent's states."""
    ends: dict[Segment, States] = {}
    for batch in plan.batches:
        parents = [ends[each.parent] for each in batch.segments if each.parent]
        if not batch.segments[0].is_leaf:
            states = _start_from(parents) if parents else States.empty(config)
            call.run(batch.rows, states, batch.wanted)
            ends |= {each: states.row(index) for index, each in enumerate(batch.segments)}
        elif plan.recomputes_leaves and torch.is_grad_enabled():
            call.run_and_forget(batch.rows, functools.partial(_start_from, parents), batch.wanted)
        else:
            call.run(batch.rows, _start_from(parents), batch.wanted)
    return call.result(plan.order)


def _start_from(parents: list[States]) -> Any:
    return States.stacked(parents) if parents else None


def problem_with_states(call: MixerCall, config: Any) -> str | None:
    """How a branch that starts from its parent's states differs from one that starts from the root."""
    if not call.takes_cache:
        return "it takes no cache"
    whole_output, whole_gradients = _trial(call, config, cuts=False)
    try:
        output, gradients = _trial(call, config, cuts=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a mixer may want anything of its cache
        return f"it fails with {error!r}"
    in_float32 = all(each.dtype == torch.float32 for each in call.module.parameters())
    # Triton's kernels multiply float32 with fewer digits.
    tolerance = 1e-4 if in_float32 and not output.is_cuda else 0.05
    if not _is_close(output, whole_output, tolerance):
        return "its outputs differ"
    for ours, whole in zip(gradients, whole_gradients, strict=True):
        # Only a state takes a gradient that far back. What it adds may be smaller than the tolerance.
        is_cut_off = whole[0, _START_OF_STEM].any() and not ours[0, _START_OF_STEM].any()
        if is_cut_off or not _is_close(ours, whole, tolerance):
            return "its gradients differ"
    return None


def measure_memory(call: MixerCall) -> tuple[int, int]:
    """The bytes that the mixer saves for a token's backward pass, and `Costs.shortest`.

    They are measured, since they depend on the kernels at hand.
    """
    per_token = max(1, _saved_bytes(call, _MEASURED_TOKENS) // _MEASURED_TOKENS)
    return per_token, _saved_bytes(call, 2) // per_token


def _saved_bytes(call: MixerCall, tokens: int) -> int:
    call, rows = _on_new_row(call, tokens)
    storages = {}

    def note(tensor: Tensor) -> None:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

    with torch.enable_grad(), saved_tensors_hooks(note, lambda x: x):
        call.run(rows[None])
    for each in call.module.parameters():
        storages.pop(id(each.untyped_storage()), None)
    return sum(each.nbytes() for each in storages.values())


def _trial(call: MixerCall, config: Any, cuts: bool) -> tuple[Tensor, list[Tensor]]:
    """The outputs on the check's tree, and the gradients that its far leaves give the inputs."""
    # The hooks hide this from a recomputed layer, which must save the same tensors both times.
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda x: x):
        call, rows = _on_new_row(call, _SIZE)
        outputs = tree_leaves(run_plan(call, Plan(_PATHS, rows.device, Costs(call=2), cuts), config))
        output = torch.cat([each.flatten(2) for each in outputs if each is not None], -1).float()
        inputs = [each for each in call.inputs() if each.requires_grad]
        loss = output[0, _FAR_LEAVES].square().sum()
        gradients = torch.autograd.grad(loss, inputs, materialize_grads=True) if inputs else ()
    return output.detach(), list(gradients)


def _on_new_row(call: MixerCall, size: int) -> tuple[MixerCall, Tensor]:
    """The call on `size` tokens that repeat its own, apart from the pass's graph. Also their indices."""
    rows = torch.arange(size, device=call.inputs()[0].device)

    def repeated(tensor: Tensor) -> Tensor:
        return tensor.detach()[:, rows % tensor.shape[1]].requires_grad_(tensor.is_floating_point())

    return call.with_inputs(repeated, size), rows


def _is_close(ours: Tensor, whole: Tensor, tolerance: float) -> bool:
    return bool((ours.float() - whole.float()).norm() <= tolerance * whole.float().norm())
