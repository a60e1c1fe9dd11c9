"""The decode loop."""

import asyncio
import contextlib
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from inference.engine.cache_choice import set_up
from inference.engine.caches.routing_cache import RoutingCache
from inference.engine.sampling import sample
from inference.engine.sequence import Sequence
from inference.engine.weights import LiveWeights
from inference.protocol import INITIAL_LABEL, URGENT, PauseMode
from paceline._core.models.cpu_linear import speed_up_linear_layers
from paceline._core.models.idle_cores import IdleCores
from paceline._core.models.trees.structure import decoder_layers
from paceline._core.process.heartbeat import Heartbeat

T = TypeVar("T")

# Requests come in bursts, and a pass costs much the same for one as for many.
_GATHER_GAP_S = 0.004
_GATHER_GAP_IN_PASSES = 0.3
_GATHER_LIMIT_S = 0.1
_IDLE_S = 0.5


class Engine:
    """A model that generates. One thread owns it; other threads send commands, which run between passes."""

    def __init__(
        self,
        model: Any,
        max_length: int,
        cache_tokens: int | None = None,
        cache_states: int | None = None,
        returns_routing: bool = False,
    ) -> None:
        self.model = model
        self.weights = LiveWeights(model)
        self.max_length = max_length
        self.vocabulary_size: int = model.get_input_embeddings().weight.shape[0]
        eos = model.generation_config.eos_token_id
        self.eos_ids = frozenset([eos] if isinstance(eos, int) else eos or ())
        self.label = INITIAL_LABEL
        self.pause_mode: PauseMode | None = None
        self.passes = self.generated_tokens = 0
        speed_up_linear_layers(model)
        self._executor, self.scheduler = set_up(model, max_length, cache_tokens, cache_states)
        if returns_routing:
            self._executor.routing = RoutingCache(model, self.scheduler.tree.capacity)
        self._idle_cores = IdleCores(decoder_layers(model), is_wanted=model.device.type == "cpu")
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._closed = False
        self._shortest_pass_s = _GATHER_LIMIT_S

    def call(self, command: Callable[..., T], *args: Any) -> "Future[T]":
        """Queues `command` for the engine's thread. Other threads may use only this and `ask`."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # once given, a command runs even if its caller has gone

        def run() -> None:
            try:
                future.set_result(command(*args))
            except Exception as error:
                future.set_exception(error)

        self._commands.put(run)
        return future

    async def ask(self, command: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self.call(command, *args))

    @property
    def computed_tokens(self) -> int:
        return self._executor.computed_tokens

    @property
    def has_requests(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def ends_by(self, last_pass: int) -> bool:
        """Whether there are replies under way, and all will reach their length limit by that pass."""
        running = self.scheduler.running
        if not (running and self._can_step) or self.scheduler.waiting:
            return False
        return all(each.logprobs and self.passes + each.tokens_left <= last_pass for each in running)

    def loop(self) -> None:
        heartbeat = Heartbeat()
        with torch.inference_mode():
            while not self._closed:
                heartbeat.beat()
                self._take_commands()
                if self._can_step:
                    started = time.monotonic()
                    with self._idle_cores.borrowed():
                        self.step()
                    self._shortest_pass_s = min(self._shortest_pass_s, time.monotonic() - started)

    def step(self) -> None:
        """One pass. Call it in inference mode."""
        self.passes += 1
        batch = self.scheduler.next_batch()
        if not batch.rows:  # the pass went to making room
            return
        wanted = sorted({row for _, row in batch.sampled} | {row for _, row, _ in batch.scored})
        index_of = {row: index for index, row in enumerate(wanted)}
        logits = self._executor.logits(batch, wanted)
        self.scheduler.record(batch)
        self.generated_tokens += len(batch.sampled)
        for sequence, row, token in batch.scored:
            sequence.prompt_logprobs.append(logits[index_of[row]].float().log_softmax(-1)[token].item())
        drawing = [(sequence, index_of[row]) for sequence, row in batch.sampled]
        for sequence, token, logprob in sample(logits, drawing):
            if routing := self._executor.routing:
                sequence.take_routing(routing)
            sequence.append(token, logprob, self.label)
            if sequence.finish_reason:
                self._end(sequence)

    def close(self) -> None:
        self.abort(lambda sequence: True)
        self._closed = True

    def abort(self, chosen: Callable[[Sequence], bool]) -> int:
        doomed = list(filter(chosen, [*self.scheduler.running, *self.scheduler.waiting]))
        for sequence in doomed:
            sequence.finish_reason = "abort"
            self._end(sequence)
        return len(doomed)

    def set_pause(self, mode: PauseMode | None) -> None:
        self.pause_mode = mode
        if mode == "abort":
            self.abort(lambda sequence: True)

    @property
    def _can_step(self) -> bool:
        return self.has_requests and self.pause_mode in (None, "wait")

    def _take_commands(self) -> None:
        was_idle = not self._can_step
        with contextlib.suppress(queue.Empty):
            if was_idle:
                self._commands.get(timeout=_IDLE_S)()
            deadline = time.monotonic() + _GATHER_LIMIT_S
            while True:
                gathering = was_idle and self._can_step and time.monotonic() < deadline
                self._commands.get(gathering, self._gather_gap_s)()

    @property
    def _gather_gap_s(self) -> float:
        """The slower a pass is, the longer it pays to wait for more requests. A check comes alone."""
        if self.scheduler.waiting and self.scheduler.waiting[0].priority == URGENT:
            return _GATHER_GAP_S
        return max(_GATHER_GAP_S, _GATHER_GAP_IN_PASSES * self._shortest_pass_s)

    def _end(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        sequence.on_end()
