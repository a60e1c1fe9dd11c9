"""Starts runs, waits for them, and reads what they recorded."""

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from orchestrator.api.records import Record, episode_records, eval_records, step_records
from orchestrator.cli import control
from orchestrator.cli.run import claim_folder
from orchestrator.cli.training import prepare_training
from orchestrator.results.ledger.reading import all_groups
from orchestrator.results.status import current_status, is_running
from paceline._core.config.resolved import to_toml
from paceline._core.config.tree import ConfigError
from paceline._core.process.children import describe_exit, python_command
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.parent import base_step

_POLL_S = 0.1


class RunFailed(Exception):
    """A run has failed. The message gives the cause."""


class Run:
    """A run's folder, live or ended. Every call reads it afresh."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Raises `ConfigError` if there is no run at `path`."""
        self._folder = control.existing_run(Path(path).expanduser().absolute())
        self._supervisor: _Supervisor | None = None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def state(self) -> str:
        """One of starting, running, paused, stalled, done, stopped and failed."""
        return current_status(self._folder).state

    def wait(self, timeout_s: float | None = None) -> "Run":
        """Returns the run once it is done or stopped. Raises `RunFailed` or `TimeoutError`."""
        began = time.monotonic()
        while self._is_running():
            if timeout_s is not None and time.monotonic() - began >= timeout_s:
                raise TimeoutError(f"{self.path} is still running after {timeout_s:g} s")
            time.sleep(_POLL_S)
        status = current_status(self._folder)
        # A command that was refused leaves the folder's state as it was.
        cause = self._supervisor.failure() if self._supervisor else None
        if cause or status.state == "failed":
            raise RunFailed(f"{self.path} has failed: {cause or status.error}")
        return self

    def stop(self) -> None:
        """Saves a live run, and returns once all its processes have ended."""
        if self._is_running():
            control.stop(self._folder)
        while self._is_running():
            time.sleep(_POLL_S)

    def metrics(self) -> list[Record]:
        """One record for each finished step."""
        return step_records(self._folder)

    def evals(self) -> list[Record]:
        """One record for each env at each step that was evaluated."""
        return eval_records(self._folder)

    def episodes(
        self, *, split: str | None = None, env: str | None = None, step: int | None = None
    ) -> list[Record]:
        """One record for each finished episode, or for those of one split, env or step."""
        if split not in (None, "train", "eval"):
            raise ValueError(f'split must be "train" or "eval", not {split!r}')
        wanted = {"split": split, "env": env, "step": step}
        records: list[Record] = []
        base = base_step(self._folder)
        for group in all_groups(self._folder):
            if group.step is not None:
                group.step += base
            if group.has_record and all(
                each in (None, getattr(group, name)) for name, each in wanted.items()
            ):
                records += episode_records(self._folder, group)
        return records

    def _is_running(self) -> bool:
        return bool(self._supervisor and self._supervisor.is_running) or is_running(self._folder)


def start_run(
    *configs: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    branch_from: str | None = None,
) -> Run:
    """Starts or resumes a run in the background, as `paceline run` would. Raises `ConfigError` for bad input.

    `settings` are like `--set`, and `branch_from` is like `--from`.
    """
    parent = None if branch_from is None else os.fspath(branch_from)
    config, lines = prepare_training([os.fspath(each) for each in configs], (), parent, settings or {})
    folder = claim_folder(config)
    if is_running(folder):
        raise ConfigError(f"run.dir: {folder.path} is already running. To follow it, open it with Run(path).")
    run = Run(folder.path)
    run._supervisor = _Supervisor(folder, to_toml(config, with_secrets=True), lines)
    return run


class _Supervisor:
    """The process that `paceline run` would be. What that prints goes to logs/run.log."""

    def __init__(self, folder: RunFolder, config: str, first_lines: list[str]) -> None:
        folder.logs.mkdir(exist_ok=True)
        earlier_status = _stamp(folder.status)
        self._cause: str | None = None
        self._errors: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115, as it lasts as long as the process
        with tempfile.TemporaryFile() as given, (folder.logs / "run.log").open("ab", buffering=0) as log:
            log.write("".join(f"{line}\n" for line in first_lines).encode(errors="replace"))
            given.write(config.encode())
            given.seek(0)
            environment = os.environ | {"PYTHONIOENCODING": "utf-8:backslashreplace"}
            self._process = subprocess.Popen(
                python_command("orchestrator.api"),
                stdin=given,
                stdout=log,
                stderr=self._errors,
                env=environment,
            )
        # Until its first status it hears no request to stop, and the folder shows an earlier command's state.
        while self.is_running and _stamp(folder.status) == earlier_status:
            time.sleep(_POLL_S)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def failure(self) -> str | None:
        """Call it once the process has ended."""
        if not self._errors.closed:
            with self._errors:
                self._errors.seek(0)
                said = self._errors.read().decode(errors="replace").strip()
            if code := self._process.returncode:
                self._cause = said if said and code > 0 else f"its supervisor {describe_exit(code)}"
        return self._cause


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_mtime_ns
