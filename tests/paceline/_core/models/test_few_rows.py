"""The product for a few rows is the plain one."""

import pytest
import torch
from torch import nn

from paceline._core.models import few_rows


@pytest.mark.parametrize(("cpu", "threads"), [("AVX512", 1), ("AVX2", 1), ("AVX2", 2)])
@pytest.mark.parametrize("rows", [1, 4, 5, 15, 16, 17, 24, 48, 256, 257])
@pytest.mark.parametrize(("outputs", "bias"), [(192, False), (128, True), (96, False), (50, True)])
@torch.no_grad()
def test_a_changed_layer_gives_what_it_gave(monkeypatch, cpu, threads, rows, outputs, bias):
    monkeypatch.setattr(few_rows, "_CPU", cpu)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layer, hidden = nn.Linear(40, outputs, bias), torch.randn(1, rows, 40)
    expected, names = layer(hidden), list(layer.state_dict())
    few_rows.speed_up_few_rows(layer)
    assert type(layer) is not nn.Linear and list(layer.state_dict()) == names
    torch.testing.assert_close(layer(hidden), expected)
    assert layer(hidden).is_contiguous()
