"""Every config key, with its type, default and meaning. `make docs` writes docs/config-keys.md from this.

A last line "Default: ..." says what stands in for None. Links are relative to docs/.
"""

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
    """For this env.
    Default: `train.sampling.temperature`"""
    max_tokens: Positive | None = None
    """For this env.
    Default: `train.sampling.max_tokens`"""
    top_p: Share | None = None
    """For this env.
    Default: `train.sampling.top_p`"""
    top_k: Count | None = None
    """For this env.
    Default: `train.sampling.top_k`"""
    stop: list[Name] | None = None
    """For this env.
    Default: `train.sampling.stop`"""


class Sampling(Table, frozen=True, kw_only=True):
    temperature: AtLeastZero = 1.0
    """Above 0 for training. 0 is greedy, for evals."""
    max_tokens: Positive | None = None
    """The most tokens in one reply.
    Default: no limit"""
    top_p: Share = 1.0
    """For eval envs only: a truncated distribution would bias the loss."""
    top_k: Count = 0
    """For eval envs only. 0 is off."""
    stop: list[Name] = []
    """Strings that end a reply. See [stop strings](gateway.md#stop-strings)."""

    def overridden(self, override: SamplingOverride) -> "Sampling":
        changes = {key: value for key, value in msgspec.structs.asdict(override).items() if value is not None}
        return msgspec.structs.replace(self, **changes)

    @property
    def truncates(self) -> bool:
        """Whether logprobs are over fewer tokens than the trainer's, which would bias the loss."""
        return self.top_p < 1 or self.top_k > 0


class RunConfig(Table, frozen=True, kw_only=True):
    dir: Name
    """The [run folder](run-folder.md).
    Default: `runs/NAME`, after the first config file"""
    steps: Positive = 100
    """The step to end at. Raise it to go on with a finished run."""
    epochs: AboveZero | None = None
    """Ends the run after this many passes over the training tasks, or at `run.steps` if that is set and comes
    first. The last step may be short."""
    seed: int = 0
    """Seeds task order and sampling. Fixed for a run folder."""


class ModelConfig(Table, frozen=True, kw_only=True):
    name: Name
    """A Hugging Face [model's](models.md) name, or a folder. Fixed for a run folder."""
    max_length: Annotated[int, Meta(ge=2)] = 4096
    """The most tokens in a prompt and its reply together."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of forward passes and published weights: `float32` or `bfloat16`. `auto` is `bfloat16` on a
    GPU and `float32` on a CPU. The trainer's own weights are always `float32`."""


class RendererConfig(Table, frozen=True, kw_only=True):
    dialect: Name | None = None
    """A [dialect](renderer.md#dialects)'s name, or `file.py:NAME` for your own.
    Default: detected"""
    template_args: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    reasoning: Literal["keep", "template"] = "keep"
    """For templates that drop the reasoning of earlier turns. `keep` keeps it. `template` drops it, which
    starts a new branch of the episode."""


class JudgeModel(Table, frozen=True, kw_only=True):
    """Where and how a judge is asked. Also the `args.judge` table of envs that check answers with a model."""

    url: Name | None = None
    """The OpenAI-compatible endpoint of a [group judge](judge.md). A `judge` table turns judging on, an empty
    one too.
    Default: the policy"""
    model: Name | None = None
    """The model's name at that endpoint."""
    api_key_env: Name | None = None
    """The environment variable that holds its key."""
    request: dict[str, Any] = {}
    """Further fields of each request, such as `temperature`, `max_tokens` or `reasoning_effort`."""
    attempts: Positive = 3
    """How many times the judge is asked before an invalid reply is a failure."""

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
    """`false` turns off a judge that came with a `copy`."""
    rubric: Name | None = None
    """The criteria that the judge scores by.
    Default: built in"""

    def problems(self) -> Iterator[tuple[str, str]]:
        yield from super().problems()
        for key in ("model", "api_key_env"):
            if getattr(self, key) and not self.url:
                yield key, "needs judge.url; without that, the policy itself is the judge"


class EnvConfig(Table, frozen=True, kw_only=True):
    env: Name
    """`file.py:Class`, `package.module:Class`, or a built-in env's name."""
    args: dict[str, Any] = {}
    """Keyword arguments for the class."""
    sampling: SamplingOverride = field(default_factory=SamplingOverride)
    template_args: dict[str, Any] = {}
    """Overrides `renderer.template_args`, as in `{ enable_thinking = false }`. An outside endpoint gets these
    as `chat_template_kwargs`."""
    max_turns: Positive | None = None
    """The most chats in an episode.
    Default: the env's"""
    timeout_s: AboveZero = 600.0
    """The time limit for `play`. An episode that reaches it is still scored. The clock counts only [time that
    it could use](environments.md#hooks)."""
    setup_timeout_s: AboveZero = 600.0
    """The time limit for `setup`. An episode that reaches it fails."""
    score_timeout_s: AboveZero = 600.0
    """The time limit for each of `score`, `score_group` and the judge. Episodes that reach it fail."""
    cleanup_timeout_s: AboveZero = 60.0
    """The time limit for closing `episode.stack`. An episode that reaches it keeps its reward."""
    judge: JudgeConfig | None = None

    @property
    def is_judged(self) -> bool:
        return self.judge is not None and self.judge.enabled


class TeacherConfig(Table, frozen=True, kw_only=True):
    model: Name | None = None
    """A model that the run starts, to [distil](recipes.md#distillation) into the policy."""
    url: Name | None = None
    """In place of `model`, the root of a vLLM server."""
    api_key_env: Name | None = None
    """The environment variable that holds that server's key."""
    coefficient: AboveZero = 1.0
    """The weight of the teacher's term in the advantage, beside the reward's."""


class TrainEnvConfig(EnvConfig, frozen=True, kw_only=True):
    weight: AtLeastZero = 1.0
    """This env's share of the groups, relative to the others'."""
    weight_schedule: list[tuple[Count, AtLeastZero]] = []
    """Pairs of a step and a factor for `weight`, such as `[[1, 1], [100, 0]]`. The factor moves in straight
    lines between them."""
    curriculum: Name | None = None
    """Draws tasks [by their recorded rewards](recipes.md#curricula): `middling`, or `file.py:function`.
    Default: a shuffle for each epoch"""
    group_size: Positive | None = None
    """Episodes in each of this env's groups.
    Default: `train.group_size`"""
    discount: Annotated[float, Meta(ge=0, le=1)] = 1.0
    """How much a [later turn's reward](recipes.md#rewards-for-turns) counts for the turn before it."""
    objective: Literal["rl", "sft"] = "rl"
    """`rl` samples episodes. `sft` [trains on the tasks' own assistant messages](recipes.md#sft)."""
    held_out_tasks: Count = 64
    """With `sft`: how many tasks of the eval split the held-out loss is measured on. 0 is off."""
    teacher: TeacherConfig | None = None


class EndpointConfig(Table, frozen=True, kw_only=True):
    url: Name
    """Evaluates an [outside endpoint](gateway.md#evals-at-an-outside-endpoint) in place of the run's model.
    """
    model: Name | None = None
    """The model's name at that endpoint.
    Default: `model.name`"""
    api_key_env: Name | None = None
    """The environment variable that holds its key."""


class EvalEnvConfig(EnvConfig, frozen=True, kw_only=True):
    enabled: bool = True
    """`false` leaves this env out, as if its table were not there."""
    every: Count | None = None
    """Steps between this env's evals.
    Default: `eval.every`"""
    split: Literal["eval", "train"] = "eval"
    """Whose tasks to evaluate on: `eval`, or `train` to see what has been memorised."""
    limit: Positive | None = None
    """Evaluates only this many tasks, from the first on.
    Default: all"""
    repeats: Positive = 1
    """Episodes per task."""
    endpoint: EndpointConfig | None = None


class LengthPenalty(Table, frozen=True, kw_only=True):
    free_tokens: Count
    """An episode's sampled tokens that cost nothing."""
    full_tokens: Positive
    """The sampled tokens at which the penalty reaches `size`."""
    size: AboveZero = 1.0
    """The largest penalty."""


class AdvantageConfig(Table, frozen=True, kw_only=True):
    function: Name | None = None
    """Your own [advantages](algorithms.md#advantages), as `file.py:function`."""
    divide_by_std: bool | None = None
    """Divides advantages by the standard deviation of the group's rewards.
    Default: the loss's"""
    mask_truncated: bool = False
    """Episodes that were cut short take no loss."""
    length_penalty: LengthPenalty | None = None


class TrainConfig(Table, frozen=True, kw_only=True):
    groups_per_step: Positive = 8
    """Groups in one optimizer step."""
    group_size: Positive = 8
    """Episodes of one task, whose rewards are compared. It may be 1 only where there is a teacher."""
    max_staleness: Count = 2
    """How many versions a token may lag the step that trains it. 0 is synchronous."""
    lookahead: Count | None = None
    """How many steps ahead of the trainer new groups may start. Set it below `max_staleness` to keep most
    samples fresh while a slow group can still finish.
    Default: `max_staleness`"""
    concurrency: Positive = 1024
    """The most training episodes in flight."""
    max_refills: Count = 0
    """How many groups in a step may be replaced by new ones because their rewards were all equal."""
    advantage: AdvantageConfig = field(default_factory=AdvantageConfig)
    sampling: Sampling = field(default_factory=Sampling)
    envs: dict[str, TrainEnvConfig] = {}

    @property
    def samples(self) -> bool:
        """Whether any env needs the policy to sample."""
        return any(env.objective != "sft" for env in self.envs.values())

    @property
    def teacher_models(self) -> list[str]:
        """The teachers that the run starts itself. Each is known by its place in this list."""
        return sorted({env.teacher.model for env in self.envs.values() if env.teacher and env.teacher.model})

    def group_size_of(self, name: str) -> int:
        env = self.envs[name]
        return 1 if env.objective == "sft" else env.group_size or self.group_size


class EvalConfig(Table, frozen=True, kw_only=True):
    every: Count = 10
    """Steps between evals. There is always one before the first step and one after the last; with 0, only
    those."""
    concurrency: Positive = 256
    """The most eval episodes in flight. Training episodes do not count."""
    max_owed: Positive = 8
    """The most evals that may be due and unfinished. Past that, training waits, since each keeps a version on
    disk."""
    envs: dict[str, EvalEnvConfig] = {}

    def due_at(self, step: int) -> list[str]:
        """The envs whose interval ends at this step."""
        intervals = {name: self.every if env.every is None else env.every for name, env in self.envs.items()}
        return [name for name, every in intervals.items() if every and step % every == 0]


class LossConfig(Table, frozen=True, kw_only=True):
    """The `trainer.loss` table. A key that is None takes its value from the preset that `name` picks."""

    name: Name = "cispo"
    """A built-in loss, or `file.py:function`."""
    normalize: Literal["tokens", "sequences", "constant"] | None = None
    """`tokens`, `sequences` or `constant`.
    Default: the loss's"""
    kl: AtLeastZero = 0.0
    """The weight of the KL to the base model."""
    min_ratio: Annotated[float, Meta(ge=0, le=1)] | None = None
    """The lower bound of the importance weight.
    Default: the loss's"""
    max_ratio: Annotated[float, Meta(ge=1)] | None = None
    """The upper bound of the importance weight.
    Default: the loss's"""
    ratio_of: Literal["token", "sequence"] | None = None
    """Whether the importance weight is per `token` or per `sequence`.
    Default: `token`"""
    clip_low: Share | None = None
    """PPO's clip below 1.
    Default: the loss's"""
    clip_high: AboveZero | None = None
    """PPO's clip above 1.
    Default: the loss's"""
    dual_clip: Annotated[float, Meta(gt=1)] | None = None
    """Caps the loss of a token with a negative advantage at this many times that advantage.
    Default: off"""
    max_shift: Share | None = None
    """For `dppo`: a token whose probability has moved this far in the rewarded direction takes no gradient.
    Default: the loss's"""
    drift_penalty: AtLeastZero | None = None
    """For `dppo`: the weight of the squared log ratio.
    Default: the loss's"""
    args: dict[str, Any] = {}
    """Keyword arguments for your own function."""


class ScheduleConfig(Table, frozen=True, kw_only=True):
    warmup_steps: Count = 0
    """The learning rate rises linearly over these steps."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """How the learning rate falls over the rest of `run.steps`: `none`, `linear` or `cosine`."""
    final_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """The share of `trainer.lr` that it decays towards."""


class LoraConfig(Table, frozen=True, kw_only=True):
    rank: Positive
    """Trains a [LoRA](trainer.md#lora) adapter of this rank in place of the weights."""
    alpha: Positive | None = None
    """The adapter is scaled by alpha over rank.
    Default: the rank, or a starting adapter's"""
    targets: list[str] = []
    """Names of layers or stacks of experts, such as `q_proj`. Empty is [the default set](trainer.md#lora)."""


class KeepConfig(Table, frozen=True, kw_only=True):
    every: Count = 0
    """Every step that is a multiple of this [stays on disk](branching.md), with its optimizer state. 0 is
    off."""
    best: Name | None = None
    """An eval env's name, or `ENV:PART` for a part of its reward. The step at which that is highest stays on
    disk too."""


class TrainerConfig(Table, frozen=True, kw_only=True):
    ranks: Positive = 1
    """Processes that the model is sharded over, one per GPU."""
    replicas: Positive = 1
    """Copies of the model, each sharded over its part of the ranks."""
    context_parallel: Positive = 1
    """Ranks that [share each micro-batch](parallelism.md#context-parallelism). It divides `trainer.ranks` and
    the model's heads."""
    expert_parallel: Positive = 1
    """Ranks that [share out each layer's experts](parallelism.md#expert-parallelism). It divides a replica's
    ranks and the count of experts."""
    nodes: Positive = 1
    """Machines that the [ranks](parallelism.md#ranks-and-nodes) are spread over."""
    address: Name | None = None
    """With several nodes, `host:port` on the first."""
    gpus: list[Count] = []
    """One GPU per rank of a node, as indices into the visible GPUs. Empty chooses for you."""
    lr: AtLeastZero = 1e-6
    """AdamW's learning rate, at its peak."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: AtLeastZero = 0.0
    """AdamW's weight decay."""
    max_grad_norm: AboveZero = 1.0
    """The gradient is clipped to this norm."""
    micro_batch_tokens: Positive | None = None
    """Packed tokens in a micro-batch, which the ranks of a context group share. Changes memory and speed,
    never the gradient.
    Default: [what fits](trainer.md#micro-batches)"""
    recompute: bool | None = None
    """Computes activations again in the backward pass, to save memory.
    Default: by need"""
    compile: bool | None = None
    """`torch.compile` for layers and head.
    Default: on a GPU"""
    cpu_offload: bool = False
    """Keeps weights, gradients and optimizer in host memory."""
    offload_activations: bool = False
    """Keeps the inputs of recomputed layers in host memory."""
    router_replay: bool = False
    """Sends each token to [the experts that the sampler chose](algorithms.md#router-replay)."""
    checkpoint_every: Positive = 10
    """Steps between checkpoints. One is also saved at the end and on a stop."""
    keep_checkpoints: Positive = 1
    """How many of the newest checkpoints stay on disk."""
    keep: KeepConfig = field(default_factory=KeepConfig)
    metrics_host: Name = "127.0.0.1"
    """Where each node's first rank serves `/metrics`."""
    metrics_port: Port = 0
    """The port of that `/metrics`. 0 picks a free one."""
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    lora: LoraConfig | None = None

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nodes


class VllmConfig(Table, frozen=True, kw_only=True):
    command: Name | None = None
    """The `vllm` program. By default this environment's, or else the first on `PATH`.
    Default: detected"""
    tensor_parallel: Positive = 1
    """GPUs per worker."""
    args: list[str] = []
    """More arguments for `vllm serve`. They override Paceline's."""
    env: dict[str, str] = {}
    """Environment variables for `vllm serve`."""


class InferenceConfig(Table, frozen=True, kw_only=True):
    engine: Literal["embedded", "vllm"] = "embedded"
    """`embedded` or `vllm`. See [Workers](workers.md)."""
    workers: Count = 1
    """Workers that `paceline run` starts."""
    urls: list[str] = []
    """Workers that someone else runs."""
    dns: list[str] = []
    """URLs whose host name stands for many workers, one per address."""
    gpus: list[Count] = []
    """The workers' GPUs, as indices into the visible GPUs. Empty chooses for you."""
    weights: Literal["files", "broadcast"] = "files"
    """How [weights](weights.md) reach workers: `files` or `broadcast`."""
    deltas: bool = False
    """Publish [patches](weights.md#patches) of the changed values in place of whole versions, under either
    transport. It pays in bfloat16, and with LoRA."""
    host: Name = "127.0.0.1"
    """Where workers and the weight sender listen. See [what to fence off](workers.md#what-to-fence-off)."""
    port: Port = 0
    """The first worker's port; the others count up. 0 picks free ones."""
    cache_tokens: Positive | None = None
    """The [embedded engine's](workers.md#the-embedded-engine) key-value cache, in tokens.
    Default: from free memory"""
    vllm: VllmConfig = field(default_factory=VllmConfig)

    @property
    def ranks_per_worker(self) -> int:
        return self.vllm.tensor_parallel if self.engine == "vllm" else 1


class OrchestratorConfig(Table, frozen=True, kw_only=True):
    host: Name = "127.0.0.1"
    """Where its HTTP routes and the sample stream listen. See [security](security.md)."""
    port: Port = 0
    """For `/metrics`, `/targets`, `/healthz` and `/readyz`, and for runners that join. 0 picks a free one."""
    samples_port: Port = 0
    """The port that the trainer connects to for samples. 0 picks a free one."""
    runners: Count = 1
    """Processes on its machine that play episodes. Add some when envs are heavy on the CPU. With 0, all
    [runners](runners.md) join from outside."""
    silence_s: AboveZero = 120.0
    """A process that is frozen this long is replaced, as is a runner, orchestrator or embedded worker whose
    loop is blocked. A link that is silent this long is reported as a fault."""
    stall_s: AboveZero = 900.0
    """With no progress for this long the state is `stalled`, and names what it waits for. A trainer or vLLM
    worker that is stuck this long is replaced."""
    give_up_s: AboveZero = 3600.0
    """With no worker, runner or trainer for this long, the run fails. It is also the longest that one of them
    may take to start."""
    grace_s: AboveZero = 600.0
    """The longest that stopping may take. Set it a little below a preemption's grace period."""
    runner_memory_gib: AboveZero | None = None
    """A runner whose resident memory passes this is replaced."""


class RunnerConfig(Table, frozen=True, kw_only=True):
    """How much each runner holds at once."""

    episodes: Positive | None = None
    """The most episodes that each runner [plays at once](runners.md#room).
    Default: no limit"""
    cpus: AboveZero | None = None
    """The CPUs that each runner has for its episodes. By default, the orchestrator's own runners have no
    limit.
    Default: the machine's"""
    memory_gib: AboveZero | None = None
    """The memory that each runner has for its episodes. By default, the orchestrator's own runners have no
    limit.
    Default: the machine's"""


class GatewayConfig(Table, frozen=True, kw_only=True):
    host: Name = "127.0.0.1"
    """Where the [gateway](gateway.md) listens."""
    port: Port = 0
    """The first runner's port, or that of `paceline serve`. 0 picks free ones."""
    public_host: Name | None = None
    """The host in `episode.base_url`, for sandboxes that know this machine by another name.
    Default: from `gateway.host`"""
    max_body_bytes: Positive = 32 << 20
    """A larger request gets 413."""


class WandbConfig(Table, frozen=True, kw_only=True):
    project: Name
    """Sends every step and eval to this Weights & Biases project. Needs the `wandb` extra."""
    entity: Name | None = None
    """The team or user.
    Default: the key's default"""
    name: Name | None = None
    """The run's name there.
    Default: the run folder's name"""
    offline: bool = False
    """Writes to `RUN_DIR/wandb` only, for `wandb sync`."""


class MonitorConfig(Table, frozen=True, kw_only=True):
    log_format: Literal["text", "json"] = "text"
    """`text`, or `json` for one object per line in the roles' logs."""
    tensorboard: bool = False
    """Writes every step and eval to `RUN_DIR/tensorboard`. Needs the `tensorboard` extra."""
    wandb: WandbConfig | None = None

    @property
    def trackers(self) -> list[str]:
        """The enabled trackers. Each name is also that of a library, and of the extra that installs it."""
        return [name for name in ("tensorboard", "wandb") if getattr(self, name)]


class SlurmConfig(Table, frozen=True, kw_only=True):
    partition: Name | None = None
    """The partition to queue in.
    Default: the cluster's"""
    account: Name | None = None
    """The account to charge.
    Default: the cluster's"""
    time: Name = "24:00:00"
    """The job's time limit, in Slurm's form. The job is requeued until the run is done."""
    save_s: Positive = 300
    """How long before that limit the run begins to save."""
    worker_nodes: Count = 0
    """Nodes for the workers, besides `trainer.nodes`. With 0, they share the trainer's one node."""
    runner_nodes: Count = 0
    """Further nodes, each with one [runner](runners.md)."""
    gpus_per_node: Count = 0
    """The GPUs to request on each node."""
    cpus_per_node: Positive | None = None
    """Without it, the job takes whole nodes.
    Default: all"""
    memory: Name | None = None
    """Per node, such as `"200G"`. With `cpus_per_node`, the default is the cluster's.
    Default: all"""
    args: list[str] = []
    """More flags for `sbatch`, such as `"--qos=high"`. They override Paceline's."""
    setup: str = ""
    """Bash that runs first at each start, such as `module load cuda`. All nodes get the variables that it
    exports."""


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

    @property
    def needs_workers(self) -> bool:
        """False if all training is on demonstrations, and all evals are at outside endpoints."""
        evaluates = any(env.endpoint is None for env in self.eval.envs.values())
        return self.train.samples or evaluates or not self.envs()

    def envs(self) -> dict[tuple[Literal["train", "eval"], str], EnvConfig]:
        """Every env, by split and name."""
        return {
            **{("train", name): env for name, env in self.train.envs.items()},
            **{("eval", name): env for name, env in self.eval.envs.items()},
        }

    def sampling(self, env: EnvConfig) -> Sampling:
        return self.train.sampling.overridden(env.sampling)
