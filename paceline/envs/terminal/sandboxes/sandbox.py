"""The interface of one sandbox, and the operations that Paceline builds on it."""

import asyncio
import io
import shlex
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import final

from paceline.envs.terminal.sandboxes.shell import Result, SandboxLost, without_middle
from paceline.envs.terminal.tasks.files import Files
from paceline.envs.terminal.tasks.text import runnable

ROOT = "0"


class SandboxError(Exception):
    """A command of our own failed."""


class Sandbox(ABC):
    """One episode's files and processes. A subclass defines `exec`, `upload` and, if it can, `isolated`."""

    workdir: str = "/"
    """The image's working directory."""
    env: Mapping[str, object] = MappingProxyType({})
    """Variables of the image that `exec` does not set by itself."""
    _fault: Exception | None = None  # kept, since an agent may swallow it and would then be scored

    @abstractmethod
    async def exec(self, command: str, user: str | None, timeout_s: float | None) -> Result:
        """Runs `command` in a new bash with no input. `user` is a name or number, or None for the image's.

        It returns when that bash ends; what it started in the background lives on. After `timeout_s` it is
        killed with its children. Raises `SandboxLost` only if a command may have ended the sandbox.
        """

    @abstractmethod
    async def upload(self, archive: bytes, folder: str) -> None:
        """Unpacks a tar archive into `folder` as root, and makes the folder if need be."""

    def isolated(self, network: bool) -> AbstractAsyncContextManager["Sandbox"]:
        """A second sandbox with these files. This one cannot reach its processes, /tests or /logs/verifier.

        If both have the network or both lack it, servers that run here should answer there on loopback.
        """
        raise NotImplementedError(f"{type(self).__name__} must define isolated()")

    @final
    async def run(
        self,
        command: str,
        timeout_s: float | None = None,
        *,
        user: str | int | None = None,
        env: Mapping[str, object] | None = None,
        max_bytes: int = 10_000,
    ) -> Result:
        """Runs a command in the working directory, with the task's variables."""
        variables = [shlex.quote(f"{name}={value}") for name, value in {**self.env, **(env or {})}.items()]
        opening = f"{{ cd {shlex.quote(self.workdir)}; export PWD {' '.join(variables)}; }} 2>/dev/null"
        # No program can be given a NUL or a lone surrogate, and a model may write either.
        script = f"{opening}; eval {shlex.quote(command)}".replace("\0", "").encode(errors="replace").decode()
        try:
            return await self._exec_shortened(
                script, None if user is None else str(user), timeout_s, max_bytes
            )
        except SandboxLost:
            raise
        except Exception as error:
            self._fault = error
            raise

    @final
    async def run_as_root(self, command: str, max_bytes: int = 10_000) -> str:
        """Runs a command of our own as root, without the task's PATH, and gives its output."""
        if (result := await self._exec_shortened(command, ROOT, None, max_bytes)).exit_code != 0:
            raise SandboxError(f"`{command}` failed in the sandbox: {result.tail}")
        return result.output

    @final
    async def put(self, files: Files, folder: str, *, scripts: str = "", mode: int | None = None) -> None:
        """Copies files in, without a mount. Those that match the pattern `scripts` are made runnable."""
        await self.upload(await asyncio.to_thread(_pack, files, scripts, mode), folder)

    async def _exec_shortened(
        self, command: str, user: str | None, timeout_s: float | None, max_bytes: int
    ) -> Result:
        result = await self.exec(command, user, timeout_s)
        if not (isinstance(result, Result) and isinstance(result.output, str)):
            raise TypeError(f"{type(self).__name__}.exec must return a Result whose output is a str")
        return replace(result, output=without_middle(result.output, max_bytes))


def _pack(files: Files, scripts: str, mode: int | None) -> bytes:
    """The files as a tar archive. Links stay links, so a task cannot reach the host's files through one."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, path in files.items():
            archive.inodes.clear()  # type: ignore[attr-defined]  # or equal files would become hard links
            entry = archive.gettarinfo(path, name)
            entry.mode = mode or entry.mode | (0o755 if entry.isdir() else 0o644)
            if not entry.isfile():
                archive.addfile(entry)
                continue
            data = path.read_bytes()
            if fnmatchcase(name, scripts):
                data, entry.mode = runnable(data), 0o755
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()
