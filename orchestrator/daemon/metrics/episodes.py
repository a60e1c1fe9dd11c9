"""Prometheus metrics for episodes: counts and times, by split and env."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from orchestrator.runner.metrics import EPISODE_PARTS, TURN_PARTS, GroupMetrics
from paceline._core.process.buckets import Buckets
from paceline._core.records import GroupSummary, Stop
from paceline._core.task import Split

log = logging.getLogger(__name__)

_LABELS = ["split", "env"]
_COUNTS = {
    "episodes": "Episodes that ended",
    "episode_errors": "Episodes that failed",
    "truncated_episodes": "Episodes that ran out of tokens, context, turns or time",
    "sampled_tokens": "Tokens sampled",
    "malformed_tool_calls": "Unreadable tool calls",
    "branched_turns": "Turns whose history had changed, so that they did not extend the sampled ids",
}


class _Totals:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.stops: Counter[str] = Counter()
        self.has_warned_of_branches = False
        self.times = {part: Buckets() for part in ("total", *EPISODE_PARTS, *TURN_PARTS)}


class EpisodeCollector(Collector):
    """Every series starts at 0, or `rate` would miss its first rise."""

    def __init__(self, envs: Iterable[tuple[Split, str]]) -> None:
        self._totals = {env: _Totals() for env in envs}
        self._created = time.time()

    def count(self, split: Split, env: str, summary: GroupSummary, metrics: GroupMetrics) -> None:
        totals = self._totals[split, env]
        totals.counts.update(
            episodes=summary.episodes,
            episode_errors=summary.rewards.count(None),
            truncated_episodes=summary.truncated,
            sampled_tokens=summary.tokens,
            malformed_tool_calls=summary.malformed,
            branched_turns=summary.branched_turns,
        )
        if summary.branch_reason and not totals.has_warned_of_branches:
            totals.has_warned_of_branches = True
            log.warning(
                "%s env %s: the history is rewritten at every turn: %s", split, env, summary.branch_reason
            )
        totals.stops.update(metrics.stops)
        for part, buckets in metrics.times.items():
            totals.times[part].add(buckets)

    def collect(self) -> Iterator[Metric]:
        for name, meaning in _COUNTS.items():
            counter = CounterMetricFamily(f"paceline_{name}", meaning, labels=_LABELS)
            for labels, totals in self._totals.items():
                counter.add_metric(labels, totals.counts[name], self._created)
            yield counter
        stops = CounterMetricFamily(
            "paceline_episode_stops", "Episodes by how they ended", labels=[*_LABELS, "stop"]
        )
        whole = HistogramMetricFamily("paceline_episode_seconds", "An episode's whole time", labels=_LABELS)
        for labels, totals in self._totals.items():
            totals.times["total"].show_in(whole, *labels)
            for stop in get_args(Stop):
                stops.add_metric([*labels, stop], totals.stops[stop])
        yield stops
        yield whole
        yield self._by_part("paceline_episode_part_seconds", "An episode's time in one part", EPISODE_PARTS)
        yield self._by_part("paceline_turn_part_seconds", "A turn's time in the model or the env", TURN_PARTS)

    def _by_part(self, name: str, meaning: str, parts: tuple[str, ...]) -> Metric:
        family = HistogramMetricFamily(name, meaning, labels=[*_LABELS, "part"])
        for labels, totals in self._totals.items():
            for part in parts:
                totals.times[part].show_in(family, *labels, part)
        return family
