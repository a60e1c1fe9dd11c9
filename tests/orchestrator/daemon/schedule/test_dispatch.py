"""The real planner and dispatcher, with scripted runners that crash."""

import random

import msgspec
import pytest

from orchestrator.daemon.schedule.dispatch import Dispatcher
from orchestrator.daemon.schedule.planner import Events, Planner
from orchestrator.results.ledger.ledger import Ledger
from orchestrator.runner.room import Room
from paceline._core.config.schema import Config
from paceline._core.records import GroupSummary


class ScriptedRunners:
    """One step, played in rounds. In a round, a runner either finishes all that it plays, or crashes."""

    def __init__(self, groups, runners=1):
        train = {"groups_per_step": groups, "group_size": 2, "envs": {"a": {"env": "a"}}}
        plain = {"run": {"dir": "-", "steps": 1}, "model": {"name": "m"}, "train": train}
        self.config, self.ledger = msgspec.convert(plain, Config), Ledger.own(":memory:")
        self.runners, self.crashes = range(runners), 0
        self.restart()

    def restart(self):
        self.planner = Planner(self.config, self.ledger, {("train", "a"): 1000}, lambda: 0.0)
        self.dispatcher = Dispatcher(len(self.runners))
        self.advance(Events(serving=0))

    def advance(self, events):
        for runner in self.runners:
            self.dispatcher.mark_ready(runner)
        for group in self.planner.advance(events).start:
            self.dispatcher.add(group)

    def play_round(self, crashes=lambda ids: False):
        """How many groups each runner played."""
        events, counts = Events(serving=0), []
        assigned = self.dispatcher.assign()
        for runner in self.runners:
            ids = [job.group.id for index, job in assigned if index == runner]
            counts.append(len(ids))
            if crashes(ids):
                self.crashes += 1
                events.lost += self.dispatcher.mark_dead(runner)
                events.lost_alone.update(ids if len(ids) == 1 else ())
                continue
            for group_id in ids:
                self.dispatcher.finish(runner, group_id)
                events.finished[group_id] = GroupSummary(rewards=[0.0, 1.0])
        self.advance(events)
        return counts

    def dropped(self):
        assert self.ledger.sealed_steps() == 1
        return {group.id for group in self.ledger.groups_of_step(1) if group.reason}


def test_groups_stay_concurrent_after_crashes_that_are_no_tasks_fault():
    world = ScriptedRunners(16)
    for _ in range(2):
        assert world.play_round(lambda ids: True) == [16]
    assert [world.play_round(), world.play_round()] == [[8], [8]]
    assert world.dropped() == set()


@pytest.mark.parametrize("runners", [1, 4])
@pytest.mark.parametrize("killers", [{1}, {128}, {7, 8, 90}])
def test_only_a_task_that_kills_runners_is_dropped(runners, killers):
    world = ScriptedRunners(128, runners)
    for _ in range(40):
        world.play_round(killers.intersection)
    assert world.dropped() == killers
    assert world.crashes <= 6 * len(killers)


def test_runners_that_cannot_hold_all_groups_at_once_lose_none():
    world = ScriptedRunners(32)
    for _ in range(50):
        world.play_round(lambda ids: len(ids) > 2)
    assert world.dropped() == set()


def test_restarts_of_the_orchestrator_drop_no_group():
    world = ScriptedRunners(1)
    for _ in range(10):
        world.restart()
    assert world.play_round() == [1]
    assert world.dropped() == set()


def queued(rooms, cpus, size=2, is_capped=False):
    """Runners with so many CPUs, and a group for each of `cpus`, with ids from 1."""
    dispatcher, ledger = Dispatcher(0), Ledger.own(":memory:")
    for room in rooms:
        dispatcher.mark_ready(dispatcher.free_index, Room(100, room, 100))
    for draw, need in enumerate(cpus):
        dispatcher.add(ledger.admit("train", "a", draw, draw, size, 0), is_capped, Room(1, need))
    return dispatcher


def placed(dispatcher):
    return {job.group.id: (runner, job.at_once) for runner, job in dispatcher.assign()}


def test_a_large_group_is_not_overtaken_and_keeps_no_small_runner_idle():
    dispatcher = queued([8, 2], cpus=[3, 4, 1, 1])
    assert placed(dispatcher) == {1: (0, 2), 3: (1, 2)}
    dispatcher.finish(0, 1)
    assert placed(dispatcher) == {2: (0, 2)}


def test_a_group_larger_than_any_runner_plays_a_few_episodes_at_a_time():
    assert placed(queued([2, 3], cpus=[1], size=8)) == {1: (1, 3)}


def test_a_group_that_no_runner_can_hold_is_named_until_one_can():
    dispatcher = queued([2], cpus=[4, 1])
    assert placed(dispatcher) == {2: (0, 2)}
    assert dispatcher.too_large.group.id == 1
    dispatcher.mark_ready(1, Room(100, 4, 100))
    assert (placed(dispatcher), dispatcher.too_large) == ({1: (1, 1)}, None)


def test_a_capped_env_stays_on_one_runner_until_that_is_gone():
    dispatcher = queued([8, 8], cpus=[1, 1], is_capped=True)
    assert placed(dispatcher) == {1: (0, 2), 2: (0, 2)}
    assert dispatcher.remove(0) == 2
    assert placed(dispatcher) == {1: (1, 2), 2: (1, 2)}


@pytest.mark.parametrize("seed", range(30))
def test_as_runners_come_and_go_none_is_overfull_and_each_group_finishes_once(seed):
    chance = random.Random(seed)
    dispatcher = queued([], cpus=[chance.choice([0.1, 1, 3]) for _ in range(40)], size=4)
    rooms, playing, finished = {}, {}, []
    for _ in range(1000):
        if len(rooms) < 3 and chance.random() < 0.3:
            index = dispatcher.free_index
            rooms[index] = chance.choice([1, 4, 16])
            dispatcher.mark_ready(index, Room(100, rooms[index], 100))
        playing |= {job.group.id: (index, job) for index, job in dispatcher.assign()}
        for runner, room in rooms.items():
            assert (
                sum(job.need.cpus * job.at_once for at, job in playing.values() if at == runner)
                <= room + 1e-6
            )
        if playing:
            finished.append(chance.choice(list(playing)))
            dispatcher.finish(playing.pop(finished[-1])[0], finished[-1])
        if rooms and chance.random() < 0.2:
            del rooms[gone := chance.choice(list(rooms))]
            lost = [playing.pop(id)[1].group for id, (at, _) in list(playing.items()) if at == gone]
            crashed = dispatcher.mark_dead(gone) if chance.random() < 0.5 else []
            dispatcher.remove(gone)
            for group in lost if crashed else ():
                group.losses += 1
                dispatcher.add(group)
    assert sorted(finished) == list(range(1, 41))
