"""The real planner and ledger against a scripted world, whose events come in any order."""

import random
from collections import Counter

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.daemon.schedule import placement
from orchestrator.daemon.schedule.planner import Events, Planner
from orchestrator.results.ledger.ledger import Ledger
from paceline._core.config.schema import Config
from paceline._core.records import GroupSummary
from paceline._core.runfolder.versions import StepResult

EVAL_TASKS = 2
EVENTS = ("finish", "train", "update", "lose_runner", "lose_worker", "restart")


class ScriptedWorld:
    def __init__(self, config, workers, rng):
        self.config, self.rng = config, rng
        self.ledger = Ledger.own(":memory:")
        self.held = dict.fromkeys(map(str, range(workers)))
        self.published = 0
        self.weights = {0}
        self.steps, self.evals, self.finishes = [], [], Counter()
        self.restart(cleanly=False)

    def restart(self, cleanly=None):
        if cleanly is None and self.rng.random() < 0.5:
            self.planner.stop()
        sizes = {("train", "a"): 5, ("train", "b"): 3, ("eval", "e"): EVAL_TASKS}
        self.planner = Planner(self.config, self.ledger, sizes, lambda: 0.0)
        self.playing, self.events = {}, Events()
        self.held = dict.fromkeys(self.held)
        self.lease = None
        self.advance()

    def advance(self):
        events, self.events = self.events, Events()
        events.serving = placement.admission_version(self.held, self.lease)
        events.workers = sum(version is not None for version in self.held.values())
        for step in range(self.planner.version + 1, self.published + 1):
            events.published[step] = StepResult(non_finite=self.rng.random() < 0.1)
        self.plan = plan = self.planner.advance(events)
        self.lease = plan.leases[0] if plan.leases else None
        self.weights = {each for each in self.weights if each >= plan.version or each in (0, *plan.leases)}
        self.playing |= {group.id: (group.split, group.version, group.size) for group in plan.start}
        assert len(plan.leases) <= self.config.eval.max_owed + self.config.train.max_staleness + 1
        self.steps += plan.steps
        self.evals += plan.evals

    def finish(self):
        """Tokens are as old as the router allows: the worst case."""
        serving = {version for version in self.held.values() if version is not None}
        servable = [
            group_id
            for group_id, (split, version, _) in self.playing.items()
            if (version in serving if split == "eval" else version <= max(serving, default=-1))
        ]
        if servable:
            group_id = self.rng.choice([servable[-1], self.rng.choice(servable)])  # makes stragglers
            split, version, size = self.playing.pop(group_id)
            reason = self.rng.choice([None, None, "no_signal", "errors"]) if split == "train" else None
            self.events.finished[group_id] = GroupSummary(
                rewards=[1.0] * size, drop_reason=reason, oldest_version=version
            )

    def train(self):
        if self.published < self.plan.sealed_steps:
            self.published += 1
            self.weights.add(self.published)

    def update(self):
        worker = self.rng.choice(list(self.held))
        self.held[worker] = placement.targets(self.held, self.plan.version, self.lease)[worker]
        assert self.held[worker] in self.weights

    def lose_runner(self):
        lost = [group_id for group_id in self.playing if self.rng.random() < 0.5]
        self.events.lost_alone.update(lost if len(lost) == 1 else ())
        for group_id in lost:
            del self.playing[group_id]
            self.events.lost.append(group_id)

    def lose_worker(self):
        self.held[self.rng.choice(list(self.held))] = None


@st.composite
def configs(draw):
    staleness = draw(st.integers(0, 4))
    train = {
        "groups_per_step": draw(st.integers(1, 4)),
        "group_size": 2,
        "max_refills": draw(st.integers(0, 3)),
        "max_staleness": staleness,
        "lookahead": draw(st.none() | st.integers(0, staleness)),
        "concurrency": draw(st.sampled_from([2, 5, 100])),
        "envs": {"a": {"env": "a"}, "b": {"env": "b", "weight": 0.5}},
    }
    evals = {
        "every": draw(st.integers(0, 3)),
        "concurrency": draw(st.integers(1, 3)),
        "max_owed": draw(st.integers(1, 3)),
        "envs": {"e": {"env": "e"}},
    }
    run = {"dir": "unused", "steps": draw(st.integers(1, 8))}
    return msgspec.convert({"run": run, "model": {"name": "m"}, "train": train, "eval": evals}, Config)


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(
    config=configs(),
    workers=st.integers(1, 3),
    odds=st.tuples(*[st.integers(1, 20)] * 3, *[st.integers(0, 2)] * 3),
    seed=st.integers(0, 2**32),
)
def test_any_schedule_ends_within_the_bound_with_every_group_accounted_for(config, workers, odds, seed):
    rng = random.Random(seed)
    world = ScriptedWorld(config, workers, rng)
    for turn in range(20_000):
        calm = turn > 150  # faults stop at last, so that a run which cannot end is a deadlock
        (event,) = rng.choices(EVENTS[:3], odds[:3]) if calm else rng.choices(EVENTS, odds)
        getattr(world, event)()
        if rng.random() < 0.6:
            world.advance()
        if world.plan.done:
            break
    assert world.plan.done and not world.playing

    steps, every = config.run.steps, config.eval.every
    groups = world.ledger.groups_after(0, 10**6)
    train = [group for group in groups if group.split == "train"]
    assert all(group.status in ("trained", "evaluated") or group.reason for group in groups)
    assert {group.reason for group in groups} <= {None, "no_signal", "errors", "non_finite", "crashes"}
    replaced = [group for group in train if group.place == -1]
    assert all(group.reason == "no_signal" for group in replaced)
    for step in range(1, steps + 1):
        idle = sum((group.step, group.reason) == (step, "no_signal") for group in train)
        assert sum(group.step == step for group in replaced) == min(idle, config.train.max_refills)
    assert Counter(group.step for group in train if group not in replaced) == dict.fromkeys(
        range(1, steps + 1), config.train.groups_per_step
    )
    for group in train:
        if group.has_record:
            assert 0 <= group.step - 1 - group.summary.oldest_version <= config.train.max_staleness
    for env in "ab":
        draws = sorted(group.draw for group in train if group.env == env)
        assert draws == list(range(len(draws)))

    owed = sorted({0, steps, *range(0, steps, every or steps)})
    assert [line.step for line in world.steps] == list(range(1, steps + 1))
    assert [(line.version, line.episodes) for line in world.evals] == [(each, EVAL_TASKS) for each in owed]


def test_a_step_waits_for_a_straggler_only_once_it_is_due():
    train = {"groups_per_step": 2, "group_size": 2, "max_staleness": 2, "envs": {"a": {"env": "a"}}}
    config = msgspec.convert(
        {"run": {"dir": "-", "steps": 9}, "model": {"name": "m"}, "train": train}, Config
    )
    ledger = Ledger.own(":memory:")
    planner = Planner(config, ledger, {("train", "a"): 100}, lambda: 0.0)
    straggler, *playing = (plan := planner.advance(Events(serving=0))).start
    for _ in range(10):
        finished = {group.id: GroupSummary(rewards=[0.0, 1.0]) for group in playing}
        published = dict.fromkeys(range(plan.version + 1, plan.sealed_steps + 1), StepResult())
        plan = planner.advance(Events(finished=finished, published=published, serving=plan.version))
        playing = plan.start
    assert plan.sealed_steps == 2
    assert planner.advance(Events(finished={straggler.id: GroupSummary(rewards=[0.0, 1.0])})).sealed_steps > 2
    assert straggler.id in [group.id for group in ledger.groups_of_step(3)]


@pytest.mark.parametrize("cue", ["training ends", "time passes", "another worker joins"])
def test_on_the_only_worker_an_eval_waits_a_moment_for_the_training_groups(cue):
    train = {"groups_per_step": 1, "group_size": 2, "envs": {"a": {"env": "a"}}}
    tables = {"run": {"dir": "-", "steps": 9}, "model": {"name": "m"}, "eval": {"envs": {"e": {"env": "e"}}}}
    config, now = msgspec.convert(tables | {"train": train}, Config), 0.0
    planner = Planner(config, Ledger.own(":memory:"), {("train", "a"): 9, ("eval", "e"): 2}, lambda: now)
    first = planner.advance(Events(serving=0, workers=1)).start
    assert {group.split for group in first} == {"train"}
    now, events = 4.0, Events(serving=0, workers=1)
    assert not planner.advance(events).start
    if cue == "training ends":
        events.finished = {group.id: GroupSummary(rewards=[0.0, 1.0]) for group in first}
    elif cue == "time passes":
        now = 5.0
    else:
        events.workers = 2
    assert [group.split for group in planner.advance(events).start] == ["eval", "eval"]


def test_an_eval_does_not_wait_for_a_worker_that_the_run_has_no_use_for():
    train = {"groups_per_step": 1, "envs": {"a": {"env": "a", "objective": "sft"}}}
    tables = {"run": {"dir": "-", "steps": 1}, "model": {"name": "m"}, "eval": {"envs": {"e": {"env": "e"}}}}
    config = msgspec.convert(tables | {"train": train}, Config)
    planner = Planner(config, Ledger.own(":memory:"), {("train", "a"): 9, ("eval", "e"): 1}, lambda: 0.0)
    plan = planner.advance(Events(serving=0, workers=1))
    for _ in range(5):
        finished = {group.id: GroupSummary(rewards=[1.0]) for group in plan.start}
        published = dict.fromkeys(range(plan.version + 1, plan.sealed_steps + 1), StepResult())
        plan = planner.advance(Events(finished=finished, published=published, serving=0, workers=1))
    assert plan.done
