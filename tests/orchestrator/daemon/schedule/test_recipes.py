"""Curricula, weight schedules, epochs and eval intervals: the real planner, with scripted rewards."""

from collections import Counter

import msgspec
import pytest

from orchestrator.daemon.schedule.curriculum import PlayedTask
from orchestrator.daemon.schedule.planner import Events, Planner
from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.ledger import Ledger
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.records import GroupSummary
from paceline._core.runfolder.versions import StepResult


def played(envs, steps, tasks=64, restart_every=0, trainer_lag=0, run=None, evals=None):
    """The groups and the eval lines of a run in which one task in 8 has mixed rewards."""
    tables = {"run": {"dir": "-", "steps": steps} | (run or {}), "model": {"name": "m"}}
    tables["train"] = {"envs": {name: {"env": "-"} | env for name, env in envs.items()}}
    tables["eval"] = {"every": 2, "envs": {name: {"env": "-"} | env for name, env in (evals or {}).items()}}
    config, ledger = msgspec.convert(tables, Config), Ledger.own(":memory:")
    sizes = {key: tasks if key[0] == "train" else 1 for key in config.envs()}
    planner, events, lines = Planner(config, ledger, sizes, lambda: 0.0), Events(serving=0), []
    for turn in range(1, 10_000):
        plan = planner.advance(events)
        lines += plan.evals
        if plan.done:
            return ledger.groups_after(0, 10**6), lines
        events = Events(serving=plan.version)
        if restart_every and turn % restart_every == 0:
            planner = Planner(config, ledger, sizes, lambda: 0.0)
            continue
        for group in plan.start:
            rewards = [0.0, 1.0] if group.task_index % 8 == 0 else [float(group.task_index % 2)] * 2
            events.finished[group.id] = GroupSummary(rewards=rewards)
            events.task_ids[group.id] = f"task-{group.task_index}"
        if turn % (trainer_lag + 1) == 0:
            events.published = {step: StepResult() for step in range(plan.version + 1, plan.sealed_steps + 1)}
    raise AssertionError("the run does not end")


def order(groups):
    return [group.task_index for group in groups]


def test_the_curriculum_moves_to_the_tasks_that_teach_and_still_tries_the_others():
    drawn = order(played({"a": {"curriculum": "middling"}}, 200)[0])
    assert sum(index % 8 == 0 for index in drawn[-800:]) > 0.8 * 800
    assert len(set(drawn)) > 60 and any(index % 8 and index in drawn[:800] for index in drawn[-800:])


def test_it_begins_in_the_plain_order_and_outlasts_one_group_without_signal():
    assert order(played({"a": {"curriculum": "middling"}}, 3)[0]) == order(played({"a": {}}, 3)[0])
    task = None
    for rewards in ([0.0, 1.0], [0.0, 0.0], [0.0, None]):
        group = Group(id=1, split="train", env="a", draw=0, task_index=0, size=2, version=0)
        group.summary = GroupSummary(rewards=rewards)
        task = PlayedTask.after(group, task)
    assert (task.visits, task.rewards, task.spread, task.widest_spread) == (3, (0,), 0.125, 0.5)


def test_its_order_follows_from_the_seed_alone_whatever_the_restarts_and_the_timing():
    envs = {"a": {"curriculum": "middling"}}
    calm = order(played(envs, 30)[0])
    assert calm == order(played(envs, 30, restart_every=4)[0]) == order(played(envs, 30, trainer_lag=3)[0])
    assert calm != order(played(envs, 30, run={"seed": 1})[0])


def test_a_users_sampler_sees_the_recorded_rewards(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def next_if_solved(history, seed):\n"
        "    solved = [index for index, task in history.played.items() if min(task.rewards) == 1]\n"
        "    assert all(task.id == f'task-{n}' and task.visits for n, task in history.played.items())\n"
        "    return max(solved, default=-1) + 2\n"
        "def beyond(history, seed):\n"
        "    return history.count\n"
    )
    drawn = order(played({"a": {"curriculum": f"{tmp_path}/mine.py:next_if_solved"}}, 9)[0])
    assert drawn == [1] * 24 + [3] * 24 + [5] * 24
    with pytest.raises(FatalError, match=r"train.envs.a.curriculum failed: .*from 0 to 63, not 64"):
        played({"a": {"curriculum": f"{tmp_path}/mine.py:beyond"}}, 1)


def test_weights_follow_their_schedules():
    envs = {"a": {"weight_schedule": [[10, 1], [30, 0]], "objective": "sft"}}
    envs["b"] = {"weight_schedule": [[10, 0], [30, 1]], "group_size": 4}
    groups, _ = played(envs, 40, restart_every=5)
    shares = [sum(group.env == "a" for group in groups[start : start + 80]) for start in range(0, 320, 80)]
    assert shares == pytest.approx([80, 58, 18, 0], abs=3) and (shares[0], shares[3]) == (80, 0)
    assert {(group.env, group.size) for group in groups} == {("a", 1), ("b", 4)}


@pytest.mark.parametrize("restart_every", [0, 3])
def test_epochs_take_every_task_equally_often_and_end_in_a_short_step(restart_every):
    envs = {"a": {"objective": "sft"}, "b": {"objective": "sft", "weight": 5}}
    groups, _ = played(envs, 6, tasks=11, restart_every=restart_every, run={"epochs": 2})
    assert Counter((group.env, group.task_index) for group in groups) == {
        (env, index): 2 for env in "ab" for index in range(11)
    }
    assert list(Counter(group.step for group in groups).values()) == [8] * 5 + [4]
    assert {group.status for group in groups} == {"trained"}


def test_an_eval_env_may_have_its_own_interval():
    _, lines = played({"a": {}}, 7, evals={"usual": {}, "seldom": {"every": 3}, "ends": {"every": 0}})
    versions = {
        env: [line.version for line in lines if line.env == env] for env in ("usual", "seldom", "ends")
    }
    assert versions == {"usual": [0, 2, 4, 6, 7], "seldom": [0, 3, 6, 7], "ends": [0, 7]}
