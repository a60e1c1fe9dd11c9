"""The life of training groups: admitted, finished, then batched into a step and trained, or dropped."""

import heapq
from collections.abc import Iterator, Mapping

from orchestrator.daemon.schedule.backlog import Backlog
from orchestrator.daemon.schedule.curriculum import Curricula
from orchestrator.daemon.schedule.staleness import StalenessBound
from orchestrator.daemon.schedule.task_order import draws_in_epochs, env_for, task_for, weights_at
from orchestrator.results.ledger.group import REFILLED, Group
from orchestrator.results.ledger.ledger import CHANGED, Ledger
from paceline._core.config.schema import Config
from paceline._core.runfolder.versions import StepResult


class TrainSchedule:
    """The schedule of training groups. `StalenessBound` says when one may start or enter a batch."""

    def __init__(self, config: Config, ledger: Ledger, sizes: Mapping[str, int]) -> None:
        train = config.train
        self._config, self._ledger, self._sizes = config, ledger, sizes
        lookahead = train.max_staleness if train.lookahead is None else train.lookahead
        self._bound = StalenessBound(train.groups_per_step, train.max_staleness, lookahead, config.run.steps)
        self._finished: list[tuple[int, int, Group]] = []  # a heap: the soonest due first
        self._draws = ledger.draws("train")
        self._curricula = Curricula(config, ledger, sizes)
        self.backlog = Backlog(train.concurrency)

        self._bound.open_step = ledger.sealed_steps() + 1
        in_open_step = ledger.groups_of_step(self._bound.open_step)
        self._refills = sum(group.is_refilled for group in in_open_step)
        self._bound.filled = len(in_open_step) - self._refills
        self._batched = sum(group.status == "batched" for group in in_open_step)
        self._seal_if_full()

    @property
    def sealed_steps(self) -> int:
        return self._bound.open_step - 1

    def reconfigure(self, config: Config) -> None:
        self._config, self.backlog.max_episodes = config, config.train.concurrency

    def requeue(self, groups: list[Group]) -> Iterator[Group]:
        """The open groups that go on after a restart: all, unless the config has changed."""
        for group in sorted(groups, key=lambda group: group.version):
            if self._bound.can_requeue(group.version) and (group.summary or group.env in self._sizes):
                self._bound.reserve(group.version)
                yield group
            else:
                self._ledger.drop([group], CHANGED)

    def start_groups(self, version: int) -> Iterator[Group]:
        while group := self.backlog.next_replay() or self._admit(version):
            self._bound.release(group.version)
            group.version = max(group.version, version)  # a replay starts afresh, so it may be due later
            self._bound.reserve(group.version)
            self.backlog.start(group)
            yield group

    def finish(self, group: Group) -> None:
        group.status = "finished"
        heapq.heappush(self._finished, (group.version, group.id, group))

    def commit_groups(self) -> None:
        while self._finished and self._bound.can_commit(self._finished[0][0]):
            _, _, group = heapq.heappop(self._finished)
            assert group.summary
            group.step = self._bound.open_step
            if group.summary.drop_reason == "no_signal" and self._refills < self._config.train.max_refills:
                self._replace(group)
                continue
            if group.summary.drop_reason:
                group.drop(group.summary.drop_reason)
            else:
                group.status, group.place = "batched", self._batched
                self._batched += 1
            self._ledger.save(group)
            self._bound.commit(group.version)
            self._seal_if_full()
        self._seal_if_out_of_tasks()

    def close_step(self, step: int, result: StepResult) -> list[Group]:
        groups = self._ledger.groups_of_step(step)
        for group in groups:
            if group.status == "batched":
                group.status = "trained"
                if result.non_finite:
                    group.drop("non_finite")
                self._ledger.save(group)
        return groups

    def _replace(self, group: Group) -> None:
        """Drops a group with no signal. It is recorded with the open step, but frees its slot."""
        group.place = REFILLED
        self._ledger.drop([group], "no_signal")
        self._bound.release(group.version)
        self._refills += 1

    def _admit(self, version: int) -> Group | None:
        if not (self._bound.can_admit(version) and (weights := self._weights())):
            return None
        env = env_for(self._draws.total(), weights)
        draw, size = self._draws[env], self._config.train.group_size_of(env)
        if not self.backlog.has_room(size):
            return None
        if self._config.train.envs[env].curriculum:
            task_index = self._curricula.task_for(env, draw, self._bound.finished_step)
        else:
            task_index = task_for(draw, self._sizes[env], self._config.run.seed, env)
        self._draws[env] += 1
        self._bound.reserve(version)
        return self._ledger.admit("train", env, draw, task_index, size, version)

    def _weights(self) -> dict[str, float]:
        """Of the envs that have tasks left."""
        weights = weights_at(self._bound.next_step, self._config)
        if not self._config.run.epochs:
            return weights
        most = draws_in_epochs(self._config, self._sizes)
        return {env: weight for env, weight in weights.items() if self._draws[env] < most[env]}

    def _seal_if_full(self) -> None:
        if self._bound.step_is_full:
            self._seal()

    def _seal_if_out_of_tasks(self) -> None:
        """The last step of `run.epochs` may be short."""
        while not (self._bound.outstanding or self._weights()) and self.sealed_steps < self._config.run.steps:
            self._seal()

    def _seal(self) -> None:
        self._ledger.seal(self._bound.open_step)
        self._bound.open_next_step()
        self._batched, self._refills = 0, 0
