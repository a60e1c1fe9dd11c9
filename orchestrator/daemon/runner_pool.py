"""Sends groups to the runners that are ready, be they the orchestrator's own or ones that have joined."""

import asyncio
import logging
from collections.abc import Callable

import msgspec

from orchestrator.daemon.schedule.dispatch import Dispatcher, Job
from orchestrator.results.ledger.group import Group
from orchestrator.runner import messages
from orchestrator.runner.metrics import RunnerVitals
from orchestrator.runner.room import ONE_EPISODE
from paceline._core.config.schema import Config
from paceline._core.seeds import derive_seed
from paceline._core.task import Split

log = logging.getLogger(__name__)

_JOBS_A_ROUND = 16  # a start admits thousands of groups, which must not hold up the loop

Send = Callable[[msgspec.Struct], None]


class RunnerPool:
    """The runners that take groups, by index. `LocalRunners` and `JoinedRunners` add and remove them."""

    def __init__(
        self,
        config: Config,
        report: Callable[[messages.News], None],
        on_lost: Callable[[list[int], str], None],
    ) -> None:
        self._seed, self._report, self._on_lost = config.run.seed, report, on_lost
        self._dispatcher = Dispatcher(config.orchestrator.runners)
        self._senders: dict[int, Send] = {}
        self._workers = messages.Workers({})
        self._infos: dict[tuple[Split, str], messages.EnvInfo] = {}
        self._is_dispatch_due = False
        self.envs: asyncio.Future[list[messages.EnvInfo]] = asyncio.get_running_loop().create_future()
        """As the first runner described them."""
        self.start_faults: dict[int, str] = {}
        """Why each of the orchestrator's own runners that cannot start does not."""
        self.last_departure = ""
        """What became of the last runner that joined and is gone, or was refused."""
        self.lack_of_room: str | None = None
        """Which runner a waiting group needs, if none of those that are here could ever hold it."""

    @property
    def ready(self) -> int:
        return len(self._senders)

    @property
    def start_fault(self) -> str | None:
        return next(iter(self.start_faults.values()), None)

    @property
    def worker_urls(self) -> list[str]:
        return list(self._workers.versions)

    def play(self, group: Group) -> None:
        info = self._infos[group.split, group.env]
        self._dispatcher.add(group, info.is_capped, None if info.has_needs else ONE_EPISODE)
        self._dispatch_soon()

    def set_workers(self, workers: messages.Workers) -> None:
        if workers != self._workers:
            self._workers = workers
            for send in self._senders.values():
                send(workers)

    def add(self, send: Send, ready: messages.Ready, index: int | None = None) -> int:
        """Returns the runner's index, which for one that joins is the lowest that is free."""
        if not self.envs.done():
            self.envs.set_result(ready.envs)
            self._infos = {(env.split, env.env): env for env in ready.envs}
        index = self._dispatcher.free_index if index is None else index
        self._senders[index] = send
        send(self._workers)
        self._dispatcher.mark_ready(index, ready.room)
        self._dispatch_soon()
        return index

    def receive(self, index: int, message: messages.Report) -> None:
        if isinstance(message, messages.Needs):
            self._dispatcher.set_need(index, message.group_id, message.need)
            self._dispatch_soon()
            return
        if isinstance(message, messages.Finished):
            self._dispatcher.finish(index, message.group_id)
            self._dispatch_soon()
        if isinstance(message, RunnerVitals):
            message.index = index
        self._report(message)

    def suspend(self, index: int) -> None:
        """For a runner that is ending. A group that it got now would share the blame for its crash."""
        self._senders.pop(index, None)
        self._dispatcher.suspend(index)

    def lose(self, index: int, how_it_ended: str) -> int:
        """For a crash, of which any of the runner's groups may be the cause. Returns how many it had."""
        self._senders.pop(index, None)
        lost = self._dispatcher.mark_dead(index)
        self._on_lost(lost, how_it_ended)
        return len(lost)

    def remove(self, index: int) -> int:
        """For a runner that will not be back. Returns how many groups go to others."""
        self._senders.pop(index, None)
        self._report(RunnerVitals.idle(index))
        self._dispatch_soon()
        return self._dispatcher.remove(index)

    def _dispatch_soon(self) -> None:
        """Once for all that happens in this round of the loop."""
        if not self._is_dispatch_due:
            self._is_dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._is_dispatch_due = False
        assigned = self._dispatcher.assign(_JOBS_A_ROUND)
        for index, job in assigned:
            self._senders[index](self._message_for(job))
        if len(assigned) == _JOBS_A_ROUND:
            self._dispatch_soon()
        was_lacking, self.lack_of_room = self.lack_of_room, None
        if job_in_need := self._dispatcher.too_large:
            group = job_in_need.group
            self.lack_of_room = (
                f"a runner with room for {job_in_need.need}, which an episode of {group.env} needs "
                f"for its task number {group.task_index + 1} (see runner.cpus and runner.memory_gib)"
            )
            if not was_lacking:
                log.warning("group %d waits for %s", group.id, self.lack_of_room)

    def _message_for(self, job: Job) -> messages.Play:
        group = job.group
        return messages.Play(
            group_id=group.id,
            split=group.split,
            env=group.env,
            task_index=group.task_index,
            size=group.size,
            version=group.version,
            seed=derive_seed(self._seed, group.split, group.env, group.draw),
            at_once=job.at_once,
            only_asks_needs=job.need is None,
        )
