"""What follows from a dry run's sizes: whether they fit, the workers' cache, disk space and times."""

import math
import statistics
from typing import Any

import msgspec
import psutil

from paceline._core.config.schema import Config
from paceline._core.process.gpus import SHARE_OF_OWN_GPU, GpuPlan
from trainer.plan.dry_run import Sizes, Trial

GIB = 2**30
OVERHEAD_GIB = 6.0
"""On a GPU, beside tensors: CUDA's context, NCCL's buffers and the allocator's gaps."""
SHARE_OF_PEAK, BUSY_SHARE = 0.4, 0.9
NETWORK_BYTES_PER_S, DISK_BYTES_PER_S = 50e9, 2e9

_WORKER_OVERHEAD_GIB = 5.0
_USABLE_LINK_SHARE = 0.6
_STATE_BYTES = 12  # a weight and two moments in float32
# From benchmarks/weight_projection.py: a patch's bytes, and the seconds of its stages, for each value.
_PATCH_BYTES = 0.03
_COMPARE_S, _WORKER_S = 0.5e-9, 0.35e-9


class Plan(msgspec.Struct, kw_only=True):
    """The result. Its fields are the keys of `paceline plan --json`."""

    fits: bool
    trainer_peak_gib: float
    trainer_parts_gib: dict[str, float]
    trainer_room_gib: float
    """What the peak must stay under."""
    trainer_host_gib: float
    micro_batch_tokens: int
    takes_trees: bool
    parameters: int
    worker_weights_gib: float
    worker_cache_gib: float
    worker_cache_tokens: int | None
    worker_longest_episodes: float | None
    checkpoint_gb: float
    version_gb: float
    patch_gb: float | None
    episode_tokens: int
    step_s: float | None
    update_s: float
    has_workers: bool = True
    changes: dict[str, Any] = {}
    """If it does not fit, settings with which it would."""
    peak_with_changes_gib: float | None = None

    @property
    def trainer_fits(self) -> bool:
        return self.trainer_peak_gib <= self.trainer_room_gib

    @property
    def workers_fit(self) -> bool:
        holds_an_episode = self.worker_cache_gib > 0 and (self.worker_longest_episodes or 1) >= 1
        return holds_an_episode or not self.has_workers


def gpu_shares(config: Config) -> tuple[float, float]:
    """The trainer's and a worker's share of a GPU. They share one only where [slurm] leaves too few."""
    if not (config.slurm and config.slurm.gpus_per_node) or config.slurm.worker_nodes:
        return 1.0, SHARE_OF_OWN_GPU
    gpus = GpuPlan(config, list(map(str, range(config.slurm.gpus_per_node))), with_trainer=True)
    return gpus.trainer_share, gpus.memory_share(0) or SHARE_OF_OWN_GPU


def episodes_per_step(config: Config) -> int:
    train = config.train
    sizes = [train.group_size_of(name) for name in train.envs] or [train.group_size]
    weights = [env.weight for env in train.envs.values()] or None
    return round(train.groups_per_step * statistics.fmean(sizes, weights))


def make_plan(trial: Trial, sizes: Sizes, episode_tokens: int) -> Plan:
    config, width = trial.config, 2 if trial.config.model.dtype == "bfloat16" else 4
    if trial.gpu:
        room = trial.gpu.memory_gib * trial.share - OVERHEAD_GIB
        for_worker = trial.gpu.memory_gib * gpu_shares(config)[1] - _WORKER_OVERHEAD_GIB
    else:  # the trainer's ranks get two thirds of the machine
        third = psutil.virtual_memory().total / GIB / 3
        room, for_worker = 2 * third / config.trainer.ranks_per_node, third / max(1, config.inference.workers)
    weights = sizes.parameters * width / GIB / config.inference.ranks_per_worker
    cache, episode_bytes = max(0.0, for_worker - weights), _cache_values(config, sizes) * width
    if config.inference.cache_tokens and config.inference.engine == "embedded":
        cache = (
            min(cache, config.inference.cache_tokens * episode_bytes / config.model.max_length / GIB) or cache
        )
    episodes = cache * GIB / episode_bytes if episode_bytes else None
    patch_bytes = _patch_bytes(config, sizes)
    plan = Plan(
        fits=False,
        trainer_peak_gib=round(sum(sizes.peak.values()) / GIB, 3),
        trainer_parts_gib={part: round(size / GIB, 3) for part, size in sizes.peak.items()},
        trainer_room_gib=round(room, 3),
        trainer_host_gib=round(sizes.host_bytes / GIB, 3),
        micro_batch_tokens=sizes.tokens,
        takes_trees=sizes.takes_trees,
        parameters=sizes.parameters,
        worker_weights_gib=round(weights, 3),
        worker_cache_gib=cache,
        worker_cache_tokens=None if episodes is None else round(episodes * config.model.max_length),
        worker_longest_episodes=episodes,
        checkpoint_gb=sizes.trained * _STATE_BYTES / 1e9,
        version_gb=sizes.parameters * width / 1e9,
        patch_gb=patch_bytes / 1e9 if patch_bytes else None,
        episode_tokens=episode_tokens,
        has_workers=config.needs_workers,
        step_s=_step_seconds(trial, sizes, episode_tokens),
        update_s=_update_seconds(config, sizes, patch_bytes or sizes.parameters * width, bool(patch_bytes)),
    )
    plan.fits = plan.trainer_fits and plan.workers_fit
    return plan


def _cache_values(config: Config, sizes: Sizes) -> int:
    """On one of a worker's ranks, for an episode of the greatest length. Key heads are copied if too few."""
    length, total = config.model.max_length, 0
    for kind in sizes.attention:
        per_token = sizes.latent_size or -(-kind.key_heads // config.inference.ranks_per_worker) * (
            kind.size + kind.value_size
        )
        total += per_token * min(length, kind.window or length)
    return total


def _patch_bytes(config: Config, sizes: Sizes) -> float | None:
    if not config.inference.deltas:
        return None
    if config.trainer.lora:
        return 4 * sizes.trained
    return _PATCH_BYTES * sizes.parameters if config.model.dtype == "bfloat16" else None


def _step_seconds(trial: Trial, sizes: Sizes, episode_tokens: int) -> float | None:
    """Gathering overlaps the arithmetic, and exchanges do not."""
    if not trial.gpu:
        return None
    trainer, episodes = trial.config.trainer, episodes_per_step(trial.config)
    flops = episodes * (sizes.costs.per_token * episode_tokens + sizes.costs.per_pair * episode_tokens**2 / 2)
    rate = trainer.ranks * trial.gpu.teraflops * 1e12 * SHARE_OF_PEAK
    arithmetic = flops * (4 / 3 if sizes.recomputes else 1) / rate
    tokens = episodes * episode_tokens * trainer.context_parallel / trainer.ranks
    rounds = math.ceil(tokens / max(sizes.usual_tokens, episode_tokens))

    def seconds(kind: str, among: int) -> float:
        assert trial.gpu
        link = trial.gpu.link_bytes_per_s * _USABLE_LINK_SHARE
        speed = link if among <= trainer.ranks_per_node else NETWORK_BYTES_PER_S
        return sizes.sent_bytes.get(kind, 0) * (among - 1) / among / speed

    gathering = rounds * seconds("gathered", trainer.ranks // trainer.replicas)
    exchanging = (
        tokens / sizes.tokens * seconds("exchanged", max(trainer.context_parallel, trainer.expert_parallel))
    )
    return (max(arithmetic, gathering) + exchanging) / BUSY_SHARE


def _update_seconds(config: Config, sizes: Sizes, nbytes: float, is_patch: bool) -> float:
    """Every node of the trainer writes, and then every worker reads all."""
    moving = nbytes / DISK_BYTES_PER_S * (1 + 1 / config.trainer.nodes)
    if not is_patch:
        return moving
    return moving + sizes.parameters * (
        _COMPARE_S / config.trainer.ranks + _WORKER_S / config.inference.ranks_per_worker
    )
