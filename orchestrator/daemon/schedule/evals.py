"""Schedules evals. Each holds a lease on one version, which keeps it on disk and on one worker."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping

from orchestrator.daemon.schedule.backlog import Backlog
from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.ledger import Ledger
from paceline._core.config.schema import Config


class EvalSchedule:
    """The schedule of eval groups. Leases run one at a time, in order, with a concurrency of their own."""

    def __init__(self, config: Config, ledger: Ledger, sizes: Mapping[str, int]) -> None:
        self._config, self._ledger, self._sizes = config, ledger, sizes
        self.backlog = Backlog(config.eval.concurrency)
        # `paceline eval` needs no lease on record, and must leave those that training owes as they are.
        self._is_training = bool(config.train.envs)
        self.leases = ledger.leases() if self._is_training else [ledger.trained_steps()]
        self._undrawn: dict[str, deque[int]] = {}
        self._open: Counter[str] = Counter()
        self._unreported: list[str] = []
        self._parked: list[Group] = []
        self._begin_lease()

    def reconfigure(self, config: Config) -> None:
        self._config, self.backlog.max_episodes = config, config.eval.concurrency

    def requeue(self, groups: list[Group]) -> Iterator[Group]:
        """The open groups that go on after a restart. The others wait for their lease and env."""
        self._parked += groups
        return self._unpark()

    def is_owed(self, version: int) -> bool:
        return version in (0, self._config.run.steps) or bool(self._config.eval.due_at(version))

    def take_lease(self, version: int) -> None:
        if version not in self.leases:
            if self._is_training:
                self._ledger.add_lease(version)
            self.leases.append(version)
            if len(self.leases) == 1:
                self._begin_lease()

    def start_groups(self) -> Iterator[Group]:
        while group := self.backlog.next_replay() or self._admit():
            self.backlog.start(group)
            yield group

    def finish(self, group: Group) -> None:
        assert group.summary
        group.status, group.step = "evaluated", group.version
        if group.summary.drop_reason:
            group.drop(group.summary.drop_reason)
        self._open[group.env] -= 1

    def completed(self) -> Iterator[tuple[str, int]]:
        """Each env and version whose last group has ended. The caller records its score."""
        while self.leases:
            for env in list(self._unreported):
                if not (self._undrawn[env] or self._open[env]):
                    self._unreported.remove(env)
                    yield env, self.leases[0]
            if self._unreported:
                return
            version = self.leases.pop(0)
            if self._is_training:
                self._ledger.end_lease(version)
            self._begin_lease()

    def _unpark(self) -> Iterator[Group]:
        for group in list(self._parked):
            if group.env in self._unreported and group.version == self.leases[0]:
                self._parked.remove(group)
                self._open[group.env] += 1
                yield group

    def _begin_lease(self) -> None:
        if self.leases:
            reported = self._ledger.evaluated_envs(self.leases[0])
            self._unreported = [env for env in self._due_envs(self.leases[0]) if env not in reported]
            for env in self._unreported:
                drawn = self._ledger.eval_draws(env, self.leases[0])
                self._undrawn[env] = deque(draw for draw in range(self._sizes[env]) if draw not in drawn)
            for group in self._unpark():
                self.backlog.wait(group)

    def _due_envs(self, version: int) -> list[str]:
        """All of them for a lease that no interval explains, as after a change of `eval.every`."""
        is_for_all = version in (0, self._config.run.steps) or not self._is_training
        due = [] if is_for_all else self._config.eval.due_at(version)
        begun = {group.env for group in self._parked if group.version == version}
        return [env for env in self._sizes if env in due or env in begun or not due]

    def _admit(self) -> Group | None:
        env = next((env for env in self._unreported if self._undrawn[env]), None)
        if env is None or not self.backlog.has_room(self._config.eval.envs[env].repeats):
            return None
        draw = self._undrawn[env].popleft()
        self._open[env] += 1
        return self._ledger.admit(
            "eval", env, draw, draw, self._config.eval.envs[env].repeats, self.leases[0]
        )
