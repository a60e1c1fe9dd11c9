"""The last stage of a group: advantages relative to its mean, or the reason why it cannot train."""

import statistics

from paceline.arrays import count, ints
from paceline.episode import Split
from paceline.records import GroupRecord, GroupSummary


def conclude(record: GroupRecord, split: Split) -> GroupSummary:
    rewards = [episode.reward for episode in record.episodes if episode.reward is not None]
    if rewards:
        record.metrics |= {"reward": statistics.fmean(rewards), "reward_std": statistics.pstdev(rewards)}
    if split == "train":
        record.drop_reason = record.drop_reason or _add_advantages(record, rewards)
    turns = [turn for episode in record.episodes for turn in episode.turns]
    return GroupSummary(
        rewards=[episode.reward for episode in record.episodes],
        drop_reason=record.drop_reason,
        first_error=next((episode.error[:1000] for episode in record.episodes if episode.error), None),
        truncated=sum(episode.stop not in ("done", "error") for episode in record.episodes),
        malformed=sum(turn.reply.malformed for turn in turns),
        tokens=sum(count(turn.token_ids) for turn in turns),
        oldest_version=min((int(ints(turn.versions).min()) for turn in turns if turn.versions), default=None),
    )


def _add_advantages(record: GroupRecord, rewards: list[float]) -> str | None:
    """A failed episode has no reward, so it is in neither the baseline nor the loss."""
    if len(rewards) < 2:
        return "errors"
    baseline = statistics.mean(rewards)  # exact, so that equal rewards give exact zeros
    for episode in record.episodes:
        if episode.reward is not None:
            episode.advantage = episode.reward - baseline
    teaches = any(episode.advantage and turn.trained for episode in record.episodes for turn in episode.turns)
    return None if teaches else "no_signal"
