"""Prometheus metrics for steps and evals. A value that is not known yet is NaN, never 0."""

import math
from collections.abc import Iterable
from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge

from orchestrator.daemon.metrics.env_figures import EnvGauges, or_nan
from orchestrator.results.ledger.journal import JournalReader
from orchestrator.results.ledger.lines import EvalLine, StepLine
from orchestrator.results.wall_time import Bottleneck
from paceline._core.config.schema import Config
from paceline._core.runfolder.layout import RunFolder

_OUTCOMES = ("trained", "no_signal", "errors", "judge", "crashes", "non_finite", "too_long")
_BOTTLENECKS = get_args(Bottleneck)
_STAGES = (*_BOTTLENECKS, "idle")
_STEP_GAUGES = {
    "reward": ("reward", "Mean reward"),
    "loss": ("loss", "Loss"),
    "grad_norm": ("grad_norm", "Gradient norm before clipping"),
    "learning_rate": ("lr", "Learning rate"),
    "mismatch": ("mismatch", "KL estimate between sampler and trainer"),
    "rerouted_share": ("rerouted_share", "Share of tokens that router replay sent to other experts"),
    "entropy": ("entropy", "Mean entropy of the trained tokens"),
    "sft_loss": ("sft_loss", "Mean loss of the demonstrations' tokens"),
    "teacher_kl": ("teacher_kl", "KL estimate from the policy to its teacher"),
    "clipped_share": ("clipped_share", "Share of tokens that the loss clipped or masked"),
    "tokens_per_s": ("tokens_per_s", "Sample tokens per second of the trainer's time"),
    "mfu": ("mfu", "Share of the GPUs' peak arithmetic"),
    "memory_gib": ("memory_gib", "The first rank's memory in GiB"),
    "staleness_max": ("staleness_max", "Largest staleness"),
    "policy_age": ("policy_age", "Mean staleness of the sampled tokens"),
    "train_seconds": ("train_s", "Seconds that the trainer computed"),
    "publish_seconds": ("publish_s", "Seconds that writing the weights took"),
    "published_bytes": ("published_bytes", "Bytes written for the workers"),
}
_EVAL_GAUGES = {
    "score": "The newest eval score",
    "score_low": "The low end of its 95% interval",
    "score_high": "The high end of its 95% interval",
    "version": "The version that eval_score is of",
}


class LearningMetrics:
    """Gauges that show the newest lines of the journals, and counters of the steps since this start."""

    def __init__(self, config: Config, registry: CollectorRegistry) -> None:
        self._config = config
        gauge = partial(Gauge, namespace="paceline", registry=registry)
        counter = partial(Counter, namespace="paceline", registry=registry)
        self._groups = counter("groups", "Training groups in finished steps", ["outcome"])
        self._wall = counter("step_wall_seconds", "Where finished steps' wall time went", ["stage"])
        self._rewards = gauge("env_reward", "Mean reward in the last step that had the env", ["env"])
        self._tasks = gauge("env_tasks", "Groups by their rewards, in that step", ["env", "outcome"])
        self._held_out = gauge("held_out_loss", "An SFT env's newest loss on its held-out tasks", ["env"])
        self._envs = EnvGauges(registry)
        self._bottleneck = gauge(
            "step_bottleneck", "1 for the stage that the last steps waited for most", ["stage"]
        )
        self._evals = [gauge(f"eval_{name}", meaning, ["env"]) for name, meaning in _EVAL_GAUGES.items()]
        self._by_field: dict[str, Gauge] = {}
        for name, (field, meaning) in _STEP_GAUGES.items():
            self._by_field[field] = gauge(f"step_{name}", f"{meaning}, in the last step")
            self._by_field[field].set(math.nan)
        for env in config.train.envs:
            self._rewards.labels(env).set(math.nan)
        for metric, labels in (
            (self._groups, _OUTCOMES),
            (self._wall, _STAGES),
            (self._bottleneck, _BOTTLENECKS),
        ):
            for label in labels:
                metric.labels(label)

    def restore(self, folder: RunFolder) -> None:
        steps = JournalReader(folder.metrics, StepLine).new_lines()
        self.show(steps, JournalReader(folder.evals, EvalLine).new_lines())

    def show(self, steps: Iterable[StepLine], evals: Iterable[EvalLine]) -> None:
        for step in steps:
            for field, gauge in self._by_field.items():
                gauge.set(or_nan(getattr(step, field)))
            for stage in _BOTTLENECKS:
                self._bottleneck.labels(stage).set(step.bottleneck == stage)
            self._show_envs(step)
        for line in evals:
            if line.env in self._config.eval.envs:
                self._envs.show("eval", line.env, line)
                low, high = line.ci95 or (None, None)
                for gauge, value in zip(self._evals, (line.score, low, high, line.version), strict=True):
                    gauge.labels(line.env).set(or_nan(value))

    def _show_envs(self, step: StepLine) -> None:
        for env in self._config.train.envs:
            if env in step.reward_by_env:
                self._rewards.labels(env).set(or_nan(step.reward_by_env[env]))
            if env in step.held_out_loss:
                self._held_out.labels(env).set(or_nan(step.held_out_loss[env]))
            if figures := step.envs.get(env):
                self._envs.show("train", env, figures)
                for outcome, groups in figures.tasks.items():
                    self._tasks.labels(env, outcome).set(groups)

    def count(self, step: StepLine) -> None:
        for outcome, groups in step.groups.items():
            self._groups.labels(outcome).inc(groups)
        if step.wall:
            for stage in _STAGES:
                self._wall.labels(stage).inc(getattr(step.wall, f"{stage}_s"))
