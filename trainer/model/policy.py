"""Builds the model without ever holding all of it on one rank, and gives the logprobs of a packed batch."""

import functools
import inspect
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paceline._core.arrays import ROUTED_EXPERTS
from paceline._core.config.schema import Config, TrainerConfig
from paceline._core.errors import FatalError
from paceline._core.models.cpu_linear import speed_up_linear_layers
from paceline._core.models.loading import empty_model, has_experts, weight_tensors
from paceline._core.models.trees.attention import model_inputs, to_device
from paceline._core.models.trees.blocks import tree_layout
from paceline._core.models.trees.fast_path import FastPath
from paceline._core.models.trees.structure import decoder_layers
from paceline._core.models.trees.survey import attention_kinds
from paceline._core.wire import Sample
from trainer.model import head, layers
from trainer.model.base_weights import BaseWeights
from trainer.model.embedding import add_gradients_in_place
from trainer.model.experts import guard_idle_experts
from trainer.model.filling import fill, replace_parameters
from trainer.model.idle_weights import give_zero_gradients
from trainer.model.lora import EarlierAdapter, Lora
from trainer.model.path_choice import choose_path_together
from trainer.model.room import Room
from trainer.model.router_replay import RouterReplay
from trainer.model.varlen import LayOut, fastest_layout
from trainer.packing import Budget, Packed, Reads, Scores, pack, whole_sequence
from trainer.parallel.context import SplitLayout, require_divisible_heads
from trainer.parallel.experts import Dispatcher, divide_experts, without_exchanges
from trainer.parallel.layout import ParallelLayout
from trainer.parallel.sharding import Sharder, prefetch_with_experts, release_gathered
from trainer.ranks import Ranks

log = logging.getLogger(__name__)

RestoreWeights = Callable[[dict[str, Tensor]], None]

_TRIAL_TOKENS = 160  # compressed attention begins only after a window of up to 128


class Policy(nn.Module):
    """The model under training, sharded. Every rank must make the same calls in the same order.

    The steps that read files or the values of tensors are methods, which the planner's dry run replaces.
    """

    _dispatcher = Dispatcher

    def __init__(
        self,
        folder: Path,
        config: Config,
        ranks: Ranks,
        dtype: torch.dtype,
        frozen: bool = False,
        earlier: EarlierAdapter | None = None,
        restore: RestoreWeights | None = None,
    ) -> None:
        """With `restore`, the trained weights come from there, and not from the model's files."""
        super().__init__()
        trainer, max_length = config.trainer, config.model.max_length
        self.model: Any = empty_model(folder, max_length).requires_grad_(not frozen)
        self.dtype, self.device, self._ranks = dtype, ranks.device, ranks
        self.parallel = ParallelLayout(trainer, ranks)
        guard_idle_experts(self.model)
        weights = self._open_weights(folder)
        self.layout, self.carried = weights.layout, weights.carried
        self.lora = None
        if trainer.lora and not frozen:
            self.lora = Lora(self.model, weights, trainer.lora, config.run.seed, earlier)
        self._layers = decoder_layers(self.model)
        divided_experts = self._shard(trainer)
        self._fill(weights, restore)
        ranks.barrier()  # a slow disk must not run out NCCL's timeout

        with without_exchanges(divided_experts):
            self.fast_path = self._choose_path()
        self.takes_trees = self.fast_path is not None
        self._lay_out: LayOut = tree_layout
        if self.takes_trees and ranks.has_gpu and dtype != torch.float32:
            self._lay_out = self._fastest_layout()
        self._require_parallelism_to_fit()
        if divided_experts:
            prefetch_with_experts(self._layers)
        self.replay = RouterReplay(self.model, self.device) if trainer.router_replay and not frozen else None
        self._read: Callable[..., Scores] = head.logprobs_from_hidden
        self._has_plain_head = self._head_is_plain()
        mixers = self.fast_path.mixers if self.fast_path else None
        room = Room(self.model, config, ranks, dtype, mixers, self._has_plain_head)
        self.budget = room.budget() if self.takes_trees else Budget(0, 0)
        if not frozen:
            self._compile_and_recompute(trainer, room)
            self._find_idle_weights(min(max_length, _TRIAL_TOKENS))
        self.zero_grad()

    @property
    def is_sharded(self) -> bool:
        return self._sharder.uses_fsdp

    def forward(self, packed: Packed, through_model: bool = False) -> Scores:
        """`through_model` takes the model's own logits, in place of running its head in chunks."""
        is_one_sequence = len(packed.runs[-1].path) == len(packed.token_ids)
        assert self.takes_trees or is_one_sequence, "one sequence at a time"
        layout = self._lay_out(packed.runs, self.device) if self.takes_trees else None
        split = SplitLayout(layout, self.parallel) if layout and self.parallel.context > 1 else None
        own = split.own if split else lambda per_token: per_token
        if self.replay:
            self.replay.begin_pass(packed.arrays.get(ROUTED_EXPERTS), own)
        inputs = model_inputs(own(packed.token_ids), split or layout)
        score = functools.partial(self._own_scores if through_model else self._chunked_scores, inputs)
        return split.scores(score, packed.reads) if split else score(packed.reads)

    def score(self, packed: Packed) -> Scores:
        return self(packed, through_model=not self._has_plain_head)

    @torch.no_grad()
    def logprobs(self, samples: list[Sample]) -> Tensor:
        """The loss tokens' logprobs, without gradients, in the order of `pack`."""
        packed = pack(samples, self.device)
        logprobs, _ = self.score(packed)
        release_gathered(self)
        return logprobs[: len(packed.sequences)]

    def _chunked_scores(self, inputs: dict[str, Any], reads: Reads) -> Scores:
        hidden = self.model.base_model(**inputs).last_hidden_state[0]
        output_layer = self.model.get_output_embeddings()
        wanted = hidden.index_select(0, to_device(reads.rows, self.device)).to(output_layer.weight.dtype)
        return head.in_chunks(self._read, wanted, output_layer, reads)

    def _own_scores(self, inputs: dict[str, Any], reads: Reads) -> Scores:
        rows = to_device(reads.rows, self.device)
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            logits = self.model(**inputs, logits_to_keep=rows).logits[0]
        else:
            logits = self.model(**inputs).logits[0, rows]
        return head.logprobs_from_logits(logits, *head.arguments(reads, self.device))

    def _open_weights(self, folder: Path) -> BaseWeights:
        return BaseWeights(folder, self.model, checks_ties=self._ranks.is_first)

    def _shard(self, config: TrainerConfig) -> list[nn.Module]:
        """Leaves each rank its share, still on the meta device. Returns the experts that it has divided."""
        sharder = Sharder(config, self._ranks, self.parallel, self.dtype)
        # Only what is trained needs float32.
        replace_parameters(
            self, lambda x: x if x.requires_grad or not x.is_floating_point() else x.to(self.dtype)
        )
        divided_experts = divide_experts(self.model, self.parallel, self._dispatcher)
        sharder.shard(self, self._layers, divided_experts)
        self._sharder = sharder
        return divided_experts

    def _fill(self, weights: BaseWeights, restore: RestoreWeights | None) -> None:
        self._allocate()
        fill(self.model, weights, self.lora, self.parallel, skips_trained=restore is not None)
        if restore:
            tensors = weight_tensors(self.model)
            restore(
                {name: tensors[name] for name, each in self.model.named_parameters() if each.requires_grad}
            )

    def _allocate(self) -> None:
        replace_parameters(self, lambda each: torch.empty_like(each, device=self._sharder.state_device))
        if self.is_sharded:
            return
        if self.device.type != "cpu":
            self.to(self.device)  # the buffers
        else:
            speed_up_linear_layers(self.model)
            add_gradients_in_place(self.model)

    def _choose_path(self) -> FastPath | None:
        return choose_path_together(self, self.model, self._ranks)

    def _fastest_layout(self) -> LayOut:
        return fastest_layout(attention_kinds(self.model).values(), self.device, self.dtype)

    def _require_parallelism_to_fit(self) -> None:
        if self.parallel.context > 1 and not self.takes_trees:
            raise FatalError(
                "trainer.context_parallel needs prefix trees; the log says why this model has none"
            )
        require_divisible_heads(attention_kinds(self.model).values(), self.parallel)

    def _find_idle_weights(self, trial_tokens: int) -> None:
        if self.lora and self.lora.is_new:
            self._trial_backward(trial_tokens)
            self.lora.drop_idle()
        if self._ranks.count > 1 and not self.takes_trees:
            give_zero_gradients(self._layers, self._trial_backward(trial_tokens) - self._trial_backward(2))

    def _trial_backward(self, tokens: int) -> set[nn.Parameter]:
        """The weights that a sequence of this length gives a gradient, which they keep."""
        self.zero_grad()
        vocabulary = len(self.model.get_input_embeddings().weight)
        logprobs, _ = self.score(pack([whole_sequence([n % vocabulary for n in range(tokens)])], self.device))
        if logprobs.requires_grad:
            logprobs.sum().backward()
        return {each for each in self.parameters() if each.grad is not None}

    @torch.no_grad()
    def _head_is_plain(self) -> bool:
        """Some models scale or cap their logits, and then only their own forward pass is right."""
        output_layer = self.model.get_output_embeddings()
        if not isinstance(output_layer, nn.Linear) or self.model.base_model is self.model:
            return False
        packed = pack([whole_sequence(list(range(8)))], self.device)
        logits: list[Tensor] = []
        ours, _ = self(packed)
        with (
            output_layer.register_forward_hook(lambda _, __, output: logits.append(output.clone())),
            self.model.register_forward_hook(lambda _, __, output: logits.append(output.logits)),
        ):
            theirs, _ = self(packed, through_model=True)
        release_gathered(self)
        # Within one pass nothing is rounded differently, so even a cap far above these logits shows.
        is_plain = torch.equal(logits[0], logits[-1]) and torch.allclose(
            ours, theirs, atol=1e-5 if self.dtype == torch.float32 else 0.02, rtol=0
        )
        if not is_plain:
            log.info("this model changes its logits after the head, so they are not computed in chunks")
        return is_plain

    def _compile_and_recompute(self, config: TrainerConfig, room: Room) -> None:
        compiles = config.compile
        if compiles is None:
            compiles = self._ranks.has_gpu and self.takes_trees and not has_experts(self.model)
        # A recomputed layer exchanges tokens again, and ranks that share experts differ in length.
        always = config.recompute or self.parallel.experts > 1
        if self.lora and self.lora.merges_in_passes:  # or every pass would keep a merged copy of all experts
            always = True
        self.kept_tokens = math.inf if config.recompute is False else 0 if always else room.kept_tokens()
        """A rank's longer passes recompute their activations."""
        if compiles:
            self._read = layers.compiled(head.logprobs_from_hidden)
        for layer in self._layers:
            forward = layers.compiled(layer.forward) if compiles else layer.forward
            layer.forward = layers.recomputed(forward, self.kept_tokens, config.offload_activations)
