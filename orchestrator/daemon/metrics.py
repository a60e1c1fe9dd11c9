"""What /metrics shows. Labels come from the config alone, so the count of series stays fixed."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, Summary
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from orchestrator.fleet.worker import UpdateTimes
from orchestrator.schedule.planner import Plan
from paceline.records import GroupSummary
from paceline.runfolder.faults import recorded_faults
from paceline.runfolder.layout import RunFolder
from paceline.runfolder.registry import Role

_STEP_FIGURES = {
    "reward": "Mean reward",
    "loss": "Loss",
    "grad_norm": "Gradient norm before clipping",
    "mismatch": "KL estimate between sampler and trainer",
    "entropy": "Mean entropy of the trained tokens",
    "clipped_share": "Share of tokens that the loss clipped or masked",
    "tokens_per_s": "Sample tokens per second of the trainer's time",
    "mfu": "Share of the GPUs' peak arithmetic",
    "memory_gib": "The first rank's memory in GiB",
    "staleness_max": "Largest staleness",
    "train_s": "Seconds that the trainer computed",
}


class _Restarts(Collector):
    """From the run folder, since the orchestrator does not see its own."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily("paceline_restarts", "Processes that were replaced", labels=["role"])
        roles = [fault.role for fault in recorded_faults(self._folder)]
        for role in get_args(Role):
            family.add_metric([role], roles.count(role))
        yield family


class Metrics:
    def __init__(self, folder: RunFolder) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(_Restarts(folder))
        self.step = self._gauge("step", "The last finished step")
        self.workers = self._gauge("workers_serving", "Workers that get traffic")
        self.runners = self._gauge("runners_ready", "Runners that take groups")
        self.stalled = self._gauge("stalled", "1 while the run makes no progress")
        self._playing = self._gauge("groups_playing", "Groups in flight", "split")
        self._eval_score = self._gauge("eval_score", "The newest eval score", "env")
        self._eval_version = self._gauge("eval_version", "The version that eval_score is of", "env")
        self._last_step = {
            field: self._gauge(
                f"step_{field}".replace("train_s", "train_seconds"), f"{meaning}, in the last step"
            )
            for field, meaning in _STEP_FIGURES.items()
        }
        self._paused = self._summary("update_pause_seconds", "Time that a worker was paused for new weights")
        self._delay = self._summary(
            "update_delay_seconds", "Time from an optimizer step until a worker served it"
        )
        self.lost_groups = self._counter("groups_lost", "Groups in flight when their runner ended")
        self._groups = self._counter("groups", "Training groups in finished steps", "outcome")
        self._episodes = self._counter("episodes", "Episodes that ended", "split", "env")
        self._errors = self._counter("episode_errors", "Episodes that failed", "split", "env")
        self._tokens = self._counter("sampled_tokens", "Tokens sampled", "split", "env")
        self._malformed = self._counter("malformed_tool_calls", "Unreadable tool calls", "split", "env")

    def count_group(self, split: str, env: str, summary: GroupSummary) -> None:
        self._episodes.labels(split, env).inc(len(summary.rewards))
        self._errors.labels(split, env).inc(summary.rewards.count(None))
        self._tokens.labels(split, env).inc(summary.tokens)
        self._malformed.labels(split, env).inc(summary.malformed)

    def count_update(self, times: UpdateTimes) -> None:
        self._paused.observe(times.paused_s)
        self._delay.observe(times.since_step_s)

    def count_plan(self, plan: Plan) -> None:
        self.step.set(plan.version)
        for split, groups in plan.playing.items():
            self._playing.labels(split).set(groups)
        for line in plan.steps:
            for field, gauge in self._last_step.items():
                value = getattr(line, field)
                gauge.set(float("nan") if value is None else value)
            for outcome, groups in line.groups.items():
                self._groups.labels(outcome).inc(groups)
        for result in plan.evals:
            self._eval_score.labels(result.env).set(result.score)
            self._eval_version.labels(result.env).set(result.version)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="paceline", registry=self.registry)

    def _summary(self, name: str, meaning: str) -> Summary:
        return Summary(name, meaning, namespace="paceline", registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="paceline", registry=self.registry)
