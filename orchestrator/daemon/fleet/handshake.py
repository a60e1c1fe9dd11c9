"""Checks that a worker suits this run. Each refusal names the flag that fixes it."""

import asyncio
import shlex
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from inference.client import RequestRefused, WorkerClient
from inference.protocol import (
    EXTENSION_FLAGS,
    INITIAL_LABEL,
    PROBE_IDS,
    URGENT,
    GenerateRequest,
    RankFacts,
    SamplingParams,
)
from inference.routed_experts import BadRouting
from orchestrator.daemon.fleet.routing_check import RoutingCheck
from orchestrator.runner.client.labels import RELEASED, belongs_to
from paceline._core.config.schema import Config

T = TypeVar("T")


class IncompatibleWorker(Exception):
    """A worker that this run cannot use."""


@dataclass(frozen=True)
class HandshakeResult:
    is_untouched: bool
    """Whether it is as it was started, with the base model."""
    ranks: list[RankFacts]
    """Empty for a vLLM without our extension."""
    gets_patches: bool = False
    routing: RoutingCheck | None = None
    """For `check_sampling`, as it takes a reply."""


async def handshake(client: WorkerClient, config: Config, run_id: str) -> HandshakeResult:
    """Raises `IncompatibleWorker` unless it suits the config. Only reads, so any weights will do."""
    model, worker = config.model, f"the worker at {client.url}"
    cards = await _call_route(client.models(), client, "its URL must be a vLLM server's, without /v1")
    card = next((card for card in cards if card.id == model.name), None)
    if card is None:
        raise IncompatibleWorker(
            f"{worker} serves {', '.join(card.id for card in cards)}, but model.name is {model.name}; "
            f"start it with that model, or if it is the same, with --served-model-name {model.name}"
        )
    if card.max_model_len and card.max_model_len < model.max_length:
        raise IncompatibleWorker(
            f"{worker} has a context of {card.max_model_len} tokens; "
            f"start it with --max-model-len {model.max_length}, or lower model.max_length"
        )
    found = await _call_route(client.label(), client, "start it with VLLM_SERVER_DEV_MODE=1")
    if found not in (INITIAL_LABEL, RELEASED) and not belongs_to(found, run_id):
        raise IncompatibleWorker(f"{worker} belongs to another run ({found}); restart it to free it")
    ranks = await client.rank_facts()
    if ranks and len(ranks) != await client.world_size():  # only its first replica would answer our checks
        raise IncompatibleWorker(
            f"{worker} has several replicas; drop --data-parallel-size, and run more workers"
        )
    if config.train.envs and ranks and (caches := ranks[0].get("lasting_caches")):
        raise IncompatibleWorker(
            f"{worker} has the KV connector {caches[0]}, which would keep prefixes of old weights; "
            "drop --kv-transfer-config, or use --kv-offloading-backend native"
        )
    flags = shlex.join(word for pair in EXTENSION_FLAGS.items() for word in pair)
    if config.inference.weights == "broadcast" and not (ranks and ranks[0]["takes_broadcast"]):
        raise IncompatibleWorker(f"{worker} cannot take a broadcast; start it with {flags}")
    gets_patches = config.inference.deltas and bool(ranks and ranks[0].get("takes_patches"))
    if config.inference.deltas and config.train.envs and not gets_patches:
        raise IncompatibleWorker(
            f"{worker} cannot take patches; start it with this release of Paceline and {flags}, "
            "or set inference.deltas = false"
        )
    if config.train.envs and ranks and ranks[0].get("is_quantized"):
        raise IncompatibleWorker(
            f"{worker} holds quantized weights, which training cannot update; "
            "start it with `paceline worker`, which gives vLLM a dequantized copy"
        )
    is_untouched = found == INITIAL_LABEL and not await client.is_paused()
    return HandshakeResult(
        is_untouched, ranks, gets_patches, await asyncio.to_thread(RoutingCheck.of, config)
    )


async def check_sampling(client: WorkerClient, routing: RoutingCheck | None = None) -> None:
    """Needs sound weights. With `top_k` = 1 a token's logprob is 0, unless the worker's logprobs are raw."""
    worker, logprobs = f"the worker at {client.url}", []
    for temperature in (0.0, 1.0):
        params = SamplingParams(max_tokens=1, temperature=temperature, top_k=1, logprobs=0)
        request = GenerateRequest(token_ids=PROBE_IDS, sampling_params=params, priority=URGENT)
        reply = client.generate(request, patient=False)
        (choice,) = (await _call_route(reply, client, "start it with --enable-scale-out")).choices
        if not (choice.logprobs and choice.logprobs.content and choice.weight_versions):
            raise IncompatibleWorker(f"{worker} gives no logprobs or weight versions; upgrade vLLM")
        logprobs.append(choice.logprobs.content[0].logprob)
    raw, of_only_choice = logprobs
    if of_only_choice < -1e-4 and abs(of_only_choice - raw) < 0.1 * abs(raw):
        raise IncompatibleWorker(
            f"{worker} gives logprobs from before temperature; "
            "start it with --logprobs-mode processed_logprobs"
        )
    if routing:
        try:
            routing.check(choice)
        except BadRouting as error:
            raise IncompatibleWorker(f"{worker} {error}") from None


async def _call_route(call: Awaitable[T], client: WorkerClient, remedy: str) -> T:
    try:
        return await call
    except RequestRefused as error:
        if error.status == 401:
            remedy = "set VLLM_API_KEY to it"
            if client.has_login:
                remedy = "the login in its URL is sent in place of VLLM_API_KEY, so correct or remove that"
            raise IncompatibleWorker(f"the worker at {client.url} wants a key; {remedy}") from None
        if error.status in (403, 404, 405):
            raise IncompatibleWorker(f"a route is missing ({error}); {remedy}") from None
        raise
