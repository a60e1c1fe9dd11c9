"""Starts one role's process, kills it if it hangs, and finds out why it ended."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import msgspec

from orchestrator.supervisor.forking.fork import Fork
from orchestrator.supervisor.forking.launcher import server_of
from orchestrator.supervisor.unnamed_file import unnamed_file
from orchestrator.supervisor.watchdog import Watchdog
from paceline._core.config.schema import Config
from paceline._core.process import children, heartbeat
from paceline._core.process.gpus import STORE_FILE_VARIABLE
from paceline._core.process.role import CAUSE_FILE_VARIABLE, Cause
from paceline._core.runfolder.registry import Role


@dataclass(frozen=True)
class ProcessSpec:
    """How to start one role's process."""

    name: str
    role: Role
    command: list[str]
    defaults: dict[str, str]
    """Environment variables, for where the user has not set them."""
    gpus: Sequence[str] = ()
    beat_patience_s: float | None = None
    """For a role that must beat within `give_up_s` of its start. Others get `silence_s` once they beat."""
    meets_in_file: bool = False
    """Whether its ranks find each other through a file, so that they need no port."""
    imports: Sequence[str] = ()
    """The modules that make it slow to start. With any, it is forked from a server that has them."""


class Child:
    """One supervised process, with all that it starts. Without a `log` it writes to our own output."""

    def __init__(self, spec: ProcessSpec, config: Config, family_mark: str, log: Path | None) -> None:
        self.spec, self.log = spec, log
        self._mark, self._is_reaped = children.new_mark(), False
        self._local_files = ExitStack()
        self._limits = config.orchestrator
        self._heartbeat_file = self._local_files.enter_context(unnamed_file())
        self._stall_reason: str | None = None
        self._cause_file = self._local_files.enter_context(unnamed_file())
        environment = spec.defaults | children.marked_environment(family_mark, self._mark)
        environment[children.LAUNCH_VARIABLE] = family_mark
        if spec.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(spec.gpus)
        environment[heartbeat.FILE_VARIABLE] = os.fspath(self._heartbeat_file)
        environment[CAUSE_FILE_VARIABLE] = os.fspath(self._cause_file)
        if spec.meets_in_file:
            environment[STORE_FILE_VARIABLE] = os.fspath(self._local_files.enter_context(unnamed_file()))
        self._environment, self._server = environment, server_of(family_mark)
        self.process = self._fork(family_mark) or self._spawn()
        self._watch()

    def _fork(self, family_mark: str) -> Fork | None:
        spec = self.spec
        if not spec.imports:
            return None
        with self._output() as output:
            server = self._server.connection(spec.defaults | children.marked_environment(family_mark), output)
            return Fork(server, spec.imports, spec.command, self._environment, output) if server else None

    def _spawn(self) -> subprocess.Popen[bytes]:
        with self._output() as output:
            # In a session of its own, so that Ctrl-C reaches us alone and we choose the order of stopping.
            return subprocess.Popen(
                self.spec.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self._environment,
                start_new_session=True,
            )

    @contextmanager
    def _output(self) -> Iterator[int | None]:
        with self.log.open("ab") if self.log else nullcontext() as file:
            yield file.fileno() if file else None

    def _watch(self) -> None:
        """Until it is forked we watch our own children, of which the fork server is one."""
        self._watched_pid = self.process.pid
        pid, spec = self.process.pid or os.getpid(), self.spec
        self._watchdog = Watchdog(spec.role, pid, self._heartbeat_file, spec.beat_patience_s, self._limits)

    def kill_if_stuck(self) -> None:
        if self.process.pid != self._watched_pid:
            self._watch()
        if reason := self._watchdog.stall_reason():
            self._stall_reason = reason
            if self.process.pid and self.process.poll() is None:
                children.request_stack_dump(self.process.pid)
            self.process.kill()
            if not self.process.pid:
                self._server.kill()

    @property
    def is_running(self) -> bool:
        code = self.process.poll()
        if isinstance(self.process, Fork) and self.process.was_refused:
            self.process = self._spawn()
            return True
        return code is None

    def reap(self) -> Cause | None:
        """Ends whatever is left of it, and says why it failed, if it did."""
        if self._is_reaped:  # its id may be another process's by now
            return None
        self._is_reaped = True
        self.process.kill()  # a fork may not have started yet
        children.kill_family(self._mark, self.process.pid)
        code = self.process.wait()
        try:
            first_line = self._cause_file.read_bytes().partition(b"\n")[0]  # other ranks fail because of it
            cause = msgspec.json.decode(first_line, type=Cause)
        except (OSError, msgspec.DecodeError):
            cause = Cause(self._stall_reason or f"it {children.describe_exit(code)}", fatal=False)
        self._local_files.close()
        return cause if code else None
