"""Prometheus metrics for what each env's episodes were like, with a bounded count of series."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from prometheus_client import CollectorRegistry, Gauge

from orchestrator.results.ledger.lines import EpisodeFigures
from paceline._core.task import Split

MAX_NAMES = 32
"""Of one env's metrics, and of its roles. An env might put a task's id in their names."""
MAX_NAME_CHARACTERS = 100


class EnvGauges:
    """Show the newest line of each env. The first names that it reports get a series, and keep it."""

    def __init__(self, registry: CollectorRegistry) -> None:
        gauge = partial(Gauge, namespace="paceline", registry=registry)
        labels = ["split", "env"]
        self._reply_tokens = gauge("env_reply_tokens", "Mean sampled tokens of an episode", labels)
        self._turns = gauge("env_turns", "Mean turns of an episode", labels)
        self._metrics = gauge("env_metric", "Mean of an env's own metric or reward part", [*labels, "name"])
        self._roles = gauge("env_role_reward", "Mean reward of one role", [*labels, "role"])
        self._left_out = gauge("env_names_left_out", "Metrics and roles that have no series", labels)
        self._names: defaultdict[tuple[Gauge, Split, str], set[str]] = defaultdict(set)

    def show(self, split: Split, env: str, figures: EpisodeFigures) -> None:
        self._reply_tokens.labels(split, env).set(or_nan(figures.reply_tokens))
        self._turns.labels(split, env).set(or_nan(figures.turns))
        left_out = self._show_named(self._metrics, split, env, figures.metrics)
        left_out += self._show_named(self._roles, split, env, figures.roles)
        self._left_out.labels(split, env).set(left_out)

    def _show_named(self, gauge: Gauge, split: Split, env: str, values: Mapping[str, float | None]) -> int:
        """Returns how many of the names there was no room for."""
        names = self._names[gauge, split, env]
        for name in values:
            if len(names) < MAX_NAMES and len(name) <= MAX_NAME_CHARACTERS:
                names.add(name)
        for name in names:
            gauge.labels(split, env, name).set(or_nan(values.get(name)))
        return len(values.keys() - names)


def or_nan(value: float | None) -> float:
    return math.nan if value is None else value
