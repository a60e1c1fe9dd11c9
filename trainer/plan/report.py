"""A plan, as text."""

import json
from collections.abc import Iterator

from trainer.plan import estimates
from trainer.plan.dry_run import Trial
from trainer.plan.estimates import Plan, episodes_per_step
from trainer.plan.stand_ins import UNEVEN_ROUTING

CHECKED = (
    "Memory has been held against real runs on a CPU, and never against a GPU. No time has been measured. "
    "docs/plan.md has the assumptions."
)


def lines(trial: Trial, plan: Plan, gpu_name: str) -> Iterator[str]:
    model = trial.config.model
    yield f"{model.name}: {_count(plan.parameters)} parameters, up to {model.max_length:,} tokens"
    for section in (_trainer(trial, plan, gpu_name), _workers(plan), _costs(trial, plan), _verdict(plan)):
        yield ""
        yield from section
    yield CHECKED


def _trainer(trial: Trial, plan: Plan, gpu_name: str) -> Iterator[str]:
    trainer = trial.config.trainer
    yield f"Trainer: {trainer.ranks} x {gpu_name}, with micro-batches of {plan.micro_batch_tokens:,} tokens"
    for part, gib in sorted(plan.trainer_parts_gib.items(), key=lambda item: -item[1]):
        yield f"  {gib:7.2f} GiB  {part}"
    overhead = f", with {estimates.OVERHEAD_GIB:g} more left for CUDA and NCCL" if trial.gpu else ""
    yield f"  {plan.trainer_peak_gib:7.2f} GiB  at a rank's peak, of {plan.trainer_room_gib:.1f}{overhead}"
    if plan.trainer_host_gib:
        yield f"  {plan.trainer_host_gib:7.2f} GiB  offloaded to the host, for each rank"
    if trainer.expert_parallel > 1:
        yield f"  The busiest rank's experts are taken to get {UNEVEN_ROUTING:g} times their share of tokens."
    if not plan.takes_trees:
        yield "  This model takes no prefix trees, so each sequence is a pass of its own."


def _workers(plan: Plan) -> Iterator[str]:
    if not plan.has_workers:
        yield "Workers: none, since nothing is sampled"
        return
    weights, cache, tokens = plan.worker_weights_gib, plan.worker_cache_gib, plan.worker_cache_tokens
    yield f"Workers: {weights:.1f} GiB of weights and {cache:.1f} GiB of cache, on each rank"
    if tokens:
        yield (
            f"  A worker's cache holds {tokens:,} tokens: {plan.worker_longest_episodes:.1f} of the longest "
            f"episodes, or {tokens / plan.episode_tokens:.0f} of {plan.episode_tokens:,} tokens"
        )


def _costs(trial: Trial, plan: Plan) -> Iterator[str]:
    patch = f", and about {plan.patch_gb:.2f} GB a patch" if plan.patch_gb else ""
    yield f"Disk: {plan.checkpoint_gb:,.1f} GB a checkpoint, {plan.version_gb:,.1f} GB a whole version{patch}"
    if plan.step_s is not None:
        count = episodes_per_step(trial.config)
        yield f"A step: about {plan.step_s:,.0f} s, for {count} episodes of {plan.episode_tokens:,} tokens"
    if plan.has_workers:
        yield f"An update: about {plan.update_s:,.1f} s from the step until workers serve it"


def _verdict(plan: Plan) -> Iterator[str]:
    if plan.fits:
        yield "It fits."
        return
    if not plan.trainer_fits:
        short = plan.trainer_peak_gib - plan.trainer_room_gib
        yield f"It does not fit: a trainer rank is {short:.1f} GiB short."
    if not plan.workers_fit:
        yield "It does not fit: a worker cannot hold the weights and one episode of model.max_length."
    if not plan.changes:
        yield "No nearby layout fits. Try a lower model.max_length, trainer.lora or a larger GPU."
        return
    peak = f", at {plan.peak_with_changes_gib:.1f} GiB a rank" if plan.peak_with_changes_gib else ""
    yield f"It would with these{peak}:"
    yield from (f"  {key} = {json.dumps(value)}" for key, value in plan.changes.items())


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.1f}M"
