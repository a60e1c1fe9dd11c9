"""The rules for the trainer's counts of ranks. Each message names the counts that would do."""

import math
from collections.abc import Iterator
from typing import Any

from paceline._core.config.schema import TrainerConfig
from paceline._core.config.tree import Key
from paceline._core.model_description import size_under, text_config

_EXPERT_COUNTS = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")


def parallel_problems(trainer: TrainerConfig, model: dict[str, Any]) -> Iterator[tuple[Key, str]]:
    """`model` is its config.json, or empty if that is not on this machine. The trainer then checks again."""
    ranks, text = trainer.ranks, text_config(model)
    of_ranks = f"trainer.ranks = {ranks}, which counts all nodes' ranks"
    for key in ("nodes", "replicas"):
        yield from _must_divide(trainer, key, {of_ranks: ranks})
    wholes = {of_ranks: ranks}
    if heads := size_under(text, "num_attention_heads", "n_head"):
        wholes[f"the model's {heads} heads"] = heads
    yield from _must_divide(trainer, "context_parallel", wholes)
    wholes = {of_ranks: ranks}
    if not ranks % trainer.replicas:
        wholes[f"the {ranks // trainer.replicas} ranks of a replica"] = ranks // trainer.replicas
    if experts := size_under(text, *_EXPERT_COUNTS):
        wholes[f"the model's {experts} experts"] = experts
    yield from _must_divide(trainer, "expert_parallel", wholes)
    if model and "expert" not in str(model):
        for key, is_set in {
            "expert_parallel": trainer.expert_parallel > 1,
            "router_replay": trainer.router_replay,
        }.items():
            if is_set:
                yield ("trainer", key), "needs a model with experts"
    if trainer.offload_activations and trainer.recompute is False:
        yield (
            ("trainer", "offload_activations"),
            "moves the inputs of recomputed layers, but trainer.recompute is false",
        )


def dividing_counts(*wholes: int) -> str:
    common = math.gcd(*wholes)
    small = [count for count in range(1, min(math.isqrt(common), 1 << 12) + 1) if not common % count]
    return "these would do: " + ", ".join(map(str, sorted({*small, *(common // each for each in small)})))


def _must_divide(trainer: TrainerConfig, key: str, wholes: dict[str, int]) -> Iterator[tuple[Key, str]]:
    if undivided := [name for name, whole in wholes.items() if whole % getattr(trainer, key)]:
        yield ("trainer", key), f"must divide {undivided[0]}; {dividing_counts(*wholes.values())}"
