"""Works out which of this machine's system folders a Dockerfile needs to write.

A user namespace may not write to root's folders, even under an overlay. It may if the overlay's upper layer
has a folder of its own in that place, so those folders must be known before the build.
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from paceline.envs.terminal.tasks.dockerfile import Action, Copy, Run
from paceline.envs.terminal.tasks.files import files_in

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")

_MAX_SUBFOLDERS = 300
_MAX_SCRIPT_BYTES = 1 << 20
_PATH = re.compile(rf"/etc\b|(?<![\w.~])(?:{'|'.join(SYSTEM)})\b(?:/[\w.+@-]+)*")
_PROGRAM = re.compile(r"(?:^|[;&|(]|#!|\b(?:exec|nohup|setsid) ) *(?:/usr(?:/local)?)?/s?bin/[\w.+-]+", re.M)


@dataclass(frozen=True)
class SystemChanges:
    """What a build may change outside the sandbox's own root."""

    has_own_etc: bool = False
    """Whether /etc has copies of this machine's files, in place of mounts."""
    folders: tuple[str, ...] = ()
    """Those that are writable, by their real paths."""
    workdir: str | None = None
    """One of them that the agent may write as well."""


def is_within(folders: Iterable[str], path: str) -> bool:
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in folders))


def system_paths(actions: list[Action]) -> list[set[str]]:
    """For each action, the paths in /etc and the system folders that it names."""
    scripts: dict[str, Path] = {}
    found = []
    for action in actions:
        if isinstance(action, Run):
            paths = _named_by_command(action, scripts)
        elif isinstance(action, Copy):
            files = files_in(action.source) if action.source.is_dir() else {action.source.name: action.source}
            scripts |= {path.name: path for path in files.values() if _is_script_of(action.source, path)}
            folders = [name for name, path in files.items() if path.is_dir()]
            paths = {f"{action.target.rstrip('/')}/{name}" for name in ("", *folders)}
            if action.is_archive and not action.target.strip("/"):
                paths |= {"/etc", *SYSTEM}
        else:
            paths = {action.target}
        found.append({path for path in paths if is_within(("/etc", *SYSTEM), path)})
    return found


def _is_script_of(source: Path, path: Path) -> bool:
    """A link that leads elsewhere would have the runner read a file of this machine's."""
    return path.suffix in (".sh", ".py") and Path(os.path.realpath(path)).is_relative_to(source.resolve())


def _named_by_command(run: Run, scripts: dict[str, Path]) -> set[str]:
    """Also the paths in the variables that it uses, and in the task's scripts that it names."""
    texts = [run.command]
    for name in scripts.keys() & re.findall(r"[\w.+-]+", run.command):
        if scripts[name].is_file():
            with scripts[name].open(errors="replace") as script:
                texts.append(script.read(_MAX_SCRIPT_BYTES))
    text = _PROGRAM.sub(" ", "\n".join(texts))  # running a program is no change to its folder
    used = run.env.keys() & re.findall(r"\$\{?(\w+)", text)
    return set(_PATH.findall(" ".join([run.workdir, text, *(run.env[name] for name in used - {"PATH"})])))


def system_changes(paths: set[str], workdir: str) -> SystemChanges:
    own_workdir = os.path.realpath(workdir) if is_within(SYSTEM, workdir) else None
    folders = {own_workdir} if own_workdir else set()
    for path in (Path(os.path.realpath(each)) for each in paths if is_within(SYSTEM, each)):
        folders.add(next(str(each) for each in (path, *path.parents) if each.is_dir()))
        folders.update(islice(_subfolders(path), _MAX_SUBFOLDERS))
    return SystemChanges(
        has_own_etc=any(is_within(["/etc"], path) for path in paths),
        folders=tuple(sorted(folder for folder in folders if is_within(SYSTEM, folder))),
        workdir=own_workdir,
    )


def _subfolders(folder: Path) -> Iterator[str]:
    """The nearest first."""
    waiting = [folder]
    for parent in waiting:
        _, names, _ = next(os.walk(parent), ("", [], []))
        children = [parent / name for name in sorted(names) if not (parent / name).is_symlink()]
        waiting += children
        yield from map(str, children)
