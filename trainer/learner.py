"""The model and its optimizer: sums gradients over micro-batches, then takes one step."""

import math
import time
from typing import Any

import torch
from torch import Tensor

from paceline.arrays import count, pack_floats, pack_ints
from paceline.config.schema import TrainerConfig
from paceline.models.loading import weight_tensors
from paceline.runfolder.versions import StepResult
from paceline.wire import Sample
from trainer.loss import policy_loss, token_logprobs
from trainer.packing import pack
from trainer.ranks import Ranks
from trainer.sharding import release_gathered, whole


class Learner:
    """Every rank must make the same calls in the same order."""

    def __init__(self, model: Any, ranks: Ranks, config: TrainerConfig) -> None:
        self.model = model
        self._ranks = ranks
        self._config = config
        self._parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self._parameters.values(), config.lr, config.betas, weight_decay=config.weight_decay, fused=True
        )
        for parameter in self._parameters.values():  # made now, so that a checkpoint can load into them
            self._optimizer.state[parameter] = {
                "step": torch.zeros((), device=ranks.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        self._sums = torch.zeros(6, dtype=torch.float64, device=ranks.device)
        self._busy_s = 0.0

    def state(self) -> dict[str, Any]:
        """The live tensors that a checkpoint holds."""
        moments = {name: self._optimizer.state[each] for name, each in self._parameters.items()}
        return {"model": weight_tensors(self.model), "optimizer": moments}

    def accumulate(self, samples: list[Sample]) -> None:
        """With no samples it makes a weightless pass, since the other ranks need this one's shards."""
        started = time.perf_counter()
        packed = pack(samples or [_whole_sequence([0, 0])], self._ranks.device)
        logprobs = token_logprobs(self.model, packed)
        sums = policy_loss(logprobs, packed.sampler_logprobs, packed.advantages, self._config.loss)
        sums.loss.backward()
        if samples:
            counts = [len(logprobs), sum(count(each.token_ids) for each in samples), len(packed.token_ids)]
            self._sums += torch.cat([torch.stack(list(sums)).detach(), self._sums.new_tensor(counts)])
        self._busy_s += time.perf_counter() - started

    def finish_gradients(self) -> StepResult:
        """Turns the summed gradients into those of the step's mean loss, and clips them."""
        loss, mismatch, capped, loss_tokens, sample_tokens, computed_tokens = self._ranks.total(self._sums)
        self._sums.zero_()
        if not loss_tokens:
            return StepResult(lr=self._config.lr)
        gradients = [each.grad for each in self._parameters.values() if each.grad is not None]
        scale = self._ranks.count / loss_tokens  # FSDP has divided by the count of ranks
        norm = whole(torch.nn.utils.get_total_norm(gradients, foreach=True)).item() * scale
        torch._foreach_mul_(
            gradients, scale * self._config.max_grad_norm / max(norm, self._config.max_grad_norm)
        )
        return StepResult(
            loss=_finite(loss / loss_tokens),
            grad_norm=_finite(norm),
            mismatch=_finite(mismatch / loss_tokens),
            capped_share=capped / loss_tokens,
            loss_tokens=int(loss_tokens),
            sample_tokens=int(sample_tokens),
            computed_tokens=int(computed_tokens),
            non_finite=not math.isfinite(norm),
            lr=self._config.lr,
        )

    def step(self) -> StepResult:
        started = time.perf_counter()
        result = self.finish_gradients()
        if result.changed_weights:
            self._optimizer.step()
        self._optimizer.zero_grad()
        result.train_s, self._busy_s = self._busy_s + time.perf_counter() - started, 0.0
        return result

    @torch.no_grad()
    def logprobs(self, token_ids: list[int]) -> Tensor:
        """Of each token after the first."""
        logprobs = token_logprobs(self.model, pack([_whole_sequence(token_ids)], self._ranks.device))
        release_gathered(self.model)
        return logprobs


def _whole_sequence(token_ids: list[int]) -> Sample:
    predicted = len(token_ids) - 1
    return Sample(
        token_ids=pack_ints(token_ids),
        loss_positions=pack_ints(range(1, len(token_ids))),
        logprobs=pack_floats([0.0] * predicted),
        temperatures=pack_floats([1.0] * predicted),
        advantage=0.0,
    )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
