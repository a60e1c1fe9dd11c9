"""The files of one bubblewrap sandbox or build stage, in memory, and the mounts that show them."""

import functools
import logging
import os
import shlex
import uuid
from dataclasses import dataclass
from pathlib import Path

from paceline.envs.terminal.sandboxes.shell import SandboxLost, Shell
from paceline.envs.terminal.sandboxes.system_folders import SYSTEM, SystemChanges, is_within

log = logging.getLogger(__name__)

STORE = "/dev/shm"
"""In the holder, a file system of the episode's own."""
STAGE_MOUNT = "/dev/stage"
"""Where a sandbox for building sees the files of an earlier stage."""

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


@dataclass(frozen=True)
class FileTree:
    """A folder in the holder's store. Each of `overlaid` has an overlay at `merged`, over `upper`."""

    path: str
    changes: SystemChanges
    overlaid: tuple[str, ...]

    def system_mounts(self, is_writable: bool) -> list[str]:
        mounts, sources = [], []
        for folder in filter(os.path.exists, SYSTEM):
            if is_within(self.overlaid, real := os.path.realpath(folder)):
                mounts += ["--bind" if is_writable else "--ro-bind", f"{self.path}/merged{real}", folder]
                sources.append(Path(real))
            else:
                mounts += ["--ro-bind", folder, folder]
        workdirs = [Path(self.changes.workdir)] if self.changes.workdir else []
        if not is_writable:
            return mounts + self._binds(workdirs)
        # As mount points, these cannot be swapped for links, which a later sandbox's mounts would follow.
        pinned = {
            each for path in sources + workdirs for each in (path, *path.parents) if len(each.parts) > 2
        }
        return mounts + self._binds(sorted(pinned))

    def _binds(self, folders: list[Path]) -> list[str]:
        return [word for folder in folders for word in ("--bind", f"{self.path}/merged{folder}", str(folder))]

    def etc_mounts(self, is_writable: bool, network: bool) -> list[str]:
        mounts = ["--bind", f"{self.path}/etc", "/etc"]
        if not self.changes.has_own_etc:
            for folder in _PARENTS_IN_ETC:
                mounts += ["--tmpfs", folder]
            for name in _HARMLESS_IN_ETC:
                mounts += ["--ro-bind-try", f"/etc/{name}", f"/etc/{name}"]
            for folder in _PARENTS_IN_ETC:
                mounts += ["--remount-ro", folder]
        mounts += ["--ro-bind", f"{self.path}/etc/resolv.conf", "/etc/resolv.conf"]
        if network:
            mounts += ["--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
        return mounts if is_writable else [*mounts, "--remount-ro", "/etc"]

    def stage_mounts(self) -> list[str]:
        """Shows these files to a later stage. Of the system folders, that is only what this one wrote."""
        mounts = ["--ro-bind", f"{self.path}/root", STAGE_MOUNT]
        mounts += ["--ro-bind", f"{self.path}/etc", f"{STAGE_MOUNT}/etc"]
        for folder in filter(os.path.exists, SYSTEM):
            mounts += ["--ro-bind-try", f"{self.path}/upper{os.path.realpath(folder)}", STAGE_MOUNT + folder]
        return mounts

    async def remove(self, holder: Shell) -> None:
        unmounts = "".join(f"umount --lazy {self.path}/merged{folder}; " for folder in self.overlaid)
        await holder.run(f"{unmounts}rm -rf --one-file-system {self.path}", None)


async def new_tree(holder: Shell, changes: SystemChanges) -> FileTree:
    path = f"{STORE}/{uuid.uuid4().hex}"
    commands = [f"mkdir -p {path}/{{{_FOLDERS}}}", f"cd {path}"]
    commands += [f"printf {shlex.quote(text)} >etc/{name}" for name, text in _OWN_IN_ETC.items()]
    if changes.has_own_etc:  # this machine lacks some of them
        commands.append(f"{{ (cd /etc; cp -RH --parents {' '.join(_HARMLESS_IN_ETC)} {path}/etc); :; }}")
    if changes.folders:
        commands.append(f"printf 'upper%s\\0' {shlex.join(changes.folders)} | xargs -0 mkdir -p")
    if (made := await holder.run(" && ".join(commands), None)).exit_code != 0:
        raise SandboxLost(made.tail)
    overlaid = []
    for folder in SYSTEM:
        if any(is_within([folder], each) for each in changes.folders):
            layers = f"lowerdir={folder},upperdir={path}/upper{folder},workdir={path}/work{folder},userxattr"
            mount = f"mkdir -p {path}/{{work,merged}}{folder} && mount -t overlay -o {layers} overlay"
            if (mounted := await holder.run(f"{mount} {path}/merged{folder}", None)).exit_code == 0:
                overlaid.append(folder)
                continue
            problem = f"{folder} stays read-only, since no overlay can be mounted on it here: {mounted.tail}"
            if changes.workdir:
                raise SandboxLost(problem)
            _warn_once(problem.replace(path, ""))  # the Dockerfile may only read what it names
    return FileTree(path, changes, tuple(overlaid))


@functools.cache
def _warn_once(text: str) -> None:
    log.warning(text)
