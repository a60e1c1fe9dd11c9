"""Every config key, with its type and default. docs/config.md describes them, and a test compares the two."""

import os
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from paceline._core.addresses import endpoint_url_problem

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
AboveZero = Annotated[float, Meta(gt=0)]
AtLeastZero = Annotated[float, Meta(ge=0)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Share = Annotated[float, Meta(gt=0, le=1)]
Decay = Annotated[float, Meta(ge=0, lt=1)]
Name = Annotated[str, Meta(min_length=1)]


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of every table in the config: frozen, and strict about unknown keys."""


class SamplingOverride(Table, frozen=True, kw_only=True):
    temperature: AtLeastZero | None = None
    max_tokens: Positive | None = None
    top_p: Share | None = None
    top_k: Count | None = None
    stop: list[Name] | None = None


class Sampling(Table, frozen=True, kw_only=True):
    temperature: AtLeastZero = 1.0
    max_tokens: Positive | None = None
    top_p: Share = 1.0
    top_k: Count = 0
    stop: list[Name] = []

    def overridden(self, override: SamplingOverride) -> "Sampling":
        changes = {key: value for key, value in msgspec.structs.asdict(override).items() if value is not None}
        return msgspec.structs.replace(self, **changes)

    @property
    def truncates(self) -> bool:
        """Whether logprobs are over fewer tokens than the trainer's, which would bias the loss."""
        return self.top_p < 1 or self.top_k > 0


class RunConfig(Table, frozen=True, kw_only=True):
    dir: Name
    steps: Positive = 100
    seed: int = 0


class ModelConfig(Table, frozen=True, kw_only=True):
    name: Name
    max_length: Annotated[int, Meta(ge=2)] = 4096
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"


class RendererConfig(Table, frozen=True, kw_only=True):
    dialect: Name | None = None
    template_args: dict[str, Any] = {}
    reasoning: Literal["keep", "template"] = "keep"


class JudgeModel(Table, frozen=True, kw_only=True):
    """Where and how a judge is asked. Also the `args.judge` table of envs that check answers with a model."""

    url: Name | None = None
    model: Name | None = None
    api_key_env: Name | None = None
    request: dict[str, Any] = {}
    """Further fields of each request, such as `temperature` or `reasoning_effort`."""
    attempts: Positive = 3

    def problems(self) -> Iterator[tuple[str, str]]:
        """Each key that is wrong, and why."""
        if self.url and (problem := endpoint_url_problem(self.url)):
            yield "url", problem
        for name in ("model", "messages", "stream"):
            if name in self.request:
                yield "request", f"cannot set {name}"

    @property
    def lacks_key(self) -> bool:
        return self.api_key_env is not None and not os.environ.get(self.api_key_env, "").strip()


class JudgeConfig(JudgeModel, frozen=True, kw_only=True):
    """An env's `judge` table. Without a `url`, the policy itself is the judge."""

    enabled: bool = True
    rubric: Name | None = None

    def problems(self) -> Iterator[tuple[str, str]]:
        yield from super().problems()
        for key in ("model", "api_key_env"):
            if getattr(self, key) and not self.url:
                yield key, "needs judge.url; without that, the policy itself is the judge"


class EnvConfig(Table, frozen=True, kw_only=True):
    env: Name
    args: dict[str, Any] = {}
    sampling: SamplingOverride = field(default_factory=SamplingOverride)
    template_args: dict[str, Any] = {}
    max_turns: Positive | None = None
    timeout_s: AboveZero = 600.0
    setup_timeout_s: AboveZero = 600.0
    score_timeout_s: AboveZero = 600.0
    cleanup_timeout_s: AboveZero = 60.0
    judge: JudgeConfig | None = None

    @property
    def is_judged(self) -> bool:
        return self.judge is not None and self.judge.enabled


class TrainEnvConfig(EnvConfig, frozen=True, kw_only=True):
    weight: AtLeastZero = 1.0


class EndpointConfig(Table, frozen=True, kw_only=True):
    url: Name
    model: Name | None = None
    api_key_env: Name | None = None


class EvalEnvConfig(EnvConfig, frozen=True, kw_only=True):
    repeats: Positive = 1
    endpoint: EndpointConfig | None = None


class LengthPenalty(Table, frozen=True, kw_only=True):
    free_tokens: Count
    full_tokens: Positive
    size: AboveZero = 1.0


class AdvantageConfig(Table, frozen=True, kw_only=True):
    function: Name | None = None
    divide_by_std: bool | None = None
    mask_truncated: bool = False
    length_penalty: LengthPenalty | None = None


class TrainConfig(Table, frozen=True, kw_only=True):
    groups_per_step: Positive = 8
    group_size: Annotated[int, Meta(ge=2)] = 8
    max_staleness: Count = 2
    lookahead: Count | None = None
    concurrency: Positive = 1024
    max_refills: Count = 0
    advantage: AdvantageConfig = field(default_factory=AdvantageConfig)
    sampling: Sampling = field(default_factory=Sampling)
    envs: dict[str, TrainEnvConfig] = {}


class EvalConfig(Table, frozen=True, kw_only=True):
    every: Count = 10
    concurrency: Positive = 256
    max_owed: Positive = 8
    envs: dict[str, EvalEnvConfig] = {}


class LossConfig(Table, frozen=True, kw_only=True):
    """The `trainer.loss` table. A key that is None takes its value from the preset that `name` picks."""

    name: Name = "cispo"
    normalize: Literal["tokens", "sequences", "constant"] | None = None
    kl: AtLeastZero = 0.0
    min_ratio: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_ratio: Annotated[float, Meta(ge=1)] | None = None
    ratio_of: Literal["token", "sequence"] | None = None
    clip_low: Share | None = None
    clip_high: AboveZero | None = None
    dual_clip: Annotated[float, Meta(gt=1)] | None = None
    max_shift: Share | None = None
    drift_penalty: AtLeastZero | None = None
    args: dict[str, Any] = {}


class ScheduleConfig(Table, frozen=True, kw_only=True):
    warmup_steps: Count = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    final_share: Annotated[float, Meta(ge=0, le=1)] = 0.0


class LoraConfig(Table, frozen=True, kw_only=True):
    rank: Positive
    alpha: Positive | None = None
    targets: list[str] = []


class TrainerConfig(Table, frozen=True, kw_only=True):
    ranks: Positive = 1
    replicas: Positive = 1
    context_parallel: Positive = 1
    expert_parallel: Positive = 1
    nodes: Positive = 1
    address: Name | None = None
    gpus: list[Count] = []
    lr: AtLeastZero = 1e-6
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    weight_decay: AtLeastZero = 0.0
    max_grad_norm: AboveZero = 1.0
    micro_batch_tokens: Positive | None = None
    recompute: bool | None = None
    compile: bool | None = None
    cpu_offload: bool = False
    offload_activations: bool = False
    router_replay: bool = False
    checkpoint_every: Positive = 10
    keep_checkpoints: Positive = 1
    metrics_host: Name = "127.0.0.1"
    metrics_port: Port = 0
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    lora: LoraConfig | None = None

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nodes


class VllmConfig(Table, frozen=True, kw_only=True):
    command: Name | None = None
    tensor_parallel: Positive = 1
    args: list[str] = []
    env: dict[str, str] = {}


class InferenceConfig(Table, frozen=True, kw_only=True):
    engine: Literal["embedded", "vllm"] = "embedded"
    workers: Count = 1
    urls: list[str] = []
    dns: list[str] = []
    gpus: list[Count] = []
    weights: Literal["files", "broadcast"] = "files"
    deltas: bool = False
    host: Name = "127.0.0.1"
    port: Port = 0
    cache_tokens: Positive | None = None
    vllm: VllmConfig = field(default_factory=VllmConfig)

    @property
    def ranks_per_worker(self) -> int:
        return self.vllm.tensor_parallel if self.engine == "vllm" else 1


class OrchestratorConfig(Table, frozen=True, kw_only=True):
    host: Name = "127.0.0.1"
    port: Port = 0
    samples_port: Port = 0
    runners: Count = 1
    silence_s: AboveZero = 120.0
    stall_s: AboveZero = 900.0
    give_up_s: AboveZero = 3600.0
    grace_s: AboveZero = 600.0
    runner_memory_gib: AboveZero | None = None


class RunnerConfig(Table, frozen=True, kw_only=True):
    """How much each runner holds at once."""

    episodes: Positive | None = None
    cpus: AboveZero | None = None
    memory_gib: AboveZero | None = None


class GatewayConfig(Table, frozen=True, kw_only=True):
    host: Name = "127.0.0.1"
    port: Port = 0
    public_host: Name | None = None
    max_body_bytes: Positive = 32 << 20


class WandbConfig(Table, frozen=True, kw_only=True):
    project: Name
    entity: Name | None = None
    name: Name | None = None
    offline: bool = False


class MonitorConfig(Table, frozen=True, kw_only=True):
    log_format: Literal["text", "json"] = "text"
    tensorboard: bool = False
    wandb: WandbConfig | None = None

    @property
    def trackers(self) -> list[str]:
        """The enabled trackers. Each name is also that of a library, and of the extra that installs it."""
        return [name for name in ("tensorboard", "wandb") if getattr(self, name)]


class SlurmConfig(Table, frozen=True, kw_only=True):
    partition: Name | None = None
    account: Name | None = None
    time: Name = "24:00:00"
    save_s: Positive = 300
    worker_nodes: Count = 0
    runner_nodes: Count = 0
    gpus_per_node: Count = 0
    cpus_per_node: Positive | None = None
    memory: Name | None = None
    args: list[str] = []
    setup: str = ""


class Config(Table, frozen=True, kw_only=True):
    """The whole config of a run, resolved and checked."""

    run: RunConfig
    model: ModelConfig
    renderer: RendererConfig = field(default_factory=RendererConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    inference: InferenceConfig = field(default_factory=InferenceConfig)
    orchestrator: OrchestratorConfig = field(default_factory=OrchestratorConfig)
    runner: RunnerConfig = field(default_factory=RunnerConfig)
    gateway: GatewayConfig = field(default_factory=GatewayConfig)
    monitor: MonitorConfig = field(default_factory=MonitorConfig)
    slurm: SlurmConfig | None = None

    @property
    def samples_for_itself(self) -> bool:
        """False if there are envs and all go to outside endpoints, so that no model is needed here."""
        outside = sum(env.endpoint is not None for env in self.eval.envs.values())
        return not outside or outside < len(self.envs())

    def envs(self) -> dict[tuple[Literal["train", "eval"], str], EnvConfig]:
        """Every env, by split and name."""
        return {
            **{("train", name): env for name, env in self.train.envs.items()},
            **{("eval", name): env for name, env in self.eval.envs.items()},
        }

    def sampling(self, env: EnvConfig) -> Sampling:
        return self.train.sampling.overridden(env.sampling)
