"""Docker's or Podman's command line, and their few differences."""

import asyncio
import contextlib
import os
import re
import resource
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile

from paceline import RetryableError
from paceline.envs.terminal.sandboxes.local import MAX_PROCESSES

_PROXY_SCHEMES = ("http", "https", "ftp", "all", "no")
_PROXY_VARIABLES = [name for each in _PROXY_SCHEMES for name in (f"{each}_proxy", f"{each.upper()}_PROXY")]


class EngineFailed(RetryableError):
    """A docker or podman command failed."""


class ContainerEngine:
    def __init__(self, name: str) -> None:
        self.name, self.is_podman = name, name == "podman"
        # crun, Podman's default, refuses to run without cgroups v2.
        needs_runc = self.is_podman and not Path("/sys/fs/cgroup/cgroup.controllers").exists()
        self.command = [name, "--runtime", "runc"] if needs_runc and shutil.which("runc") else [name]
        self.remove = ["rm", "--force", "--volumes", *(["--time", "0"] if self.is_podman else [])]
        # Without the runner's marks, or its death would kill the engine's processes half way through a job.
        self.env = {key: value for key, value in os.environ.items() if not key.startswith("PACELINE_")}

    @property
    def ulimits(self) -> list[str]:
        """Podman's defaults are refused where they exceed this process's hard limits."""
        if not self.is_podman:
            return []
        max_pids = int(Path("/proc/sys/kernel/pid_max").read_text())  # Podman lowers its own limit to this
        wanted = (("nofile", resource.RLIMIT_NOFILE, 1 << 20), ("nproc", resource.RLIMIT_NPROC, max_pids))
        flags = []
        for name, kind, most in wanted:
            hard = resource.getrlimit(kind)[1]
            flags.append(f"--ulimit={name}={most if hard == resource.RLIM_INFINITY else min(hard, most)}")
        return flags

    def limits(self, memory_mb: int, cpus: float | None) -> list[str]:
        return [
            *(f"--memory={memory_mb}m", f"--memory-swap={memory_mb}m", f"--pids-limit={MAX_PROCESSES}"),
            *([f"--cpus={min(cpus, os.cpu_count() or 1):g}"] if cpus else []),
            *self.ulimits,
        ]

    def without_proxies(
        self, image_env: Mapping[str, str], user_flags: Sequence[str]
    ) -> tuple[list[str], dict[str, str]]:
        """Flags and variables for `run` that keep out the host's proxies, whose URLs may hold a password.

        Docker takes them from its config.json, and Podman from its own variables and containers.conf.
        """
        asked_for = set(re.findall(r"\w+", " ".join(user_flags)))
        names = [name for name in _PROXY_VARIABLES if name not in asked_for]
        # To Docker, a name without a value means "unset", if its own process lacks the variable too.
        unset = "--unsetenv" if self.is_podman else "--env"
        flags = [
            f"--env={name}={image_env[name]}" if name in image_env else f"{unset}={name}" for name in names
        ]
        if self.is_podman:
            return ["--http-proxy=false", *flags], self.env
        return flags, {name: value for name, value in self.env.items() if name not in names}

    async def call(self, *arguments: str, timeout_s: float = 300, text: str = "") -> str:
        """Runs a command with `text` as its input. It uses files, not pipes, so our death cannot break it."""
        with TemporaryFile() as given, TemporaryFile() as output, TemporaryFile() as errors:
            os.pwrite(given.fileno(), text.encode(), 0)
            process = await asyncio.create_subprocess_exec(
                *("timeout", "--kill-after=10", f"{timeout_s:g}", *self.command, *arguments),
                stdin=given.fileno(),
                stdout=output.fileno(),
                stderr=errors.fileno(),
                env=self.env,
                start_new_session=True,
            )
            try:
                code = await process.wait()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    process.terminate()
            output.seek(0)
            errors.seek(0)
            stdout, stderr = output.read().decode(errors="replace"), errors.read().decode(errors="replace")
        if code:
            why = f"took longer than {timeout_s:g} s" if code == 124 else "failed"
            raise EngineFailed(f"`{self.name} {arguments[0]}` {why}: {(stdout + stderr).strip()[-1000:]}")
        return stdout
