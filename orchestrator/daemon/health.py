"""Works out the run's status: what it waits for, whether it has stalled, and when it gives up."""

import time
from collections import Counter
from collections.abc import Mapping

from orchestrator.daemon.fleet.fleet import Fleet
from orchestrator.daemon.runner_pool import RunnerPool
from orchestrator.daemon.sample_server import SampleServer
from orchestrator.daemon.schedule.outages import EnvOutages
from orchestrator.daemon.schedule.planner import Plan
from orchestrator.daemon.teachers import TeacherWatch
from orchestrator.results.ledger.group import Group
from orchestrator.results.status import State, Status
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.runfolder.token import TOKEN_VARIABLE

_MAX_FAILED_STEPS = 10


class RunHealth:
    """The run's state, worked out from what the daemon's other parts show."""

    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        samples: SampleServer,
        runners: RunnerPool,
        playing: Mapping[int, Group],
        outages: EnvOutages,
        teachers: TeacherWatch,
    ) -> None:
        self._teachers = teachers
        self._config, self._fleet, self._samples = config, fleet, samples
        self._runners, self._playing, self._outages = runners, playing, outages
        self._progress_at, self._all_present_at = time.monotonic(), time.monotonic()
        self._failed_steps = 0
        self.timeouts: Counter[str] = Counter()
        self.last_runner_exit = ""

    def note_progress(self) -> None:
        self._progress_at = time.monotonic()

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._progress_at > self._config.orchestrator.stall_s

    def status(self, before: Status, plan: Plan | None) -> Status:
        missing = self.missing_role()
        state: State = "running"
        waiting_for = self._outage()
        if plan and plan.is_paused and not plan.is_training:
            state = "paused"
        elif self.is_stalled:
            state, waiting_for = "stalled", missing or waiting_for or self._slow_role(plan)
        elif missing and before.state == "starting":
            state, waiting_for = "starting", missing
        return Status(
            state=state,
            step=plan.version if plan else before.step,
            url=before.url,
            waiting_for=waiting_for,
            workers=self._fleet.serving,
            worker_faults={url: worker.fault for url, worker in self._fleet.workers.items() if worker.fault},
            timeouts=dict(self.timeouts),
            changes=plan.changes if plan else 0,
        )

    def give_up_if_all_fails(self, plan: Plan) -> None:
        for line in plan.steps:
            self._failed_steps = self._failed_steps + 1 if 0 < line.errors == line.episodes else 0
            if self._failed_steps >= min(_MAX_FAILED_STEPS, self._config.run.steps):
                steps = "step" if self._failed_steps == 1 else f"{self._failed_steps} steps"
                cause = line.first_error
                if self.last_runner_exit and "crashes" in line.groups:
                    cause = f"{cause}; the last runner {self.last_runner_exit}"
                raise FatalError(f"every episode of the last {steps} failed, such as with: {cause}")

    def give_up_if_a_role_is_missing(self, plan: Plan | None) -> None:
        now, patience_s = time.monotonic(), self._config.orchestrator.give_up_s
        missing = self.missing_role() or self._missing_trainer(plan) or self._runners.lack_of_room
        missing = missing or self._teachers.missing
        if not missing or (plan and plan.is_paused):
            self._all_present_at = now
        elif now - self._all_present_at > patience_s:
            raise FatalError(f"waited {patience_s:g} s for {missing}")

    def missing_role(self) -> str | None:
        if not self._runners.ready:
            return self._missing_runner()
        if not self._fleet.serving and self._config.needs_workers:
            return f"a worker ({self._fleet.fault})" if self._fleet.fault else "a worker"
        return None

    def _missing_runner(self) -> str:
        if not self._config.orchestrator.runners:
            last = self._runners.last_departure
            return "a runner to join" + (f" ({last})" if last else "")
        fault = self._runners.start_fault
        return "a runner to start its envs" + (f" ({fault})" if fault else "")

    def _outage(self) -> str | None:
        runners = self._runners
        if runners.start_fault or not (runners.ready or self._config.orchestrator.runners):
            return self._missing_runner()
        return runners.lack_of_room or self._teachers.missing or self._outages.cause

    def _missing_trainer(self, plan: Plan | None) -> str | None:
        is_needed = plan and self._config.train.envs and (plan.is_training or plan.done)
        if is_needed and not self._samples.has_trainer:
            return f"the trainer to connect (if it runs, it needs the same {TOKEN_VARIABLE}, or none)"
        return None

    def _slow_role(self, plan: Plan | None) -> str:
        if plan and not plan.leases and (plan.is_training or plan.done):
            task = "its last checkpoint" if plan.done else f"step {plan.version + 1}"
            return self._missing_trainer(plan) or f"the trainer to finish {task}"
        if self._playing:
            oldest = next(iter(self._playing.values()))
            return f"{len(self._playing)} groups, the oldest being group {oldest.id} of {oldest.env}"
        obstacle = self._fleet.chains.obstacle
        return "a worker to load new weights" + (f" ({obstacle})" if obstacle else "")
