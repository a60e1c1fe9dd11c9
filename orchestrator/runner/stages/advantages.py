"""Computes a group's advantages: by default, each episode's reward less the group's mean.

Each role is compared only with itself. Where turns have rewards or a discount, their returns are compared.
"""

import itertools
import math
import statistics
from fractions import Fraction

from paceline._core.arrays import count
from paceline._core.config.losses import divides_by_std
from paceline._core.config.schema import Config, LengthPenalty
from paceline._core.errors import FatalError, one_line
from paceline._core.process.user_code import load_named
from paceline._core.records import EpisodeRecord, GroupRecord, Turn
from paceline._core.rewards import clamped, is_tie, with_ties_equal

_SMALL_STD = 1e-4
_MAX_ADVANTAGE = 10**9  # the trainer squares its gradients in float32

_Credit = tuple[list[Turn], Fraction]
"""Some turns, and the advantage that they share."""


def add_advantages(record: GroupRecord, config: Config, discount: float = 1.0) -> str | None:
    """Set the advantages, and return the reason to drop the group, if there is one.

    An episode that failed, stalled or made no chat in `play` is in neither the baseline nor the loss.
    """
    settings, is_taught = config.train.advantage, record.teacher_weight > 0
    fewest = 1 if is_taught else 2
    scored = [each for each in record.episodes if each.error is None]
    if len(scored) < fewest:
        return "errors"
    eligible = [each for each in scored if played_turns(each) and not each.stalled]
    if len(eligible) < fewest:
        return "no_signal"
    roles = dict.fromkeys(turn.role for each in eligible for turn in played_turns(each))
    credits = [credit for role in roles for credit in _credits(eligible, role, discount, config)]
    scale = Fraction(1)
    if (largest := max(abs(advantage) for _, advantage in credits)) > _MAX_ADVANTAGE:
        scale = _MAX_ADVANTAGE / largest
        record.metrics["advantages_scaled_down"] = 1.0
    for turns, advantage in credits:
        for turn in turns:
            turn.advantage = float(advantage * scale)
    trained = [each for each in eligible if not (settings.mask_truncated and is_truncated(each))]
    has_signal = any(
        turn.trained and (turn.advantage or is_taught) for each in trained for turn in each.turns
    )
    for episode in eligible:
        _hoist_advantage(episode)
        if settings.mask_truncated and is_truncated(episode):
            episode.advantage = None
    return None if has_signal else "no_signal"


def _credits(
    episodes: list[EpisodeRecord], role: str | None, discount: float, config: Config
) -> list[_Credit]:
    parts: list[list[Turn]] = []
    rewards: list[float] = []
    for episode in episodes:
        if turns := [turn for turn in played_turns(episode) if turn.role == role]:
            own = episode.reward if role is None else episode.role_rewards.get(role, episode.reward)
            parts.append(turns)
            rewards.append((own or 0.0) - _length_penalty(episode, config.train.advantage.length_penalty))
    if discount == 1 and not any(turn.reward for turns in parts for turn in turns):
        return list(zip(parts, _compared(rewards, config), strict=True))
    returns = [_returns(turns, reward, discount) for turns, reward in zip(parts, rewards, strict=True)]
    if all(each == returns[0] for each in returns):  # the turns would differ only by their place
        return [(turns, Fraction(0)) for turns in parts]
    advantages = _compared(list(itertools.chain(*returns)), config)
    return [([turn], each) for turn, each in zip(itertools.chain(*parts), advantages, strict=True)]


def _returns(turns: list[Turn], final_reward: float, discount: float) -> list[float]:
    """The episode's reward counts as the last turn's."""
    returns, later = [], final_reward
    for turn in reversed(turns):
        returns.append(clamped((turn.reward or 0.0) + later))
        later = discount * returns[-1]
    return returns[::-1]


def _compared(rewards: list[float], config: Config) -> list[Fraction]:
    if len(rewards) < 2:
        return [Fraction(0)] * len(rewards)
    if function := config.train.advantage.function:
        return _from_user_function(function, with_ties_equal(rewards))
    return _relative_to_mean(with_ties_equal(rewards), config)


def _hoist_advantage(episode: EpisodeRecord) -> None:
    """The episode gets its turns' mean. They keep their own only if they differ."""
    turns = played_turns(episode)
    advantages = [turn.advantage or 0.0 for turn in turns]
    if len(set(advantages)) > 1:
        episode.advantage = statistics.fmean(advantages)
        return
    episode.advantage = advantages[0]
    for turn in turns:
        turn.advantage = None


def _relative_to_mean(rewards: list[float], config: Config) -> list[Fraction]:
    """As fractions, since subtracting finite floats can overflow."""
    baseline = statistics.mean(rewards)  # exact, so that equal rewards give exact zeros
    spread = Fraction(1)
    if divides_by_std(config):
        spread = 2 * Fraction(statistics.stdev(reward / 2 for reward in rewards) + _SMALL_STD / 2)
    return [
        Fraction(0) if is_tie(reward, baseline) else (Fraction(reward) - Fraction(baseline)) / spread
        for reward in rewards
    ]


def _from_user_function(reference: str, rewards: list[float]) -> list[Fraction]:
    try:
        advantages = [float(each) for each in load_named(reference)(list(rewards))]
        if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
            raise ValueError(f"it must give one finite number per reward, not {advantages}")
    except BaseException as error:
        raise FatalError(f"train.advantage.function failed on {rewards}: {one_line(error)}") from error
    return [Fraction(0 if is_tie(each, 0) else each) for each in advantages]


def played_turns(episode: EpisodeRecord) -> list[Turn]:
    return [turn for turn in episode.turns if turn.hook == "play"]


def _length_penalty(episode: EpisodeRecord, penalty: LengthPenalty | None) -> float:
    if penalty is None:
        return 0.0
    excess = sum(count(turn.token_ids) for turn in played_turns(episode)) - penalty.free_tokens
    share = min(1.0, max(0.0, excess / (penalty.full_tokens - penalty.free_tokens)))
    episode.metrics["length_penalty"] = penalty.size * share
    return penalty.size * share


def is_truncated(episode: EpisodeRecord) -> bool:
    return episode.stop not in ("done", "error")
