"""Finds settings with which a run fits. A rough rule picks them, and a dry run confirms them."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from msgspec.structs import replace

from paceline._core.config.schema import TrainerConfig
from trainer.plan import meter
from trainer.plan.dry_run import Sizes, Trial, dry_runs
from trainer.plan.estimates import GIB, Plan, make_plan

_POWERS_OF_TWO = [2**power for power in range(7)]
_GPUS_PER_NODE = 8
_MARGINS = (0.95, 0.7)
"""A close guess and a safe one, which are tried at the same time."""


def advise(trial: Trial, sizes: Sizes, plan: Plan) -> None:
    """Fills in the plan's `changes`, unless nothing that it tries fits."""
    changes: dict[str, int | bool] = {}
    if not plan.workers_fit:
        if not (ranks := _worker_ranks(trial, sizes, plan)):
            return
        changes["inference.vllm.tensor_parallel"] = ranks
    if not plan.trainer_fits:
        if not (found := _fitting_trainer(trial, sizes, plan)):
            return
        trainer, plan.peak_with_changes_gib = found
        for key in trainer.__struct_fields__:
            if (value := getattr(trainer, key)) != getattr(trial.config.trainer, key):
                changes[f"trainer.{key}"] = value
    plan.changes = changes


def _worker_ranks(trial: Trial, sizes: Sizes, plan: Plan) -> int | None:
    inference, heads = trial.config.inference, math.gcd(*(each.heads for each in sizes.attention))
    for ranks in _POWERS_OF_TWO:
        wider = replace(inference, vllm=replace(inference.vllm, tensor_parallel=ranks))
        changed = dataclasses.replace(trial, config=replace(trial.config, inference=wider))
        if not heads % ranks and make_plan(changed, sizes, plan.episode_tokens).workers_fit:
            return ranks
    return None


def _fitting_trainer(trial: Trial, sizes: Sizes, plan: Plan) -> tuple[TrainerConfig, float] | None:
    room = plan.trainer_room_gib * GIB
    chosen: list[TrainerConfig] = []
    for margin in _MARGINS:
        likely = (x for x in _candidates(trial, sizes) if _rough_peak(x, trial, sizes) <= margin * room)
        chosen += itertools.islice((each for each in likely if each not in chosen), 1)
    trials = [dataclasses.replace(trial, config=replace(trial.config, trainer=each)) for each in chosen]
    for trainer, found in zip(chosen, dry_runs(*trials), strict=True):
        if (peak := sum(found.peak.values())) <= room:
            return trainer, round(peak / GIB, 3)
    return None


def _candidates(trial: Trial, sizes: Sizes) -> Iterator[TrainerConfig]:
    """More ranks come last, and offloading before that."""
    now, heads = trial.config.trainer, math.gcd(*(each.heads for each in sizes.attention))
    if now.recompute is False:
        now = replace(now, recompute=True)
    if now.micro_batch_tokens:
        now = replace(now, micro_batch_tokens=trial.config.model.max_length)
    offloading = (now.offload_activations, True) if trial.gpu else (False,)
    for factor, replicas, offloads in itertools.product(_POWERS_OF_TWO, (now.replicas, 1), offloading):
        ranks = now.ranks * factor
        nodes = max(now.nodes, ranks // max(_GPUS_PER_NODE, now.ranks_per_node))
        nodes = nodes if not ranks % nodes else now.nodes * factor
        experts = now.expert_parallel
        if sizes.experts:
            experts = max(experts, math.gcd(sizes.experts, ranks // replicas, ranks // nodes))
        for context in (now.context_parallel * each for each in _POWERS_OF_TWO):
            if context == now.context_parallel or (
                sizes.takes_trees and not heads % context and not ranks % context
            ):
                layout = {"ranks": ranks, "nodes": nodes, "replicas": replicas}
                yield replace(
                    now,
                    **layout,
                    context_parallel=context,
                    expert_parallel=experts,
                    offload_activations=offloads,
                )


def _rough_peak(trainer: TrainerConfig, trial: Trial, sizes: Sizes) -> float:
    """Scales the parts of a measured peak."""
    was, peak = trial.config.trainer, sizes.peak
    state = sum(peak.get(part, 0) for part in (meter.WEIGHTS, meter.OPTIMIZER, meter.GRADIENTS))
    state_share = was.ranks * trainer.replicas / (trainer.ranks * was.replicas)
    gathered_share = 0.5 if trainer.expert_parallel > was.expert_parallel else 1
    longest = trial.config.model.max_length
    active_share = was.context_parallel / trainer.context_parallel * min(1, longest / sizes.tokens)
    if trainer.offload_activations > was.offload_activations:
        active_share *= 0.6
    if trainer.recompute != was.recompute:
        active_share *= 0.1
    return (
        state * state_share
        + peak.get(meter.GATHERED, 0) * gathered_share
        + peak[meter.ACTIVATIONS] * active_share
    )
