"""When a patch may leave out vLLM's start and end of a reload. These are scripted here."""

import pytest
import torch

from inference.vllm.reloading import Reloads


def layer():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False)).requires_grad_(False)
    model[0].register_buffer("scale", torch.ones(()))
    model[0].derived, model[0].cache = torch.zeros(4, 4), {}
    return model


def reset_scales(linear):
    linear.scale.fill_(1.0)
    linear.host_scale = torch.tensor(1.0)
    linear.weight_view = linear.weight.t()


def steps_of(finish, updates):
    """How many starts and ends have run after each update. The first is a whole load, as in a worker."""
    model, ran, counts = layer(), [], []
    reloads = Reloads(model, lambda: ran.append("start"), lambda: (ran.append("end"), finish(model[0])))
    for in_place in (False, *updates):
        model[0].lazy, model[0].is_ready, model[0].cache["key"] = torch.ones(4), True, 1  # by a forward pass
        reloads.start(in_place)
        reloads.finish()
        counts.append(len(ran))
    return counts[1:]


def test_patches_leave_out_what_does_nothing_and_whole_loads_never_do():
    assert steps_of(reset_scales, [True, True, True, False, True]) == [4, 4, 4, 6, 6]


WORK = {
    "renews a derived tensor": lambda linear: linear.derived.copy_(linear.weight.t()),
    "makes a derived tensor": lambda linear: setattr(linear, "derived", linear.weight * 2),
    "converts a weight": torch.inference_mode()(lambda linear: linear.weight.double()),
    "takes one from a kernel's library": lambda linear: linear.derived.copy_(torch.tensor(3.0)),
    "reads a value": lambda linear: linear.weight[0, 0].item(),
    "erases padding": lambda linear: linear.weight[3:].zero_(),
    "lays a weight out": lambda linear: setattr(linear.weight, "data", linear.weight.data.t()),
    "drops a cached tensor": lambda linear: setattr(linear, "lazy", None),
    "deletes it": lambda linear: delattr(linear, "lazy"),
    "marks it stale": lambda linear: setattr(linear, "is_ready", False),
    "empties a cache": lambda linear: linear.cache.clear(),
}


@pytest.mark.parametrize("name", WORK)
def test_an_end_that_does_any_work_always_runs(name):
    assert steps_of(WORK[name], [True, True, True]) == [4, 6, 8]


def test_after_an_update_that_never_ended_the_next_runs_both():
    ran = []
    reloads = Reloads(layer(), lambda: ran.append("start"), lambda: ran.append("end"))
    reloads.start(True)
    reloads.finish()
    reloads.start(False)
    reloads.start(True)
    reloads.finish()
    assert ran == ["start", "end", "start", "start", "end"]
