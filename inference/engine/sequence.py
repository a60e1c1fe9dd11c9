"""One request, from its arrival to its last token."""

import random
from array import array
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from inference.engine.caches.prefix_tree import Node
from inference.engine.caches.routing_cache import RoutingCache
from inference.engine.stop_strings import StopStrings
from inference.protocol import FinishReason, GenerateRequest, VersionSpan


class Sequence:
    def __init__(
        self,
        request: GenerateRequest,
        max_length: int,
        eos_ids: frozenset[int],
        on_end: Callable[[], object],
        stop_strings: StopStrings | None = None,
    ) -> None:
        self.id = request.request_id
        self.salt = request.cache_salt
        self.priority = request.priority
        self.params = params = request.sampling_params
        self.tokens = list(request.token_ids)
        self.prompt_length = len(self.tokens)
        self.logprobs: list[float] = []
        self.prompt_logprobs: list[float] = []
        self.spans: list[VersionSpan] = []
        self.routing: list[NDArray[Any]] = []
        """For each sampled token, the experts of the tokens that were new in its input."""
        self.cached_tokens = 0
        self.has_started = False
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.on_end = on_end
        self.path: list[Node] = []
        """The cache nodes of the first tokens. `slots` has their slots."""
        self.slots = array("q")
        self.random = random.Random(params.seed)  # its own, so that batching cannot change what is drawn
        self._last_length = min(max_length, self.prompt_length + (params.max_tokens or max_length))
        self._eos_ids = frozenset() if params.ignore_eos else eos_ids
        self._stop_strings = stop_strings

    @property
    def first_wanted_logits(self) -> int:
        """The first position whose logits are still needed, so that it cannot come from the cache."""
        if self.params.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length - 1:
            return len(self.prompt_logprobs)
        return len(self.tokens) - 1

    @property
    def tokens_left(self) -> int:
        return self._last_length - len(self.tokens)

    def take_routing(self, cache: RoutingCache) -> None:
        """Call it before each `append`. As in vLLM, what is taken stands if a token is computed again."""
        first = len(self.tokens) - 1 if self.routing else self.params.routed_experts_prompt_start
        self.routing.append(cache.read(self.slots[first:]))

    def append(self, token: int, logprob: float, label: str) -> None:
        index = len(self.logprobs)
        if not self.spans or self.spans[-1].version != label:
            self.spans.append(VersionSpan(label, index, index))
        self.spans[-1].end += 1
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self._eos_ids:
            self.finish_reason = "stop"
        elif token in (self.params.stop_token_ids or ()):
            self.finish_reason, self.stop_reason = "stop", token
        elif self._stop_strings and (string := self._stop_strings.match(self.tokens, self.prompt_length)):
            self.finish_reason, self.stop_reason = "stop", string
        elif len(self.tokens) >= self._last_length:
            self.finish_reason = "length"
