import math
import sys

import msgspec
import numpy as np
import pytest

from orchestrator.results.estimates import paired_interval, pass_at_k
from orchestrator.results.ledger.aggregate import eval_line, step_line
from orchestrator.results.ledger.group import Group
from orchestrator.runner.stages.summary import summarize_group
from paceline._core.arrays import pack_ints
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.records import EpisodeRecord, GroupRecord, GroupSummary, Turn
from paceline._core.reply import Reply
from paceline._core.runfolder.versions import StepResult

LARGEST = sys.float_info.max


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
        error, stop = "failed" if reward is None else None, stops[index] if stops else "done"
        record.episodes.append(EpisodeRecord(reward=reward, error=error, turns=[turn], stop=stop))
    summary = summarize_group(record, "train", config)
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
    with pytest.raises(FatalError, match="one finite number per reward"):
        advantages([1, 3], function=f"{tmp_path}/own.py:short")


@pytest.mark.parametrize("divide", [False, True])
@pytest.mark.parametrize(
    "pair",
    [(0.1 + 0.2, 0.3), (0.1 + 0.2 - 0.3, 0), (1e20 / 3, 1e20 * (1 / 3) + 1e4), (1.0, 1 - 2**-24)],
)
def test_rewards_that_differ_by_rounding_tie(pair, divide):
    assert pair[0] != pair[1] and advantages([*pair, *pair], divide_by_std=divide) == "no_signal"


@pytest.mark.parametrize("pair", [(1e-11, 2e-11), (1e9, 1e9 + 1), (1e7, 1e7 + 1), (0.3, 0.3 + 1e-9)])
def test_a_small_true_difference_is_signal(pair):
    worse, better = advantages(list(pair))
    assert worse < 0 < better


def test_rounding_reaches_neither_an_advantage_nor_a_users_function(tmp_path):
    assert advantages([0.1, 0.2, 0.3])[1] == 0
    (tmp_path / "own.py").write_text("best = lambda rewards: [r == max(rewards) for r in rewards]")
    assert advantages([0.1 + 0.2, 0.3, 0], function=f"{tmp_path}/own.py:best") == [1, 1, 0]
    assert pass_at_k([[sum([0.1] * 10) - 1e-16, 0.0]]) == {1: 0.5, 2: 1.0}


def test_the_largest_rewards_give_advantages_that_float32_can_square():
    rewards = [LARGEST, LARGEST, LARGEST, -LARGEST]
    assert advantages(rewards, divide_by_std=True) == pytest.approx([0.5, 0.5, 0.5, -1.5])
    plain = advantages(rewards)
    assert plain == pytest.approx([1e9 / 3] * 3 + [-1e9]) and np.isfinite(np.float32(plain) ** 2).all()
    assert advantages([LARGEST] * 4) == "no_signal"


def test_the_largest_rewards_give_finite_lines_and_intervals():
    groups = [
        Group(id=n, split="eval", env="e", draw=n, task_index=n, size=2, version=0, summary=summary)
        for n, summary in enumerate(GroupSummary(rewards=[each] * 2) for each in (LARGEST, LARGEST, -LARGEST))
    ]
    for line in (step_line(1, StepResult(), groups, 1.0), eval_line("e", 0, None, groups, 1.0)):
        assert msgspec.json.decode(msgspec.json.encode(line), type=type(line)) == line
    assert line.score == pytest.approx(LARGEST / 3) and line.ci95 == (-LARGEST, LARGEST)
    assert all(map(math.isfinite, paired_interval([(LARGEST, -LARGEST), (-LARGEST, LARGEST)])))
