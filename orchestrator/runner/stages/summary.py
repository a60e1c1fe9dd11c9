"""The last stage of a group: the summary from which the daemon schedules, without reading the episodes."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from orchestrator.results.ledger.tallies import MAX_NAMES, merged_failures
from orchestrator.results.timing import mean_timing
from orchestrator.runner.stages.advantages import add_advantages, is_truncated, played_turns
from paceline._core.arrays import count, ints
from paceline._core.config.schema import Config
from paceline._core.config.secrets import scrubbed
from paceline._core.records import EpisodeRecord, Failure, GroupRecord, GroupSummary, Tally
from paceline._core.rewards import clamped, mean
from paceline._core.task import Split

_ERROR_CHARACTERS = 1000


def summarize_group(record: GroupRecord, split: Split, config: Config, discount: float = 1.0) -> GroupSummary:
    """Also hides secrets in `record`, and adds its reward metrics, and its advantages if it is to train."""
    for episode in record.episodes:
        episode.error = episode.error and scrubbed(episode.error)
        episode.note = episode.note and scrubbed(episode.note)
    if split == "train" and record.objective == "rl":
        record.drop_reason = record.drop_reason or add_advantages(record, config, discount)
    completed = [episode for episode in record.episodes if episode.error is None]
    for episode in completed:
        _add_turn_rewards(episode)
    rewards = [episode.reward for episode in record.episodes if episode.reward is not None]
    if rewards:
        record.metrics |= {"reward": mean(rewards), "reward_std": statistics.pstdev(rewards)}
    failures = [
        Failure(1, each.error_place, each.error[:_ERROR_CHARACTERS]) for each in record.episodes if each.error
    ]
    turns = [turn for episode in record.episodes for turn in episode.turns]
    versions = ints(b"".join(turn.versions for turn in turns))
    played = [turn for turn in turns if turn.hook == "play"]
    branches = [turn.branch_reason for turn in played if turn.branch_reason]
    always_branches = bool(branches) and all(turn.parent is None or turn.branch_reason for turn in played)
    return GroupSummary(
        rewards=[each.reward for each in record.episodes if each.reward is not None or each.error],
        unscored=len(completed) - len(rewards),
        drop_reason=record.drop_reason,
        first_error=failures[0].example if failures else None,
        truncated=sum(map(is_truncated, record.episodes)),
        malformed=sum(turn.reply.malformed for turn in turns),
        tokens=sum(count(turn.token_ids) for turn in turns) if record.objective == "rl" else 0,
        oldest_version=int(versions.min()) if len(versions) else None,
        version_sum=int(versions.sum()),
        timing=mean_timing(episode.timing for episode in record.episodes),
        branched_turns=len(branches),
        branch_reason=branches[0] if always_branches else None,
        reply_tokens=_tally(
            [sum(count(turn.token_ids) for turn in played_turns(each)) for each in completed]
        ),
        turns=_tally([len(played_turns(episode)) for episode in completed]),
        metrics=_tallies(episode.metrics for episode in completed),
        roles=_tallies(episode.role_rewards for episode in completed),
        stops=dict(Counter(episode.stop for episode in record.episodes)),
        failures=merged_failures(failures),
    )


def _add_turn_rewards(episode: EpisodeRecord) -> None:
    """What is reported is the whole that training raises, so the turns' rewards count too."""
    for turn in episode.turns:
        if turn.reward is not None:
            episode.reward = clamped((episode.reward or 0.0) + turn.reward)
            if turn.role is not None and turn.role in episode.role_rewards:
                episode.role_rewards[turn.role] = clamped(episode.role_rewards[turn.role] + turn.reward)


def _tally(values: list[float]) -> Tally | None:
    return Tally(mean(values), len(values)) if values else None


def _tallies(tables: Iterable[Mapping[str, float]]) -> dict[str, Tally]:
    by_name = defaultdict(list)
    for table in tables:
        for name, value in table.items():
            if math.isfinite(value):
                by_name[name].append(value)
    return {name: Tally(mean(values), len(values)) for name, values in list(by_name.items())[:MAX_NAMES]}
