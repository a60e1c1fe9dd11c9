"""The real learner's largest pass, as the first rank, on fake tensors."""

import contextlib
import functools
import logging
import math
import multiprocessing
import textwrap
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.models.loading import attention_shape, widest_layer
from paceline._core.models.trees import attention
from paceline._core.models.trees.blocks import tree_layout
from paceline._core.models.trees.fast_path import FastPath
from paceline._core.models.trees.structure import expert_stacks, is_attention
from paceline._core.models.trees.survey import AttentionKind
from paceline._core.wire import Sample
from trainer.balancing import Costs
from trainer.hardware import Gpu
from trainer.learner import Learner, Restore
from trainer.model import head
from trainer.model.policy import Policy
from trainer.model.varlen import LayOut, VarlenLayout
from trainer.packing import pack, whole_sequence
from trainer.parallel.sharding import release_gathered
from trainer.plan import meter, stand_ins
from trainer.plan.meter import Meter

_SHARED_TOKENS = 16
_WORTH_A_PASS = 1024


@dataclass(frozen=True)
class Trial:
    """What to size."""

    config: Config
    folder: Path
    gpu: Gpu | None
    share: float = 1.0
    """Of its GPU's memory, for the trainer."""


@dataclass(frozen=True)
class Sizes:
    """What a dry run found. Bytes are one rank's."""

    peak: dict[str, int]
    host_bytes: int
    tokens: int
    """Of the largest micro-batch."""
    usual_tokens: int
    recomputes: bool
    takes_trees: bool
    sent_bytes: dict[str, int]
    """In the largest pass."""
    costs: Costs
    parameters: int
    trained: int
    attention: list[AttentionKind]
    latent_size: int
    """What latent attention caches for a token in a layer; 0 without."""
    experts: int

    @property
    def heads(self) -> int:
        """What a count of ranks that share attention must divide; 0 without attention."""
        return math.gcd(*(each.heads for each in self.attention))


def dry_runs(*trials: Trial) -> list[Sizes]:
    """Each in a process of its own, since a process group and the meter last as long as that."""
    with contextlib.ExitStack() as stack:
        fork = multiprocessing.get_context("fork")
        jobs = [stack.enter_context(ProcessPoolExecutor(1, fork)).submit(_explained, each) for each in trials]
        return [job.result() for job in jobs]


def _explained(trial: Trial) -> Sizes:
    try:
        return _dry_run(trial)
    except FatalError:
        raise
    except Exception as error:  # some models need the values of their tensors
        reason = f"{type(error).__name__}: {textwrap.shorten(str(error), 300)}"
        raise FatalError(f"the model of {trial.folder} cannot be run on fake tensors: {reason}") from None


def _dry_run(trial: Trial) -> Sizes:
    logging.disable()
    warnings.simplefilter("ignore")
    # A CPU's small blocks would take hours here.
    head.BLOCK_LOGITS["cpu"] = head.BLOCK_LOGITS["cuda"] // (1 if trial.gpu else 8)
    config, on_host = trial.config, {meter.OFFLOADED}
    if config.trainer.cpu_offload:
        on_host |= {meter.WEIGHTS, meter.OPTIMIZER, meter.GRADIENTS}
    bytes_of = Meter(on_host if trial.gpu else set())
    learner = _DryLearner(trial, bytes_of)
    policy = learner.policy
    with bytes_of.making(meter.GRADIENTS):  # as after a step's first pass
        for each in policy.parameters():
            each.grad = torch.zeros_like(each) if each.requires_grad else None
    longest = config.model.max_length - 1
    largest_group = max(map(config.train.group_size_of, config.train.envs), default=config.train.group_size)
    in_a_step = config.train.groups_per_step * largest_group * longest
    tokens = max(longest, min(policy.budget.capacity, in_a_step))
    kept = policy.kept_tokens * config.trainer.context_parallel
    bytes_of.forget_peak()
    # The longest pass that keeps its activations may take more than a longer one that does not.
    for size in (int(kept), tokens) if _WORTH_A_PASS <= kept < tokens else (tokens,):
        bytes_of.sent.clear()
        with bytes_of.making(meter.ACTIVATIONS):
            learner.accumulate(list(_samples(size, longest)))
    shape = widest_layer(policy.model)
    latent = getattr(shape, "kv_lora_rank", None)
    return Sizes(
        peak=dict(+bytes_of.at_peak),
        host_bytes=bytes_of.host_peak,
        tokens=tokens,
        usual_tokens=policy.budget.preferred,
        recomputes=kept < policy.budget.preferred,
        takes_trees=policy.takes_trees,
        sent_bytes=dict(bytes_of.sent),
        costs=learner.flop_counter.costs,
        parameters=sum(each.numel() for name, each in policy.named_parameters() if ".lora_" not in name),
        trained=sum(each.numel() for each in policy.parameters() if each.requires_grad),
        attention=list(_attention_kinds(policy.model).values()),
        latent_size=latent + shape.qk_rope_head_dim if latent else 0,
        experts=max((vars(each)["num_experts"] for each in expert_stacks(policy.model).values()), default=0),
    )


def _samples(tokens: int, longest: int) -> Iterator[Sample]:
    """As long as samples may be, with loss on every token, and almost nothing shared."""
    shared, branch = 0, 0
    while tokens > 0:
        added = min(tokens, longest - shared)
        yield whole_sequence([0] * shared + [branch] * (added + 1))
        tokens, shared, branch = tokens - added, min(_SHARED_TOKENS, longest // 2), branch + 1


class _DryLearner(Learner):
    def __init__(self, trial: Trial, bytes_of: Meter) -> None:
        self._trial, self._meter = trial, bytes_of
        super().__init__(
            trial.config, stand_ins.PretendRanks(trial.config.trainer.ranks, trial.gpu, trial.share)
        )

    def _load_models(self, restore: Restore | None) -> tuple[Policy, Policy | None]:
        config, dtype = self._config, getattr(torch, self._config.model.dtype)
        load = functools.partial(_DryPolicy, self._meter, self._trial.folder, config, self._ranks, dtype)
        models = load(), load(frozen=True) if config.trainer.loss.kl else None
        self._meter.part = meter.OPTIMIZER
        return models


class _DryPolicy(Policy):
    """Takes the fast path unless the model fails on it, as the checks of results need values."""

    _dispatcher = stand_ins.UnevenDispatcher

    def __init__(self, bytes_of: Meter, *args: Any, **kwargs: Any) -> None:
        self._meter = bytes_of
        bytes_of.stop()  # the meta model and the meshes are real
        super().__init__(*args, **kwargs)

    def _open_weights(self, folder: Path) -> Any:
        return stand_ins.NoWeights()

    def _fill(self, weights: Any, restore: Any) -> None:
        _ = self.parallel.context_group
        self._meter.start()
        self._meter.part = meter.WEIGHTS
        self._allocate()
        self._meter.part = meter.ACTIVATIONS

    def _choose_path(self) -> FastPath | None:
        path, kinds = FastPath(self.model), _attention_kinds(self.model)
        if self._ranks.has_gpu:
            stand_ins.use_delta_rule_kernel(path.mixers.modules)
        path.mixers.find_problem = lambda call, config: None
        for module, kind in kinds.items():
            vars(module)["attention_kind"] = kind
        path.use_attention(attention.NAME)
        self.takes_trees, self._lay_out, self.replay = bool(kinds or path.mixers.modules), tree_layout, None
        try:
            self._short_pass()
        except Exception:  # as in the real check
            self.takes_trees = False
        if not self.takes_trees:
            path.leave("")
            self._short_pass()
        return path if self.takes_trees else None

    def _short_pass(self) -> None:
        outputs: list[torch.Tensor] = []
        with (
            torch.no_grad(),
            self.model.get_output_embeddings().register_forward_hook(
                lambda _, __, logits: outputs.append(logits)
            ),
            self.model.register_forward_hook(lambda _, __, output: outputs.append(output.logits)),
        ):
            self(pack([whole_sequence(list(range(9)))], self.device), through_model=True)
        release_gathered(self)
        self._keeps_logits = outputs[0] is outputs[-1]

    def _fastest_layout(self) -> LayOut:
        return functools.partial(VarlenLayout, uses_cudnn=True)

    def _head_is_plain(self) -> bool:
        return self._keeps_logits and self.model.base_model is not self.model

    def _find_idle_weights(self, trial_tokens: int) -> None:
        pass


def _attention_kinds(model: Any) -> dict[nn.Module, AttentionKind]:
    heads, key_heads, size = attention_shape(widest_layer(model))
    return {
        each: AttentionKind(heads, key_heads, size, size, getattr(each, "sliding_window", None))
        for each in model.modules()
        if is_attention(each)
    }
