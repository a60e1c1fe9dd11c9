"""The last stage of a group: the summary from which the daemon schedules, without reading the episodes."""

import statistics

from orchestrator.results.timing import mean_timing
from orchestrator.runner.stages.advantages import add_advantages, is_truncated
from paceline._core.arrays import count, ints
from paceline._core.config.schema import Config
from paceline._core.records import GroupRecord, GroupSummary
from paceline._core.rewards import mean
from paceline._core.task import Split


def summarize_group(record: GroupRecord, split: Split, config: Config) -> GroupSummary:
    """Also adds the reward metrics to `record`, and its advantages if it is for training."""
    rewards = [episode.reward for episode in record.episodes if episode.reward is not None]
    if rewards:
        record.metrics |= {"reward": mean(rewards), "reward_std": statistics.pstdev(rewards)}
    if split == "train":
        record.drop_reason = record.drop_reason or add_advantages(record, config)
    turns = [turn for episode in record.episodes for turn in episode.turns]
    versions = ints(b"".join(turn.versions for turn in turns))
    played = [turn for turn in turns if turn.hook == "play"]
    branches = [turn.branch_reason for turn in played if turn.branch_reason]
    always_branches = bool(branches) and all(turn.parent is None or turn.branch_reason for turn in played)
    return GroupSummary(
        rewards=[episode.reward for episode in record.episodes],
        drop_reason=record.drop_reason,
        first_error=next((episode.error[:1000] for episode in record.episodes if episode.error), None),
        truncated=sum(map(is_truncated, record.episodes)),
        malformed=sum(turn.reply.malformed for turn in turns),
        tokens=sum(count(turn.token_ids) for turn in turns),
        oldest_version=int(versions.min()) if len(versions) else None,
        version_sum=int(versions.sum()),
        timing=mean_timing(episode.timing for episode in record.episodes),
        branched_turns=len(branches),
        branch_reason=branches[0] if always_branches else None,
    )
