import msgspec
import pytest

from orchestrator.runner.advantages import conclude
from paceline.arrays import pack_ints
from paceline.config.schema import Config
from paceline.process.role import Fatal
from paceline.records import EpisodeRecord, GroupRecord, Turn
from paceline.reply import Reply


def advantages(rewards, lengths=None, stops=None, loss="cispo", **settings):
    tables = {"run": {"dir": "-"}, "model": {"name": "m"}, "train": {"advantage": settings}}
    config = msgspec.convert(tables | {"trainer": {"loss": {"name": loss}}}, Config)
    record = GroupRecord()
    for index, reward in enumerate(rewards):
        turn = Turn(
            token_ids=pack_ints([1] * (lengths[index] if lengths else 1)),
            temperature=1,
            reply=Reply(),
            trained=True,
        )
        record.episodes.append(
            EpisodeRecord(reward=reward, turns=[turn], stop=stops[index] if stops else "done")
        )
    summary = conclude(record, "train", config)
    assert summary.rewards == rewards
    return summary.drop_reason or [episode.advantage for episode in record.episodes]


def test_they_are_divided_by_the_spread_if_the_loss_or_the_config_says():
    assert advantages([0, 4, 8]) == advantages([0, 4, 8], loss="grpo", divide_by_std=False) == [-4, 0, 4]
    assert advantages([0, 4, 8], loss="grpo") == pytest.approx([-1, 0, 1], abs=1e-4)


@pytest.mark.parametrize("divide", [False, True])
def test_equal_rewards_have_no_signal_and_a_lone_loser_stays_bounded(divide):
    assert advantages([0.95] * 8, divide_by_std=divide) == "no_signal"
    assert advantages([None, *[0.95] * 7], divide_by_std=divide) == "no_signal"
    loser, *others = advantages([0, *[0.95] * 7], divide_by_std=divide)
    assert -3 < loser < 0 < min(others)


def test_the_length_penalty_rises_between_its_two_lengths():
    penalty = {"free_tokens": 10, "full_tokens": 20}
    assert advantages([1, 1, 1, 1], [5, 15, 15, 30], length_penalty=penalty) == [0.5, 0, 0, -0.5]


def test_a_masked_truncated_episode_is_in_the_baseline_but_not_the_loss():
    assert advantages([0, 1], stops=["length", "done"], mask_truncated=True) == [None, 0.5]
    assert advantages([0, 1], stops=["length", "timeout"], mask_truncated=True) == "no_signal"


def test_a_users_function(tmp_path):
    (tmp_path / "own.py").write_text(
        "def best(rewards):\n    return [r == max(rewards) for r in rewards]\nshort = lambda r: [1]"
    )
    assert advantages([1, None, 3], function=f"{tmp_path}/own.py:best") == [0, None, 1]
    with pytest.raises(Fatal, match="one finite number per reward"):
        advantages([1, 3], function=f"{tmp_path}/own.py:short")
