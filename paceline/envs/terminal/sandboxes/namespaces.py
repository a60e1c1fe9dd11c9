"""The mounts and namespaces of bubblewrap's sandboxes.

The agent and the grader each get a sandbox inside the namespaces of the episode's `NamespaceHolder`. No file
touches a disk, so when the processes end, for whatever reason, nothing is left.
"""

import asyncio
import contextlib
import os
import shlex
import shutil
import uuid
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from paceline import FatalError
from paceline.envs.terminal.sandboxes.local import MAX_PROCESSES, Limits, ShellSandbox
from paceline.envs.terminal.sandboxes.memory import keep_within
from paceline.envs.terminal.sandboxes.sandbox import Sandbox
from paceline.envs.terminal.sandboxes.shell import SandboxLost, Shell, open_shell

BASE_ENV = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
}
STAGE_MOUNT = "/dev/stage"
"""Where a sandbox for building sees the files of an earlier stage."""

_NOBODY = 65534
_STORE = "/dev/shm"  # in the holder, a file system of the episode's own
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# The rest of /etc may hold secrets.
_HARMLESS_IN_ETC = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "os-release", "protocols", "services"),
    *("ssl/certs", "ssl/openssl.cnf", "pki/tls/certs", "pki/ca-trust", "terminfo", "mime.types"),
)
_PARENTS_IN_ETC = ("/etc/ssl", "/etc/pki")
_OWN_IN_ETC = {
    "passwd": "root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n",
    "group": "root:x:0:\nnogroup:x:65534:\n",
    "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "resolv.conf": "",
}
_FOLDERS = "root/{app,home,mnt,opt,root,run,srv,tmp,var/{cache,lib,log,tmp}},etc,agent,artifacts"
_SCRATCH_BYTES = 64 << 20

READ_ONLY = (*_SYSTEM, *_PARENTS_IN_ETC, *(f"/etc/{name}" for name in (*_HARMLESS_IN_ETC, *_OWN_IN_ETC)))
"""What not even a Dockerfile may write."""


@dataclass(frozen=True)
class NamespaceHolder:
    """The process that holds an episode's files and its loopback. It runs nothing of the task's."""

    shell: Shell
    pid: int
    memory_mb: int
    hidden: list[Path]

    async def new_tree(self) -> str:
        """Makes the folders of one file system, and returns the one that holds them."""
        tree = f"{_STORE}/{uuid.uuid4().hex}"
        files = " && ".join(f"printf {shlex.quote(text)} >{name}" for name, text in _OWN_IN_ETC.items())
        made = await self.shell.run(f"mkdir -p {tree}/{{{_FOLDERS}}} && cd {tree} && {files}", None)
        if made.exit_code != 0:
            raise SandboxLost(made.tail)
        return tree


@dataclass(frozen=True, kw_only=True)
class _Spec:
    holder: NamespaceHolder
    tree: str
    network: bool
    can_write_etc: bool = False
    stage_tree: str | None = None


class NamespaceSandbox(ShellSandbox):
    def __init__(self, spec: _Spec, shell: Shell) -> None:
        self._spec, self._shell = spec, shell

    async def shell(self, user: str | None) -> Shell:
        return self._shell

    def isolated(self, network: bool) -> AbstractAsyncContextManager[Sandbox]:
        return _open(replace(self._spec, network=network))

    def for_building(self, stage: "NamespaceSandbox | None" = None) -> AbstractAsyncContextManager[Sandbox]:
        """A sandbox with these files that may write to /etc, by which an agent could change its grader."""
        return _open(replace(self._spec, can_write_etc=True, stage_tree=stage._spec.tree if stage else None))

    @asynccontextmanager
    async def new_stage(self) -> AsyncIterator["NamespaceSandbox"]:
        """A sandbox for one stage of a build, with files of its own that are removed with it."""
        holder = self._spec.holder
        tree = await holder.new_tree()
        async with _open(_Spec(holder=holder, tree=tree, network=self._spec.network)) as sandbox:
            yield sandbox
        await holder.shell.run(f"rm -rf {tree}", None)


@asynccontextmanager
async def open_sandbox(
    limits: Limits, storage_mb: float, hidden: list[Path]
) -> AsyncIterator[NamespaceSandbox]:
    """Starts a holder and the agent's sandbox. `hidden` are folders under /usr that no sandbox may see."""
    launcher = [
        *_as_nobody(),
        *(_program("bwrap"), "--unshare-user", "--uid", "0", "--gid", "0", "--unshare-net"),
        *("--unshare-ipc", "--die-with-parent", "--dev-bind", "/", "/", "--chdir", "/"),
        *_in_memory(_STORE, int(storage_mb * 2**20)),
    ]
    async with open_shell(launcher, BASE_ENV) as shell:
        pid = int((await shell.run("echo $$", None)).output)
        holder = NamespaceHolder(shell, pid, limits.memory_mb, hidden)
        spec = _Spec(holder=holder, tree=await holder.new_tree(), network=limits.network)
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
    """In the shared root and /etc, only top-level names are mounted on, and the same ones in every sandbox.

    A sandbox cannot move or replace its own mount points, so it cannot redirect another's.
    """
    mounts = ["--bind", f"{spec.tree}/root", "/", "--proc", "/proc", "--dev", "/dev"]
    for path in _SYSTEM:
        mounts += ["--ro-bind-try", path, path]
    for hidden in map(str, spec.holder.hidden):
        mounts += ["--tmpfs", hidden, "--remount-ro", hidden]
    mounts += _etc_mounts(spec)
    mounts += [*_in_memory("/tests", spec.holder.memory_mb << 20), *_in_memory("/dev/shm", _SCRATCH_BYTES)]
    mounts += [*_in_memory("/logs", _SCRATCH_BYTES), "--dir", "/logs/verifier"]
    for name in ("agent", "artifacts"):
        mounts += ["--bind", f"{spec.tree}/{name}", f"/logs/{name}"]
    if spec.stage_tree:
        mounts += ["--ro-bind", f"{spec.stage_tree}/root", STAGE_MOUNT]
        mounts += ["--ro-bind", f"{spec.stage_tree}/etc", f"{STAGE_MOUNT}/etc"]
    return [*mounts, "--remount-ro", "/dev"]


def _etc_mounts(spec: _Spec) -> list[str]:
    mounts = ["--bind", f"{spec.tree}/etc", "/etc"]
    for path in _PARENTS_IN_ETC:
        mounts += ["--tmpfs", path]
    for name in _OWN_IN_ETC:
        mounts += ["--ro-bind", f"{spec.tree}/{name}", f"/etc/{name}"]
    for name in (*_HARMLESS_IN_ETC, "resolv.conf") if spec.network else _HARMLESS_IN_ETC:
        mounts += ["--ro-bind-try", f"/etc/{name}", f"/etc/{name}"]
    for path in _PARENTS_IN_ETC if spec.can_write_etc else (*_PARENTS_IN_ETC, "/etc"):
        mounts += ["--remount-ro", path]
    return mounts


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
