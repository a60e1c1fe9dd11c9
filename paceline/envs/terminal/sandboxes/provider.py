"""The interface of a kind of sandbox, and what it is told about each task."""
# ruff: noqa: B027 (the empty hooks are optional)

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from paceline.envs.terminal.sandboxes.sandbox import Sandbox

DEFAULT_MEMORY_MB = 2048


@dataclass(frozen=True, kw_only=True)
class SandboxSpec:
    """What a task asks of its sandbox. None means that neither the task nor the config says."""

    task_id: str
    context: Path
    """The task's `environment` folder, which may not exist."""
    image: str | None = None
    dockerfile: Path | None = None
    build_timeout_s: float = 600.0
    workdir: str | None = None
    users: tuple[str, ...] = ()
    """Those that the task names for its agent and its tests."""
    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: float | None = None
    network: bool = False


class SandboxProvider(ABC):
    """A kind of sandbox. It is built with the env's `sandbox_args`, and must start nothing until `start`."""

    isolates_grader = False
    """Whether its sandboxes have `isolated`."""
    _copies_context = False  # whether `open` itself copies the files of a task that has no Dockerfile

    def check(self, spec: SandboxSpec) -> list[str]:
        """Raises `FatalError` if the task cannot be played here, or else returns warnings. Starts nothing."""
        return []

    def resources(self, spec: SandboxSpec) -> dict[str, float]:
        """What one sandbox takes of the runner's own machine: "cpus" and "memory_gib", or neither."""
        return {}

    async def start(self) -> None:
        """Runs once per runner, before `prepare` and `open`."""

    async def prepare(self, spec: SandboxSpec) -> None:
        """Fetches or builds the task's image. Runs once per runner and task, and again if it raised."""

    @abstractmethod
    def open(self, spec: SandboxSpec) -> AbstractAsyncContextManager[Sandbox]:
        """A new sandbox, which is removed when the block ends."""

    async def close(self) -> None:
        """Runs once per runner, at the end."""
