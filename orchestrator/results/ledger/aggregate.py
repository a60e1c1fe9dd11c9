"""Computes a step's or an eval's line from its groups in the ledger."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from orchestrator.results.estimates import interval
from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.lines import EnvFigures, EvalLine, StepLine
from orchestrator.results.ledger.tallies import episode_figures, task_outcomes
from orchestrator.results.timing import mean_timing
from orchestrator.results.wall_time import WallClock
from paceline._core import rewards
from paceline._core.records import GroupSummary, Timing
from paceline._core.runfolder.versions import StepResult


def step_line(
    step: int, result: StepResult, groups: list[Group], elapsed_s: float, clock: WallClock | None = None
) -> StepLine:
    timing = _timing(groups)
    wall = clock.close_step(elapsed_s, timing, result) if clock else None
    oldest = (each.oldest_version for each in _summaries(groups))
    staleness = [step - 1 - version for version in oldest if version is not None]
    names = sorted({group.env for group in groups})
    envs = {name: _env_figures([group for group in groups if group.env == name]) for name in names}
    return StepLine(
        step=step,
        reward=mean_reward(groups),
        reward_by_env={name: figures.reward for name, figures in envs.items()},
        envs=envs,
        groups=dict(Counter(group.reason or group.status for group in groups)),
        staleness_mean=rewards.mean(staleness) if staleness else None,
        staleness_max=max(staleness, default=None),
        elapsed_s=round(elapsed_s, 3),
        policy_age=_policy_age(step, groups),
        timing=timing,
        wall=wall,
        bottleneck=clock.bottleneck if clock else None,
        branched_turns=sum(each.branched_turns for each in _summaries(groups)),
        branch_reasons={
            group.env: group.summary.branch_reason
            for group in groups
            if group.summary and group.summary.branch_reason
        },
        **_counts(groups),
        **msgspec.structs.asdict(result),
    )


def eval_line(
    env: str,
    version: int,
    endpoint: str | None,
    groups: list[Group],
    elapsed_s: float,
    repeats: Mapping[int, int] = {},
) -> EvalLine:
    scored = [group for group in groups if not group.is_unjudged]
    by_task = list(map(rewards.mean, rewards_by_task(scored, repeats)))
    return EvalLine(
        env=env,
        version=version,
        path="endpoint" if endpoint else "renderer",
        endpoint=endpoint,
        score=rewards.mean(by_task) if by_task else None,
        score_completed=mean_reward(groups),
        ci95=interval(by_task) if by_task else None,
        unjudged=sum(group.size for group in groups if group.is_unjudged),
        repeated_tasks=sum(group.task_index in repeats for group in groups),
        elapsed_s=round(elapsed_s, 3),
        timing=_timing(groups),
        **_counts(groups),
        **episode_figures(_summaries(groups)),
    )


def _env_figures(groups: list[Group]) -> EnvFigures:
    summaries = _summaries(groups)
    return EnvFigures(
        reward=mean_reward(groups),
        episodes=sum(each.episodes for each in summaries),
        tasks=task_outcomes(summaries),
        **episode_figures(summaries),
    )


def rewards_of(group: Group) -> list[float]:
    """The group's rewards with failures as 0, as in an eval's score."""
    return [reward or 0.0 for reward in group.rewards]


def rewards_by_task(groups: list[Group], repeats: Mapping[int, int]) -> list[list[float]]:
    """The rewards of each task. `repeats` maps a repeated task's index to the first, which it joins."""
    if not repeats:
        return list(map(rewards_of, groups))
    tasks: dict[int, list[float]] = {}
    for group in groups:
        tasks.setdefault(repeats.get(group.task_index, group.task_index), []).extend(rewards_of(group))
    return list(tasks.values())


def _summaries(groups: Iterable[Group]) -> list[GroupSummary]:
    return [group.summary or GroupSummary(rewards=group.rewards) for group in groups]


def mean_reward(groups: Iterable[Group]) -> float | None:
    """The mean over the episodes that did not fail."""
    known = [reward for group in groups for reward in group.rewards if reward is not None]
    return rewards.mean(known) if known else None


def _timing(groups: list[Group]) -> Timing | None:
    timings = [each.timing for each in _summaries(groups) if each.timing for _ in range(each.episodes)]
    return mean_timing(timings) if timings else None


def _policy_age(step: int, groups: list[Group]) -> float | None:
    known = [(each.version_sum, each.tokens) for each in _summaries(groups) if each.version_sum is not None]
    tokens = sum(tokens for _, tokens in known)
    return step - 1 - sum(versions for versions, _ in known) / tokens if tokens else None


def _counts(groups: list[Group]) -> dict[str, Any]:
    summaries = _summaries(groups)
    return {
        "episodes": sum(each.episodes for each in summaries),
        "errors": sum(each.rewards.count(None) for each in summaries),
        "truncated": sum(each.truncated for each in summaries),
        "malformed_tool_calls": sum(each.malformed for each in summaries),
        "first_error": next((each.first_error for each in summaries if each.first_error), None),
    }
