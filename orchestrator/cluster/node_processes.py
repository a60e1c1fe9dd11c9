"""Runs one machine's `paceline` commands, and ends them together with those of the other machines.

A one-role command exits 0 whether the run is done or its machine is being taken away, and it never learns
that a role elsewhere has given up. A scheduler needs both: to start it again, and to free the other GPUs.
"""

import contextlib
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from orchestrator.supervisor.backoff import see_log
from paceline._core.process.children import describe_exit, python_command
from paceline._core.runfolder.files import write_atomically
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import read_if_there
from paceline._core.runfolder.registry import count_registered, registered

_POLL_S = 0.25
_NOTICE_POLL_S = 2
_NOTICE_LOOKS_PER_S = 3  # at most, of all machines together: the disk is shared


class ExitReason(msgspec.Struct, frozen=True):
    """Why a machine's commands ended. "finished" includes an operator's stop, "interrupted" and "crashed"
    are worth another start, and "short_handed" is the end of one worker or runner among others."""

    kind: Literal["finished", "failed", "interrupted", "crashed", "short_handed"]
    text: str


class ExitNotice:
    """A file that tells every machine of a launch that it is over. Each launch has its own."""

    def __init__(self, folder: RunFolder, launch: str) -> None:
        self._file = folder.live / f"ended-{launch}.json"

    def read(self) -> ExitReason | None:
        try:
            return msgspec.json.decode(read_if_there(self._file) or b"", type=ExitReason)
        except (OSError, msgspec.DecodeError):
            return None

    def post(self, reason: ExitReason) -> None:
        if not self.read():  # the first is the cause, and the others follow from it
            write_atomically(self._file, msgspec.json.encode(reason))


@dataclass(frozen=True)
class Command:
    name: str
    arguments: Sequence[str]
    """Those of `paceline`, starting with the role or `run`."""
    log: Path | None = None

    @property
    def has_orchestrator(self) -> bool:
        return self.arguments[0] in ("run", "orchestrator")

    def start(self) -> subprocess.Popen[bytes]:
        command = python_command("orchestrator.cli", *self.arguments)
        with self.log.open("ab") if self.log else contextlib.nullcontext() as output:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)


class NodeProcesses:
    """The commands that run on this Slurm node or in this pod."""

    def __init__(self, folder: RunFolder, notice: ExitNotice) -> None:
        self._folder, self._notice = folder, notice
        self._is_interrupted = False
        self._next_look = 0.0
        signal.signal(signal.SIGTERM, self._on_signal)
        # RDMA pins its buffers, and Slurm hands a job the login node's small limit on that.
        most = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))

    def _on_signal(self, number: int, frame: object) -> None:
        self._is_interrupted = True

    def outside_exit_reason(self) -> ExitReason | None:
        if self._is_interrupted:
            return ExitReason("interrupted", "the scheduler sent SIGTERM")
        if time.monotonic() < self._next_look:
            return None
        reason = self._notice.read()
        pause = max(_NOTICE_POLL_S, count_registered(self._folder) / _NOTICE_LOOKS_PER_S)
        self._next_look = 0.0 if reason else time.monotonic() + pause
        return reason

    def run(self, commands: Sequence[Command], *, shares: Sequence[str]) -> ExitReason | None:
        """None if all have done their part. Reasons of the kinds in `shares` end the other machines too."""
        running = [] if self.outside_exit_reason() else [(each, each.start()) for each in commands]
        try:
            reason = self._watch(running)
            if reason and reason.kind in shares:
                self._notice.post(reason)
            return reason
        finally:
            for is_last in (False, True):  # the orchestrator must stay to record the trainer's last step
                stopping = [process for command, process in running if command.has_orchestrator == is_last]
                for process in stopping:
                    process.terminate()
                for process in stopping:
                    process.wait()  # each supervisor has deadlines of its own

    def _watch(self, running: list[tuple[Command, subprocess.Popen[bytes]]]) -> ExitReason | None:
        while True:
            ended = [(command, process) for command, process in running if process.poll() is not None]
            if ended:
                time.sleep(_POLL_S)  # a signal for the whole job may reach a child before us
                self._next_look = 0.0  # and the cause may be another machine's
            if reason := self.outside_exit_reason():
                return reason
            for command, process in ended:
                running.remove((command, process))
                reason = self._exit_reason(command, process.returncode)
                if reason and reason.kind == "short_handed":
                    print(f"The run goes on, but {reason.text}", file=sys.stderr, flush=True)
                elif reason:
                    return reason
            if not running:
                return reason
            time.sleep(_POLL_S)

    def _exit_reason(self, command: Command, code: int) -> ExitReason | None:
        if code == 0:
            finished = ExitReason("finished", "the run is done, or was stopped")
            return finished if command.has_orchestrator else None
        text = f"the {command.name} {describe_exit(code)}{see_log(command.log)}"
        # As under `paceline run`, a failed worker ends the run only if no other serves.
        if command.arguments[0] == "worker" and registered(self._folder, "worker"):
            return ExitReason("short_handed", text)
        # A runner's machine may die at any time, and it is for the orchestrator to give up without one.
        if command.arguments[0] == "runner" and (code < 0 or registered(self._folder, "runner")):
            return ExitReason("short_handed", text)
        return ExitReason("crashed" if code < 0 else "failed", text)
