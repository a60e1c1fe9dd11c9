"""FLOPs, time, peak FLOP/s and memory use, for the trainer's throughput metrics."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from paceline._core.models.loading import attention_shape, widest_layer
from paceline._core.models.trees.structure import is_attention
from trainer.balancing import Costs
from trainer.hardware import GPUS
from trainer.model.lora_layers import Adapted
from trainer.packing import Packed


class FlopCounter:
    """Counts the arithmetic that a pass needs, without what recomputing adds.

    A recurrent layer's scan is left out, since it is a few percent of the layer's projections.
    """

    def __init__(self, model: Any) -> None:
        config, head = widest_layer(model), model.get_output_embeddings().weight
        tables = [each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)]
        outside = {id(head), *map(id, tables)}
        active_experts = getattr(config, "num_experts_per_tok", None)
        experts = {id(each): len(each) for each in model.parameters() if each.ndim == 3}
        for each in model.modules():
            if isinstance(each, Adapted) and each.is_stack:  # its factors hold all experts side by side
                experts |= dict.fromkeys(map(id, each.factors), len(each.factors[0]) // each.update.rank)
        self._per_token = 0.0
        for each in model.parameters():
            if id(each) not in outside:
                used_share = (
                    active_experts / experts[id(each)] if active_experts and id(each) in experts else 1
                )
                self._per_token += _flops_per_token(each) * used_share
        self._per_logit_row = _flops_per_token(head)
        heads, _, head_size = attention_shape(config)
        # In a hybrid, only some layers attend. Older models do so without the attention interface.
        attending = sum(map(is_attention, model.modules())) or config.num_hidden_layers
        self._per_pair = 12 * attending * heads * head_size

    def flops(self, packed: Packed) -> float:
        pairs = sum(int(run.positions.sum()) + len(run.positions) for run in packed.runs)
        rows = len(packed.reads.rows)
        return self._per_token * len(packed.token_ids) + self._per_logit_row * rows + self._per_pair * pairs

    @property
    def costs(self) -> Costs:
        return Costs(self._per_token, self._per_pair)


class PassTimer:
    """Adds up the time of passes, without making the host wait for a GPU after each."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._spans: list[tuple[Any, Any]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        started = self._now()
        yield
        self._spans.append((started, self._now()))

    def take_seconds(self) -> float:
        spans, self._spans = self._spans, []
        if not self._on_gpu:
            return sum(end - start for start, end in spans)
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in spans) / 1000

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((gpu.teraflops * 1e12 for known, gpu in GPUS.items() if known in name), None)


def memory_gib(device: torch.device) -> float:
    """On a GPU, the peak since the last call."""
    if device.type != "cuda":
        return psutil.Process().memory_info().rss / 2**30
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak / 2**30


def _flops_per_token(parameter: torch.Tensor) -> int:
    """Per weight, two each for the output, the input's gradient and the weight's own gradient."""
    return parameter.numel() * (6 if parameter.requires_grad else 4)
