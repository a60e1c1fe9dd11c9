"""Takes what has happened, records it, and says what to do next, all in one ledger transaction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from orchestrator.daemon.schedule.evals import EvalSchedule
from orchestrator.daemon.schedule.head_start import HeadStart
from orchestrator.daemon.schedule.training import TrainSchedule
from orchestrator.results.ledger.aggregate import eval_line, step_line
from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.ledger import Ledger
from orchestrator.results.ledger.lines import EvalLine, StepLine
from orchestrator.results.wall_time import WallClock
from paceline._core.config.schema import Config
from paceline._core.records import GroupSummary
from paceline._core.runfolder.versions import StepResult
from paceline._core.task import Split

_MAX_REPLAYS = 3


@dataclass
class Events:
    """What has happened since the last plan."""

    task_ids: dict[int, str] = field(default_factory=dict)
    finished: dict[int, GroupSummary] = field(default_factory=dict)
    lost: list[int] = field(default_factory=list)
    """Groups whose runner died."""
    lost_alone: set[int] = field(default_factory=set)
    """Those of `lost` that were the only group of their runner."""
    published: dict[int, StepResult] = field(default_factory=dict)
    """By step, in order and without gaps."""
    serving: int | None = None
    """The version that new training groups may count on; None while no worker serves."""
    checked: int | None = None
    """What `serving` would be without the versions that workers are still loading."""
    workers: int = 0
    is_paused: bool = False
    is_stopping: bool = False


@dataclass
class Plan:
    """The groups to start, the journals' new lines, and where the run now stands."""

    start: list[Group] = field(default_factory=list)
    steps: list[StepLine] = field(default_factory=list)
    evals: list[EvalLine] = field(default_factory=list)
    version: int = 0
    sealed_steps: int = 0
    leases: tuple[int, ...] = ()
    playing: dict[Split, int] = field(default_factory=dict)
    done: bool = False
    is_paused: bool = False
    is_training: bool = False
    """Whether the trainer has a whole step still to take."""
    changes: int = 0


class Planner:
    """The run's scheduler: it turns events into a plan. An eval-only config leaves training groups alone."""

    def __init__(
        self,
        config: Config,
        ledger: Ledger,
        sizes: Mapping[tuple[Split, str], int],
        clock: Callable[[], float],
        repeats: Mapping[str, Mapping[int, int]] = {},
    ) -> None:
        """`repeats` says for each eval env which of its tasks are the same."""
        self._config, self._ledger, self._clock = config, ledger, clock
        self._repeats = repeats
        self._head_start = HeadStart(clock)
        self.version = ledger.trained_steps()
        self._wall = WallClock(config, clock())
        train_sizes = {env: size for (split, env), size in sizes.items() if split == "train"}
        eval_sizes = {env: size for (split, env), size in sizes.items() if split == "eval"}
        with ledger.transaction():
            self._training = TrainSchedule(config, ledger, train_sizes)
            self._evals = EvalSchedule(config, ledger, eval_sizes)
            self._schedules: dict[Split, TrainSchedule | EvalSchedule] = {"eval": self._evals}
            if config.train.envs:
                self._schedules["train"] = self._training
            for split, schedule in self._schedules.items():
                for group in schedule.requeue(ledger.open_groups(split)):
                    if group.summary:
                        schedule.finish(group)
                    else:  # no group is to blame for the orchestrator's end, so this costs it no replay
                        group.playing = False
                        schedule.backlog.wait(group)
                    ledger.save(group)

    def advance(self, events: Events) -> Plan:
        plan = Plan(is_paused=events.is_paused)
        with self._ledger.transaction():
            self._take_results(events)
            for step, result in events.published.items():
                plan.steps.append(self._close_step(step, result))
            serving = events.serving
            if self._config.train.envs and not (self._config.train.samples or events.is_stopping):
                serving = self.version  # demonstrations wait for no worker
            if self.version == 0 or self._training_is_over:
                self._evals.take_lease(self.version)
            plan.evals += [self._close_eval(env, version) for env, version in self._evals.completed()]
            if not (self._training_is_over or events.is_paused):
                self._training.commit_groups()
                # Each owed eval keeps a version on disk.
                if serving is not None and len(self._evals.leases) <= self._config.eval.max_owed:
                    plan.start += self._training.start_groups(serving)
            if events.serving is not None and not (
                events.is_paused or self._eval_waits(events.serving, events.workers)
            ):
                plan.start += self._evals.start_groups()
            for group in plan.start:
                self._ledger.save(group)
            plan.done = self._training_is_over and not self._evals.leases
            if plan.done and self._config.train.envs:
                self._drop_leftovers()
        plan.version, plan.sealed_steps = self.version, self._training.sealed_steps
        plan.is_training = plan.sealed_steps > plan.version and not self._training_is_over
        plan.leases = tuple(self._evals.leases)
        plan.playing = {split: len(schedule.backlog.playing) for split, schedule in self._schedules.items()}
        if events.checked is not None and self._config.train.samples:
            serving = events.checked  # the rest of a load counts as weight sync, though groups have started
        self._wall.observe(
            self._clock(),
            version=plan.version,
            sealed=plan.sealed_steps,
            serving=None if events.is_paused else serving,
            workers=events.workers,
            leases=plan.leases,
        )
        return plan

    def reconfigure(self, config: Config) -> None:
        """For the keys that may change in a live run."""
        self._config = config
        self._training.reconfigure(config)
        self._evals.reconfigure(config)

    def stop(self) -> None:
        """Records that no group is playing any more."""
        with self._ledger.transaction():
            for schedule in self._schedules.values():
                for group in list(schedule.backlog.playing.values()):
                    schedule.backlog.end(group)
                    self._ledger.save(group)

    @property
    def _training_is_over(self) -> bool:
        return not self._config.train.envs or self.version >= self._config.run.steps

    def _eval_waits(self, serving: int, workers: int) -> bool:
        if not (self._config.train.samples and workers == 1 and self._evals.leases):
            return False
        return self._head_start.goes_on(self._evals.leases[0], serving, bool(self._training.backlog.playing))

    def _take_results(self, events: Events) -> None:
        for group_id in dict.fromkeys([*events.task_ids, *events.finished, *events.lost]):
            schedule = self._evals if group_id in self._evals.backlog.playing else self._training
            group = schedule.backlog.playing[group_id]
            group.task_id = events.task_ids.get(group_id, group.task_id)
            if group_id in events.finished:
                schedule.backlog.end(group)
                group.summary = events.finished[group_id]
                schedule.finish(group)
            elif group_id in events.lost:
                schedule.backlog.end(group)
                self._replay(group, was_alone=group_id in events.lost_alone)
            self._ledger.save(group)

    def _replay(self, group: Group, was_alone: bool) -> None:
        """Drops a group only if no other can have caused the crash."""
        schedule = self._schedules[group.split]
        group.losses += 1
        if group.losses <= _MAX_REPLAYS or not was_alone:
            schedule.backlog.wait(group)
        else:
            rewards: list[float | None] = [None] * group.size
            error = f"in flight at {group.losses} crashes"
            group.summary = GroupSummary(rewards=rewards, drop_reason="crashes", first_error=error)
            schedule.finish(group)

    def _close_step(self, step: int, result: StepResult) -> StepLine:
        assert step == self.version + 1
        self.version = step
        line = step_line(step, result, self._training.close_step(step, result), self._clock(), self._wall)
        self._ledger.record_step(line)
        if self._config.train.envs and self._evals.is_owed(step):
            self._evals.take_lease(step)
        return line

    def _close_eval(self, env: str, version: int) -> EvalLine:
        endpoint, groups = self._config.eval.envs[env].endpoint, self._ledger.groups_of_eval(env, version)
        url = endpoint.url if endpoint else None
        line = eval_line(env, version, url, groups, self._clock(), self._repeats.get(env, {}))
        self._ledger.record_eval(line)
        return line

    def _drop_leftovers(self) -> None:
        """Groups are left over only if `run.steps` was lowered, or an eval was left unfinished."""
        self._ledger.unseal_after(self.version)
        self._ledger.drop(self._ledger.open_groups("train") + self._ledger.open_groups("eval"), "run_ended")
