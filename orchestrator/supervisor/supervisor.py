"""Keeps some of a run's roles alive: a dead worker, trainer, sender or daemon is replaced here."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Protocol

import psutil

from orchestrator.results.status import State, Status, overwrite_status, recorded_status, write_status
from orchestrator.supervisor.backoff import RestartPolicy, see_log
from orchestrator.supervisor.child import Child, ProcessSpec
from orchestrator.supervisor.folder_watch import FolderWatch
from orchestrator.supervisor.reaper import reaped
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.process.children import RESTART_VARIABLE, raise_descriptor_limit
from paceline._core.process.outage import OUTAGE_S, last_line, looks_like_outage
from paceline._core.process.role import Cause
from paceline._core.runfolder.faults import record_fault
from paceline._core.runfolder.files import Locked, exclusive_lock
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import is_there, remove_if_there
from paceline._core.runfolder.registry import Role, forget_ended, registered
from paceline._core.runfolder.versions import newest_checkpoint

_POLL_S = 0.1
_WATCHDOG_EVERY_S = 0.5
_SUSPEND_S = 60
_STOPPING: dict[Role, tuple[float, float]] = {
    "trainer": (0.8, math.inf),
    "orchestrator": (0.95, 60),
    "worker": (1, 5),
    "sender": (1, 5),
    "teacher": (1, 5),
}
"""By which share of the grace period each must have stopped, and the most seconds that it gets.

In the order of stopping: the orchestrator must outlast the trainer to record its last step.
"""


class Observer(Protocol):
    def refresh(self) -> None: ...
    def say(self, text: str) -> None: ...


@contextlib.contextmanager
def role_locks(folder: RunFolder, roles: Collection[str]) -> Iterator[list[int]]:
    """A run has one orchestrator, one trainer and one supervisor of its workers at a time."""
    with contextlib.ExitStack() as stack:
        locks = []
        for role in sorted(roles):
            try:
                locks.append(stack.enter_context(exclusive_lock(folder.lock(role))))
            except Locked:
                raise FatalError(f"{folder.path} is in use: its {role} is already running") from None
        yield locks


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a command to stop. A hang-up is not one if it is ignored, as under nohup."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


class Supervisor:
    """The parent of a machine's roles. It restarts them until the run is done, stopped or has failed."""

    def __init__(
        self,
        config: Config,
        wanted: Callable[[], list[ProcessSpec]],
        observer: Observer,
        *,
        keeps_logs: bool,
        is_secondary: bool = False,
    ) -> None:
        """`wanted` is asked again as the run goes on, since the count of workers may change.

        `is_secondary` is for a worker's supervisor or a further trainer node's, which a run has dozens of.
        """
        self._config, self._wanted, self._observer, self._keeps_logs = config, wanted, observer, keeps_logs
        self._folder = RunFolder(config.run.dir)
        self._has_orchestrator = any(spec.role == "orchestrator" for spec in wanted())
        self._started: set[str] = set()
        self._retiring: dict[Child, float] = {}
        self._restart_at: dict[str, float] = {}
        """When each process that failed is to be started again."""
        self._next_watchdog = 0.0
        self._folder_watch = FolderWatch(config, is_secondary)
        self._children: list[Child] = []
        self._outage_s = min(OUTAGE_S, config.orchestrator.give_up_s)
        self._restarts = RestartPolicy(self._folder, self._outage_s)
        self._last_faults: dict[str, str] = {}
        """Why each process that has failed did so last."""
        self._outage_since: float | None = None
        """Since when every look at the run folder has failed."""
        self._interrupts = 0

    def run(self, locks: list[int]) -> State:
        """Returns "done" or "stopped". Raises `FatalError` if the run fails."""
        for number in stop_signals():
            signal.signal(number, self._on_signal)
        raise_descriptor_limit()
        with reaped(locks) as self._mark:
            try:
                state = self._watch()
                self._stop_all()
            except (FatalError, OSError) as error:
                with contextlib.suppress(FatalError, OSError):
                    self._stop_all()
                self._record("failed", str(error))
                raise
            finally:
                forget_ended(self._folder)
        self._record(state)
        return state

    def _on_signal(self, number: int, frame: object) -> None:
        # Schedulers may repeat SIGTERM, so only a second Ctrl-C cuts the save short.
        if number == signal.SIGINT or not self._interrupts:
            self._interrupts += 1

    def _start(self, spec: ProcessSpec) -> Child:
        self._record_start(spec)
        if spec.name in self._last_faults:
            spec = replace(spec, defaults=spec.defaults | {RESTART_VARIABLE: "1"})
        self._folder.logs.mkdir(exist_ok=True)
        remove_if_there(self._folder.start_fault(spec.name))
        log = self._folder.logs / f"{spec.name}.log" if self._keeps_logs else None
        return Child(spec, self._config, self._mark, log)

    def _watch(self) -> State:
        while not self._interrupts:
            self._kill_stuck()
            self._allow_due_restarts()
            with self._ignoring_outages():
                if self._folder_watch.is_time_to_look():
                    if not self._has_orchestrator and self._folder_watch.is_done():
                        return "done"
                    if self._is_stopping():
                        break
                    self._reconcile()
                    self._observer.refresh()
                    self._outage_since = None
            for child in [child for child in self._children if not child.is_running]:
                self._children.remove(child)
                cause = child.reap()
                if not cause and child.spec.role == "orchestrator":
                    return recorded_status(self._folder).state
                if cause or not self._has_done_its_work(child):
                    self._replace_dead(child, cause or Cause("it was told to stop", fatal=False))
            if not (self._children or self._restart_at or self._interrupts or self._outage_since):
                return "done"
            time.sleep(_POLL_S)
        if any(child.spec.role == "trainer" for child in self._children):
            self._observer.say("Saving and stopping. Press Ctrl-C again to quit without saving.")
        return "stopped"

    @contextlib.contextmanager
    def _ignoring_outages(self) -> Iterator[None]:
        """Swallows a passing fault of the disk or the machine, so that the next look tries again."""
        try:
            yield
        except OSError as error:
            self._outage_since = self._outage_since or time.monotonic()
            if not looks_like_outage(str(error)) or time.monotonic() - self._outage_since > self._outage_s:
                raise

    def _is_stopping(self) -> bool:
        with contextlib.suppress(OSError):  # the next look asks again
            if not self._interrupts and self._folder_watch.is_asked_to_stop():
                self._interrupts = max(1, self._interrupts)
        return bool(self._interrupts)

    def _kill_stuck(self) -> None:
        if time.monotonic() > self._next_watchdog:
            self._next_watchdog = time.monotonic() + _WATCHDOG_EVERY_S
            for child in self._children:
                child.kill_if_stuck()

    def _allow_due_restarts(self) -> None:
        """Lets the next `_reconcile` start those whose delay after a failure is over."""
        for name in [name for name, due in self._restart_at.items() if time.monotonic() >= due]:
            del self._restart_at[name]
            self._started.remove(name)
            self._folder_watch.look_at_once()

    def _reconcile(self) -> None:
        """Starts what is newly wanted, and retires what no longer is."""
        now = time.monotonic()
        for child, deadline in list(self._retiring.items()):
            is_suspended = is_there(self._folder.start_fault(child.spec.name))  # `paceline set` ends that
            if now > deadline or not (child.is_running or is_suspended):
                child.reap()
                del self._retiring[child]
                self._started.remove(child.spec.name)
        wanted = {spec.name: spec for spec in self._wanted()}
        for child in [child for child in self._children if child.spec.name not in wanted]:
            self._children.remove(child)
            self._ask_to_stop(child)
            self._retiring[child] = now + _STOPPING[child.spec.role][1]
        for name, spec in wanted.items():
            if name not in self._started:
                self._children.append(self._start(spec))
                self._started.add(name)

    def _has_done_its_work(self, child: Child) -> bool:
        return child.spec.role == "trainer" and newest_checkpoint(self._folder) >= self._config.run.steps

    def _replace_dead(self, child: Child, cause: Cause) -> None:
        """Schedules its restart. A worker that keeps failing is suspended, or ends the run if none serves."""
        try:
            self._restart(child, cause)
        except FatalError as error:
            alive = {entry.url for entry in registered(self._folder, "worker")}
            if child.spec.role != "worker" or not (self._has_orchestrator and alive):
                raise
            self._folder.start_fault(child.spec.name).write_text(str(error), encoding="utf-8")
            self._observer.say(f"Going on without the {child.spec.name} for a minute: {error}")
            self._retiring[child] = time.monotonic() + _SUSPEND_S

    def _restart(self, child: Child, cause: Cause) -> None:
        if cause.fatal:
            raise FatalError(cause.text)
        if self._is_stopping():  # a scheduler's signal, or another node's stop, may reach the child first
            return
        name, text = child.spec.name, self._restarts.explain(cause)
        self._last_faults[name] = fault = last_line(text)
        record_fault(self._folder, child.spec.role, fault)
        self._restart_at[name] = time.monotonic() + self._restarts.delay_s(name, text, child.log)
        self._observer.say(f"Restarting the {name}{see_log(child.log)}: {fault}")
        self._record_start(child.spec)

    def _stop_all(self) -> None:
        unsaved, began, grace_s = None, time.monotonic(), self._config.orchestrator.grace_s
        for role, (share, patience_s) in _STOPPING.items():
            children = [child for child in self._children if child.spec.role == role]
            stopping = list(filter(self._ask_to_stop, children))
            deadline = min(began + share * grace_s, time.monotonic() + patience_s)
            while any(child.is_running for child in stopping):
                if self._interrupts >= 2 or time.monotonic() >= deadline:
                    break
                if self._folder_watch.is_time_to_look():
                    self._observer.refresh()
                for child in stopping:
                    child.kill_if_stuck()
                time.sleep(_POLL_S / 2)
            for child in children:
                self._children.remove(child)
                was_cut_short, cause = child.is_running, child.reap()
                if cause and role == "trainer" and child in stopping:
                    unsaved = "it ran out of time" if was_cut_short else self._restarts.explain(cause)
        self._observer.refresh()
        if unsaved and newest_checkpoint(self._folder) < recorded_status(self._folder).step:
            self._observer.say(
                f"The trainer did not save: {unsaved.splitlines()[-1]}. "
                "It will replay the steps since its last checkpoint."
            )

    def _ask_to_stop(self, child: Child) -> bool:
        """Sends SIGTERM. Returns False if there is nothing to wait for."""
        if not child.is_running:
            return False
        if child.spec.role != "trainer":
            child.process.terminate()
            return True
        # Not through torchrun, which gives its ranks only 30 s to save.
        ranks = {entry.pid for entry in registered(self._folder, "trainer")}
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            launcher = psutil.Process(child.process.pid)
            ranks &= {each.pid for each in (launcher, *launcher.children(recursive=True))}
            if len(ranks) < self._config.trainer.ranks_per_node:
                return False  # still starting, so there is nothing to save
            for pid in ranks:
                os.kill(pid, signal.SIGTERM)
        return True

    def _record_start(self, spec: ProcessSpec) -> None:
        if spec.role == "orchestrator":
            fault = self._last_faults.get(spec.name)
            self._record("starting", waiting_for=f"a new orchestrator ({fault})" if fault else None)

    def _record(self, state: State, error: str | None = None, waiting_for: str | None = None) -> None:
        if not self._has_orchestrator:
            return
        with contextlib.suppress(OSError):  # a broken disk must not hide the cause, nor stop a repair
            step = recorded_status(self._folder).step
            status = Status(state=state, step=step, waiting_for=waiting_for, error=error)
            try:
                write_status(self._folder, status)
            except OSError:
                overwrite_status(self._folder, status)
