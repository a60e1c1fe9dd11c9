"""Gradients and the optimizer step."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from paceline._core.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from paceline._core.arrays import SUPERVISED, TEACHER_WEIGHTS, count
from paceline._core.config.losses import resolved_loss
from paceline._core.config.schema import Config
from paceline._core.hub import adapter_and_base, model_folder
from paceline._core.models.idle_cores import IdleCores
from paceline._core.models.loading import weight_tensors
from paceline._core.models.precision import compute_dtype
from paceline._core.models.trees.attention import to_device
from paceline._core.models.trees.structure import decoder_layers
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import ADAPTER_FILES, StepResult, newest_version, version_folder
from paceline._core.wire import Sample
from trainer.balancing import Balancer, MicroBatches
from trainer.loss import divergence, token_loss
from trainer.model.lora import EarlierAdapter
from trainer.model.policy import Policy
from trainer.objectives import tokens_of
from trainer.packing import pack, whole_sequence
from trainer.parallel.layout import by_mesh, local
from trainer.ranks import Ranks
from trainer.throughput import FlopCounter, PassTimer, memory_gib, peak_flops

log = logging.getLogger(__name__)

Restore = Callable[[dict[str, Any]], None]
"""Loads a checkpoint into any part of `Learner.state`."""

_SUMS = (
    *("loss", "mismatch", "clipped", "entropy", "reference_kl", "episodes"),
    *("sft_loss", "sft_tokens", "teacher_kl", "teacher_tokens"),
    *("loss_tokens", "sample_tokens", "computed_tokens", "flops", "replayed_tokens", "rerouted_tokens"),
)


class Learner:
    """The model and its optimizer. Every rank must make the same calls in the same order."""

    def __init__(self, config: Config, ranks: Ranks, restore: Restore | None = None) -> None:
        self._config, self._ranks, trainer = config, ranks, config.trainer
        self._token_loss, self._normalize = token_loss(trainer.loss), resolved_loss(trainer.loss).normalize
        self.policy, self._reference = self._load_models(restore)
        # Compiled code would be compiled anew for each count of threads.
        borrows_cores = ranks.device.type == "cpu" and not trainer.compile
        self._idle_cores = IdleCores(decoder_layers(self.policy.model), is_wanted=borrows_cores)
        self.flop_counter = FlopCounter(self.policy.model)
        self.balancer = Balancer(self.policy.parallel.groups, self.policy.budget, self.flop_counter.costs)
        self._parameters = {
            name: each for name, each in self.policy.model.named_parameters() if each.requires_grad
        }
        self._optimizer = torch.optim.AdamW(
            [{"params": each} for each in by_mesh(self._parameters.values())],
            trainer.lr,
            trainer.betas,
            weight_decay=trainer.weight_decay,
            fused=True,
        )
        for parameter in self._parameters.values():  # made now, so that a checkpoint can load into them
            self._optimizer.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        if restore:
            restore(self.state() if trainer.lora else {"optimizer": self.state()["optimizer"]})
        self._sums = torch.zeros(len(_SUMS), dtype=torch.float64, device=ranks.device)
        self._timer = PassTimer(ranks.device)

    def _load_models(self, restore: Restore | None) -> tuple[Policy, Policy | None]:
        """The policy, and the reference model if the loss has one."""
        config, ranks = self._config, self._ranks
        folder, dtype = model_folder(config.model.name), compute_dtype(config.model, ranks.device)
        log.info("training on %s in %s", ranks.device, dtype)
        load = functools.partial(Policy, folder, config, ranks, dtype)
        if config.trainer.lora:
            policy = load(earlier=_earlier_adapter(config, ranks))
        else:
            policy = load(restore=(lambda weights: restore({"model": weights})) if restore else None)
        return policy, load(frozen=True) if config.trainer.loss.kl else None

    def state(self) -> dict[str, Any]:
        """The live tensors that a checkpoint holds. Frozen ones come from the base model."""
        moments = {name: self._optimizer.state[each] for name, each in self._parameters.items()}
        tensors = weight_tensors(self.policy.model)
        return {"model": {name: tensors[name] for name in self._parameters}, "optimizer": moments}

    def accumulate(self, samples: list[Sample]) -> None:
        """Adds a micro-batch's gradients. An empty one still runs, as other ranks need this one's shards."""
        with self._idle_cores.borrowed(), self._timer.running():
            self._accumulate(samples)

    def _accumulate(self, samples: list[Sample]) -> None:
        batch = samples or [whole_sequence([0, 0])]
        reference = self._reference.logprobs(batch) if self._reference else None
        packed = pack(batch, self._ranks.device)
        scores, entropy = self.policy.score(packed)
        tokens, teacher_kl = tokens_of(packed, scores)
        logprobs, supervised = tokens.logprobs, tokens.arrays[SUPERVISED]
        losses, clipped = self._token_loss(tokens) if samples else (logprobs * 0, logprobs)
        kl = divergence(reference - logprobs) if reference is not None and samples else losses.new_zeros(())
        kl = kl * (1 - supervised)  # the estimate holds only for sampled tokens
        losses = losses + self._config.trainer.loss.kl * kl
        loss = (losses * packed.episode_shares if self._normalize == "sequences" else losses).sum()
        loss.backward()
        if samples and self.policy.parallel.is_first_of_group:  # the others have the same loss
            values = [loss, divergence(tokens.log_ratio), clipped, entropy[: len(logprobs)], kl]
            values += [packed.episode_shares, -logprobs * supervised, supervised]
            values += [teacher_kl, tokens.arrays[TEACHER_WEIGHTS] != 0]
            counts = [len(logprobs), sum(count(each.token_ids) for each in samples), len(packed.token_ids)]
            sums = torch.stack([each.detach().sum(dtype=torch.float64) for each in values])
            known = to_device(np.array([*counts, self.flop_counter.flops(packed), 0, 0]), sums.device)
            self._sums += torch.cat([sums, known])
        if self.policy.replay:
            self._sums[-2:] += self.policy.replay.counts()

    def finish_gradients(self, in_optimizer: bool = False) -> tuple[StepResult, float]:
        """Divides the summed gradients by the step's denominator, and clips them. Also gives the FLOPs.

        With `in_optimizer`, unsharded gradients are only scaled as the optimizer reads them. Sharded ones
        may need a scale for each mesh.
        """
        trainer, ranks, parallel = self._config.trainer, self._ranks, self.policy.parallel
        parts = by_mesh(each.grad for each in self._parameters.values() if each.grad is not None)
        # FSDP has divided each gradient by the count of ranks that it is sharded over.
        gradients = [([local(each) for each in part], parallel.reduced_over(part[0])) for part in parts]
        own_square = self._sums.new_zeros(1)
        for own, divisor in gradients:
            parallel.sum_over_replicas(own)
            own_square += (torch.nn.utils.get_total_norm(own, foreach=True).to(own_square) * divisor).square()
        *totals, squared_norm = ranks.all_reduce(torch.cat([self._sums, own_square]))
        sums = dict(zip(_SUMS, totals, strict=True))
        self._sums.zero_()
        if not (tokens := sums["loss_tokens"]):
            return StepResult(), 0.0
        denominator = tokens if self._normalize == "tokens" else sums["episodes"]
        if self._normalize == "constant":
            denominator *= self._config.train.sampling.max_tokens or self._config.model.max_length
        norm = math.sqrt(squared_norm / parallel.replicas) / denominator
        scale = trainer.max_grad_norm / max(norm, trainer.max_grad_norm) / denominator
        if in_optimizer and not self.policy.is_sharded:
            # As for torch's GradScaler, the fused kernel divides by this. That spares a pass over memory.
            self._optimizer.grad_scale = own_square.new_tensor(scale).reciprocal().float()  # type: ignore[attr-defined]
        else:
            for own, divisor in gradients:
                torch._foreach_mul_(own, scale * divisor)
        replayed, sampled = sums["replayed_tokens"], max(1, tokens - sums["sft_tokens"])
        result = StepResult(
            loss=_finite(sums["loss"] / denominator),
            grad_norm=_finite(norm),
            mismatch=_finite(sums["mismatch"] / sampled),
            entropy=_finite(sums["entropy"] / tokens),
            reference_kl=_finite(sums["reference_kl"] / sampled) if self._reference else None,
            teacher_kl=_mean(sums["teacher_kl"], sums["teacher_tokens"]),
            sft_loss=_mean(sums["sft_loss"], sums["sft_tokens"]),
            clipped_share=sums["clipped"] / sampled,
            rerouted_share=sums["rerouted_tokens"] / replayed if replayed else None,
            loss_tokens=int(tokens),
            sample_tokens=int(sums["sample_tokens"]),
            computed_tokens=int(sums["computed_tokens"]),
            non_finite=not math.isfinite(norm),
        )
        return result, sums["flops"]

    def step(self, lr: float) -> StepResult:
        device = self._ranks.device
        with self._idle_cores.borrowed(), self._timer.running():
            result, flops = self.finish_gradients(in_optimizer=True)
            if result.changed_weights:
                for group in self._optimizer.param_groups:
                    group["lr"] = lr
                self._optimizer.step()
            self._optimizer.zero_grad()
        result.train_s = self._timer.take_seconds()  # this waits for the GPU, as the publisher needs
        result.lr, result.memory_gib = lr, memory_gib(device)
        result.tokens_per_s = result.sample_tokens / result.train_s
        if peak := peak_flops(device):
            result.mfu = flops / (result.train_s * peak * self._ranks.count)
        return result

    def cross_entropy(self, rounds: list[MicroBatches]) -> float | None:
        """The mean of -log p over the loss tokens of these rounds, without gradients."""
        parallel, sums = self.policy.parallel, self._sums.new_zeros(2)
        with self._idle_cores.borrowed():
            for micro_batches in rounds:
                samples = micro_batches[parallel.group]
                logprobs = self.policy.logprobs(samples or [whole_sequence([0, 0])])
                if samples and parallel.is_first_of_group:
                    sums[0] -= logprobs.sum(dtype=torch.float64)
                    sums[1] += len(logprobs)
        return _mean(*self._ranks.all_reduce(sums))


def _earlier_adapter(config: Config, ranks: Ranks) -> EarlierAdapter | None:
    if found := adapter_and_base(config.model.name):
        adapter, base = found
        return EarlierAdapter(adapter / ADAPTER_WEIGHTS, adapter / ADAPTER_CONFIG, base)
    run = RunFolder(config.run.dir)
    if version := int(ranks.broadcast(b"%d" % newest_version(run))):
        weights_file, config_file = (version_folder(run, version) / name for name in ADAPTER_FILES)
        return EarlierAdapter(weights_file, config_file)
    return None


def _mean(total: float, count: float) -> float | None:
    return _finite(total / count) if count else None


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
