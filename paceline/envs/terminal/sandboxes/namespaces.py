"""The mounts and namespaces of bubblewrap's sandboxes.

The agent and the grader each get a sandbox inside the namespaces of the episode's `NamespaceHolder`. No file
touches a disk, so when the processes end, for whatever reason, nothing is left.
"""

import asyncio
import contextlib
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from paceline import FatalError
from paceline.envs.terminal.sandboxes.file_tree import STORE, FileTree, new_tree
from paceline.envs.terminal.sandboxes.local import MAX_PROCESSES, Limits, ShellSandbox
from paceline.envs.terminal.sandboxes.memory import keep_within
from paceline.envs.terminal.sandboxes.sandbox import Sandbox
from paceline.envs.terminal.sandboxes.shell import Shell, open_shell
from paceline.envs.terminal.sandboxes.system_folders import SystemChanges

BASE_ENV = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
}

_NOBODY = 65534
_SCRATCH_BYTES = 64 << 20


@dataclass(frozen=True)
class NamespaceHolder:
    """The process that holds an episode's files and its loopback. It runs nothing of the task's."""

    shell: Shell
    pid: int
    memory_mb: int
    hidden: list[Path]


@dataclass(frozen=True, kw_only=True)
class _Spec:
    holder: NamespaceHolder
    tree: FileTree
    network: bool
    can_write_system: bool = False
    stage_tree: FileTree | None = None


class NamespaceSandbox(ShellSandbox):
    def __init__(self, spec: _Spec, shell: Shell) -> None:
        self._spec, self._shell = spec, shell

    async def shell(self, user: str | None) -> Shell:
        return self._shell

    def isolated(self, network: bool) -> AbstractAsyncContextManager[Sandbox]:
        return _open(replace(self._spec, network=network))

    def for_building(self, stage: "NamespaceSandbox | None" = None) -> AbstractAsyncContextManager[Sandbox]:
        """A sandbox with these files that may write to system folders, which would let an agent cheat."""
        return _open(
            replace(self._spec, can_write_system=True, stage_tree=stage._spec.tree if stage else None)
        )

    @asynccontextmanager
    async def new_stage(self) -> AsyncIterator["NamespaceSandbox"]:
        """A sandbox for one stage of a build, with files of its own that are removed with it."""
        holder = self._spec.holder
        tree = await new_tree(holder.shell, self._spec.tree.changes)
        async with _open(_Spec(holder=holder, tree=tree, network=self._spec.network)) as sandbox:
            yield sandbox
        await tree.remove(holder.shell)


@asynccontextmanager
async def open_sandbox(
    limits: Limits, storage_mb: float, hidden: list[Path], changes: SystemChanges
) -> AsyncIterator[NamespaceSandbox]:
    """Starts a holder and the agent's sandbox. `hidden` are folders under /usr that no sandbox may see."""
    launcher = [
        *_as_nobody(),
        *(_program("bwrap"), "--unshare-user", "--uid", "0", "--gid", "0", "--unshare-net"),
        *("--unshare-ipc", "--die-with-parent", "--dev-bind", "/", "/", "--chdir", "/"),
        *(["--cap-add", "ALL"] if changes.folders else []),  # in its own namespace, to mount overlays
        *_in_memory(STORE, int(storage_mb * 2**20)),
    ]
    async with open_shell(launcher, BASE_ENV) as shell:
        pid = int((await shell.run("echo $$", None)).output)
        holder = NamespaceHolder(shell, pid, limits.memory_mb, hidden)
        spec = _Spec(holder=holder, tree=await new_tree(shell, changes), network=limits.network)
        async with _open(spec) as sandbox:
            yield sandbox


@asynccontextmanager
async def _open(spec: _Spec) -> AsyncIterator[NamespaceSandbox]:
    holder = spec.holder
    launcher = [
        *_as_nobody(),
        *(_program("nsenter"), f"--target={holder.pid}", "--user", "--mount", "--ipc"),
        "--preserve-credentials",
        *([] if spec.network else ["--net"]),
        *(_program("bwrap"), "--unshare-user", "--disable-userns", "--cap-drop", "ALL", "--unshare-pid"),
        *("--unshare-uts", "--hostname", "sandbox", "--unshare-cgroup-try", "--as-pid-1"),
        *("--die-with-parent", "--new-session", *_mounts(spec)),
        *("prlimit", f"--data={holder.memory_mb << 20}", f"--nproc={MAX_PROCESSES}", "--core=0"),
    ]
    async with open_shell(launcher, BASE_ENV) as shell:
        (first,) = psutil.Process(shell.process.pid).children()
        watch = asyncio.create_task(keep_within(holder.memory_mb, first.pid, shell))
        try:
            yield NamespaceSandbox(spec, shell)
        finally:
            watch.cancel()
            with contextlib.suppress(psutil.NoSuchProcess):
                first.kill()  # the kernel ends the rest of its namespace


def _mounts(spec: _Spec) -> list[str]:
    """Every sandbox mounts on the same names, which are at the top or in folders that an agent cannot write.

    A sandbox cannot move or replace its own mount points, so it cannot redirect another's.
    """
    tree = spec.tree
    mounts = ["--bind", f"{tree.path}/root", "/", "--proc", "/proc", "--dev", "/dev"]
    mounts += tree.system_mounts(spec.can_write_system)
    for hidden in map(str, spec.holder.hidden):
        mounts += ["--tmpfs", hidden, "--remount-ro", hidden]
    mounts += tree.etc_mounts(spec.can_write_system, spec.network)
    mounts += [*_in_memory("/tests", spec.holder.memory_mb << 20), *_in_memory("/dev/shm", _SCRATCH_BYTES)]
    mounts += [*_in_memory("/logs", _SCRATCH_BYTES), "--dir", "/logs/verifier"]
    for name in ("agent", "artifacts"):
        mounts += ["--bind", f"{tree.path}/{name}", f"/logs/{name}"]
    if spec.stage_tree:
        mounts += spec.stage_tree.stage_mounts()
    return [*mounts, "--remount-ro", "/dev"]


def _in_memory(path: str, size: int) -> list[str]:
    return ["--size", str(size), "--tmpfs", path]


def _as_nobody() -> list[str]:
    """Drops root, which even with no capability could read root's files and ignore the process limit."""
    if os.geteuid():
        return []
    return [_program("setpriv"), f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]


def _program(name: str) -> str:
    if not (path := shutil.which(name)):
        package = "bubblewrap" if name == "bwrap" else "util-linux"
        raise FatalError(f"the bubblewrap sandbox needs {name}; install it with `apt-get install {package}`")
    return path
