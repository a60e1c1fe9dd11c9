"""Every CPU's product gives the values and gradients of the plain one."""

import copy
import os
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

from paceline._core.models import cpu_linear

pytestmark = pytest.mark.skipif(not cpu_linear._CPU, reason="this torch has only the plain product")


@pytest.fixture
def amd(monkeypatch):
    monkeypatch.setattr(cpu_linear, "_CPU", "AMD AVX512")
    torch.manual_seed(0)


def changed(layer):
    layer = copy.deepcopy(layer)
    cpu_linear.speed_up_linear_layers(layer)
    return layer


@pytest.mark.parametrize(("cpu", "threads"), [("AVX512", 1), ("AVX2", 1), ("AVX2", 2), ("AMD AVX512", 1)])
@pytest.mark.parametrize("rows", [0, 1, 4, 5, 15, 16, 17, 24, 48, 256, 257])
@pytest.mark.parametrize(
    ("outputs", "bias"), [(192, False), (128, True), (96, False), (50, True), (1700, True)]
)
@torch.no_grad()
def test_a_changed_layer_gives_what_it_gave(monkeypatch, cpu, threads, rows, outputs, bias):
    monkeypatch.setattr(cpu_linear, "_CPU", cpu)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    plain, hidden = nn.Linear(40, outputs, bias), torch.randn(1, rows, 40)
    layer = changed(plain)
    assert type(layer) is not nn.Linear and list(layer.state_dict()) == list(plain.state_dict())
    torch.testing.assert_close(layer(hidden), plain(hidden))
    assert layer(hidden).is_contiguous()


@pytest.mark.parametrize(("rows", "outputs"), [(0, 330), (1, 330), (130, 330), (7, 8200)])
@pytest.mark.parametrize("frozen", ["nothing", "weight", "input"])
@pytest.mark.parametrize("loss", [torch.sum, lambda output: output.mul_(2).sin().sum()])
def test_a_changed_layer_has_the_gradients_it_had(amd, rows, outputs, frozen, loss):
    plain, wide = nn.Linear(200, outputs), torch.randn(1, rows, 400)
    plain.weight.requires_grad_(frozen != "weight")

    def gradients(layer):
        hidden = wide.clone().requires_grad_(frozen != "input")
        loss(layer(hidden[..., ::2])).backward()
        return hidden.grad, layer.weight.grad, layer.bias.grad

    torch.testing.assert_close(gradients(changed(plain)), gradients(plain), atol=1e-4, rtol=1e-4)


def test_a_frozen_layer_does_not_keep_its_input(amd):
    layer = changed(nn.Linear(200, 330).requires_grad_(False))
    hidden = torch.randn(7, 200, requires_grad=True) * 2
    memory, output = weakref.ref(hidden.untyped_storage()), layer(hidden)
    del hidden
    assert output.requires_grad and memory() is None


def test_an_input_with_gaps_is_kept_without_them(amd):
    layer, kept = changed(nn.Linear(200, 330)), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        layer(torch.randn(7, 400)[:, :200])
    assert [each.is_contiguous() for each in kept] == [True, True]


def test_a_changed_layer_follows_autocast(amd):
    plain, hidden = nn.Linear(200, 330), torch.randn(7, 200).bfloat16()
    with torch.autocast("cpu"):
        assert torch.equal(changed(plain)(hidden), plain(hidden))


def test_a_changed_layer_compiles_into_one_graph(amd):
    plain, hidden = nn.Linear(200, 330), torch.randn(7, 200)
    compiled = torch.compile(changed(plain), backend="eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(hidden), plain(hidden))


MANY_LENGTHS = """
import psutil, torch
torch.backends.cpu.get_cpu_capability = lambda: "AVX512"
torch.cpu.get_capabilities = lambda: {"cpu_name": "AMD EPYC"}
from paceline._core.models.cpu_linear import cpu_linear

weight = torch.ones(12_000, 64, requires_grad=True)
before = psutil.Process().memory_info().rss
for rows in range(100, 300):
    cpu_linear(torch.ones(rows, 64, requires_grad=True), weight, None).sum().backward()
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.slow
def test_passes_of_many_lengths_do_not_fill_memory():
    env = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    grown_mib = int(subprocess.check_output([sys.executable, "-c", MANY_LENGTHS], env=env))
    assert grown_mib < 1000
