"""The lines of metrics.jsonl and evals.jsonl. docs/run-folder.md describes their fields."""

import msgspec

from orchestrator.results.wall_time import Bottleneck, WallTime
from paceline._core.records import ChatPath, Failure, Timing
from paceline._core.runfolder.versions import StepResult


class EpisodeFigures(msgspec.Struct, kw_only=True):
    """What one env's episodes were like. The means are over those that did not fail."""

    reply_tokens: float | None = None
    """Of all the turns of an episode's `play`."""
    turns: float | None = None
    metrics: dict[str, float | None] = {}
    """The env's own, with the parts of its rewards."""
    roles: dict[str, float | None] = {}
    """The reward of each."""
    stops: dict[str, int] = {}
    failures: list[Failure] = []


class EnvFigures(EpisodeFigures, kw_only=True):
    """One training env's part of a step."""

    reward: float | None
    episodes: int
    tasks: dict[str, int] = {}
    """How many of its groups were "unsolved", "mixed" and "solved"."""


class StepLine(StepResult, kw_only=True):
    """A line of metrics.jsonl."""

    step: int
    reward: float | None
    reward_by_env: dict[str, float | None]
    groups: dict[str, int]
    """How many were trained, and how many dropped for each reason."""
    staleness_mean: float | None
    staleness_max: int | None
    episodes: int
    errors: int
    truncated: int
    malformed_tool_calls: int
    first_error: str | None
    elapsed_s: float
    policy_age: float | None = None
    """Staleness as a mean over the sampled tokens, each by its own version."""
    timing: Timing | None = None
    """The episodes' mean."""
    wall: WallTime | None = None
    bottleneck: Bottleneck | None = None
    branched_turns: int = 0
    """How many turns did not extend the sampled ids, because their history had changed."""
    branch_reasons: dict[str, str] = msgspec.field(default_factory=dict)
    """By env, where the history changed in a group whose every turn branched."""
    envs: dict[str, EnvFigures] = msgspec.field(default_factory=dict)


class EvalLine(EpisodeFigures, kw_only=True):
    """A line of evals.jsonl."""

    env: str
    version: int
    path: ChatPath
    endpoint: str | None
    score: float | None
    """None, like `ci95`, only if a judge failed on every task."""
    score_completed: float | None
    ci95: tuple[float, float] | None
    episodes: int
    errors: int
    truncated: int
    malformed_tool_calls: int
    first_error: str | None
    elapsed_s: float
    timing: Timing | None = None
    unjudged: int = 0
    """The `errors` that are not in `score`: those of groups whose judge failed."""
    repeated_tasks: int = 0
    """How many tasks repeat an earlier one, and count as more tries at that."""

    @property
    def score_text(self) -> str:
        return "no score" if self.score is None else f"{self.score:.3f}"
