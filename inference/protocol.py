"""The bodies of the vLLM routes that Paceline uses. Both sides ignore fields that they do not know."""

from typing import Annotated, Literal, NotRequired, TypedDict

import msgspec
from msgspec import Meta

GENERATE = "/inference/v1/generate"
API_KEY_VARIABLE = "VLLM_API_KEY"
REQUEST_ID_PREFIX = "generate-tokens-"
PATCH_FILES = "/patch"
"""The sender's route from which workers download."""
INITIAL_LABEL = "default"
"""A worker's weight version before anyone has set one."""
LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON cannot carry."""
PROBE_IDS = [5]
"""A prompt that any model takes."""
URGENT = -1
"""The priority of a check, which goes before every episode's request."""
ROUTED_EXPERTS_FLAG = "--enable-return-routed-experts"

BACKEND = "paceline"
EXTENSION = "inference.vllm.extension.Extension"
EXTENSION_FLAGS = {
    "--worker-extension-cls": EXTENSION,
    "--weight-transfer-config": f'{{"backend": "{BACKEND}"}}',
}

FinishReason = Literal["stop", "length", "abort"]
PauseMode = Literal["abort", "wait", "keep"]
PatchFault = Literal["damaged", "sender", "needs_whole"]


class SamplingParams(msgspec.Struct, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    n: int = 1
    seed: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    stop_token_ids: list[int] | None = None
    stop: list[str] | str | None = None
    skip_special_tokens: bool = False
    spaces_between_special_tokens: bool = False
    """With these two off, vLLM looks for stop strings in the same text as we do."""
    ignore_eos: bool = False
    routed_experts_prompt_start: Annotated[int, Meta(ge=0)] = 0
    """How many of the prompt's tokens to leave out of the reply's `routed_experts`."""


class GenerateRequest(msgspec.Struct, kw_only=True, omit_defaults=True):
    token_ids: list[int]
    sampling_params: SamplingParams
    request_id: str | None = None
    cache_salt: str | None = None
    priority: int = 0
    stream: bool = False


class TokenLogprob(msgspec.Struct):
    token_id: int
    logprob: float


class Logprobs(msgspec.Struct):
    content: list[TokenLogprob] = []


class VersionSpan(msgspec.Struct):
    version: str
    start: int
    end: int


class Choice(msgspec.Struct, kw_only=True):
    index: int = 0
    token_ids: list[int]
    logprobs: Logprobs | None = None
    finish_reason: str
    stop_reason: int | str | None = None
    weight_versions: list[VersionSpan] | None = None
    routed_experts: bytes | None = None
    """In JSON it is base64. `inference.routed_experts` reads it."""


class PromptLogprob(msgspec.Struct):
    logprob: float


class PromptTokensDetails(msgspec.Struct):
    cached_tokens: int | None = 0


class Usage(msgspec.Struct, kw_only=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | None = None


class GenerateReply(msgspec.Struct, kw_only=True):
    request_id: str
    choices: list[Choice]
    usage: Usage
    prompt_logprobs: list[dict[int, PromptLogprob] | None] | None = None


class ModelCard(msgspec.Struct, kw_only=True):
    id: str
    object: str = "model"
    max_model_len: int | None = None


# vLLM passes on only plain dicts from and to an extension.
class RankFacts(TypedDict):
    """What one rank of a worker says about itself."""

    id: str
    """The process's, so that one worker under two URLs is noticed."""
    gpu: str | None
    takes_broadcast: bool
    # An attached worker may have an earlier release's extension, which gives none of these.
    nccl: NotRequired[str | None]
    checks_loads: NotRequired[bool]
    lasting_caches: NotRequired[list[str]]
    """Its KV connectors that a pause cannot empty."""
    is_quantized: NotRequired[bool]
    """Whether it keeps a quantized checkpoint's weights as they are stored."""
    takes_patches: NotRequired[bool]


class Coverage(TypedDict):
    """What a rank could not check of its last load."""

    unchecked: int
    """How many tensors the engine changes as it loads them, or cannot say where it puts."""
    skipped: list[str]
    """Tensors that training has changed, and that this rank does not take. Another rank must."""


class Outcome(TypedDict):
    error: str | None
    is_done: bool
    fault: NotRequired[PatchFault]
    """Why patches could not be staged, if the worker is not to blame."""


class Rendezvous(TypedDict):
    """Where a worker's ranks meet the sender."""

    host: str
    port: int
    size: int
    on_gpu: bool


class OpenChannel(msgspec.Struct):
    worker: str
    gpus: list[str | None]
    """One entry per rank."""
    nccl: str | None = None
    """The worker's NCCL version, if known."""


class SendVersion(msgspec.Struct):
    worker: str
    version: Annotated[int, Meta(ge=0)]
    as_stored: bool = False
    """Whether a quantized base model is to be sent without dequantizing it."""
    in_pieces: bool = False
    """Whether the worker takes a large tensor in several messages, which the first release's does not."""


class OfferPatches(msgspec.Struct):
    versions: list[Annotated[int, Meta(ge=1)]]


class PatchSource(msgspec.Struct):
    version: int
    folder: str
    files: dict[str, int]
    """The CRC-32 of each."""


class PatchOrder(msgspec.Struct, kw_only=True):
    """The patches that a worker is to stage, and the digests of its weights before and after them."""

    id: Annotated[str, Meta(pattern="^[0-9a-f]+$")]
    base_digest: str
    digest: str
    patches: list[PatchSource]
    sender: str | None = None
    """Where to download them. Without it, they are read from their folders."""
    base_model: str | None = None
    base_dtype: str | None = None
    """With LoRA: the folder of the model that the adapter is added to, and the type to read it in."""
    checksums: str = ""
    """Of the resulting tensors, as in the manifest."""
