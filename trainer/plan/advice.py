"""Finds settings with which a run fits. A rough rule picks them, and a dry run confirms them."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from paceline._core.config.schema import Config, Table, TrainerConfig
from trainer.plan import meter
from trainer.plan.dry_run import Sizes, Trial, dry_runs
from trainer.plan.estimates import GIB, Plan, gpu_shares, make_plan

_POWERS_OF_TWO = [2**power for power in range(7)]
_GPUS_PER_NODE = 8
_MARGINS = (0.95, 0.7)
"""A close guess and a safe one, which are tried at the same time."""


def advise(trial: Trial, sizes: Sizes, plan: Plan) -> None:
    """Fills in the plan's `changes`, unless nothing that it tries fits."""
    widened = trial if plan.workers_fit else _with_wider_workers(trial, sizes)
    if not widened:
        return
    if plan.trainer_fits and widened.share >= trial.share:
        plan.changes = dict(_differences(trial.config, widened.config))
        return
    chosen: list[Trial] = []
    for margin in _MARGINS:
        for trainer in _candidates(trial, sizes):
            candidate = _placed(trial, replace(widened.config, trainer=trainer))
            room = make_plan(candidate, sizes, 1).trainer_room_gib * GIB
            if candidate not in chosen and _rough_peak(trainer, trial, sizes) <= margin * room:
                chosen.append(candidate)
                break
    for candidate, found in zip(chosen, dry_runs(*chosen), strict=True):
        if (changed := make_plan(candidate, found, plan.episode_tokens)).fits:
            plan.changes = dict(_differences(trial.config, candidate.config))
            plan.peak_with_changes_gib = changed.trainer_peak_gib
            return


def _with_wider_workers(trial: Trial, sizes: Sizes) -> Trial | None:
    inference, heads = trial.config.inference, sizes.heads
    for ranks in _POWERS_OF_TWO:
        wider = replace(
            inference, engine="vllm", gpus=[], vllm=replace(inference.vllm, tensor_parallel=ranks)
        )
        changed = _placed(trial, replace(trial.config, inference=wider))
        if not heads % ranks and ranks <= _node_size(trial) and make_plan(changed, sizes, 1).workers_fit:
            return changed
    return None


def _placed(trial: Trial, config: Config) -> Trial:
    """The trial with this config, and with the nodes and the address that its counts need."""
    trainer, slurm, workers = config.trainer, config.slurm, config.inference.workers
    if trainer.ranks_per_node != len(trainer.gpus):
        trainer = replace(trainer, gpus=[])
    if trainer.nodes > 1 and not (trainer.address or slurm):
        trainer = replace(trainer, address="FIRST-NODE:29500")
    gpus = workers * config.inference.ranks_per_worker
    if slurm and (slurm.worker_nodes or trainer.nodes > 1 or trainer.ranks + gpus > _node_size(trial)):
        on_a_node = max(1, _node_size(trial) // config.inference.ranks_per_worker)
        slurm = replace(slurm, worker_nodes=max(slurm.worker_nodes, math.ceil(workers / on_a_node)))
    config = replace(config, trainer=trainer, slurm=slurm)
    return dataclasses.replace(trial, config=config, share=gpu_shares(config)[0])


def _node_size(trial: Trial) -> int:
    slurm = trial.config.slurm
    return (slurm and slurm.gpus_per_node) or max(_GPUS_PER_NODE, trial.config.trainer.ranks_per_node)


def _differences(before: Any, after: Any, table: str = "") -> Iterator[tuple[str, Any]]:
    for key in after.__struct_fields__:
        old, new = getattr(before, key), getattr(after, key)
        if isinstance(new, Table):
            yield from _differences(old, new, f"{table}{key}.")
        elif new != old:
            yield table + key, new


def _candidates(trial: Trial, sizes: Sizes) -> Iterator[TrainerConfig]:
    """More ranks come last, and offloading before that."""
    now, heads = trial.config.trainer, sizes.heads
    if now.recompute is False:
        now = replace(now, recompute=True)
    if sizes.takes_trees and sizes.tokens > trial.config.model.max_length:
        now = replace(now, micro_batch_tokens=trial.config.model.max_length)
    offloading = (now.offload_activations, True) if trial.gpu else (False,)
    for factor, replicas, offloads in itertools.product(_POWERS_OF_TWO, (now.replicas, 1), offloading):
        ranks = now.ranks * factor
        nodes = max(now.nodes, math.ceil(ranks / _node_size(trial)))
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
