"""resolved.toml, changes.jsonl and resumes.jsonl. A command enters them only once it has trained a step.

Until then it waits in `live/`, so a command that is refused, fails early or has nothing to do leaves no mark.
"""

import time
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.results.resuming.differences import differences
from paceline._core.config.resolved import from_toml, to_toml
from paceline._core.config.schema import Config
from paceline._core.config.tree import dotted
from paceline._core.runfolder.files import reporting_damage, write_atomically, write_if_changed
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import is_there, read_if_there
from paceline._core.runfolder.settings import recorded_config
from paceline._core.runfolder.versions import newest_version


class _Command(msgspec.Struct):
    """The last command that started an orchestrator."""

    config: str
    """As TOML, without secrets."""
    first_step: int
    is_accepted: bool = False
    """Its envs have started, and nothing has refused it."""
    is_recorded: bool = False


class Resume(msgspec.Struct):
    """A line of resumes.jsonl."""

    first_step: int
    at: float


class Changes(Resume):
    """A line of changes.jsonl."""

    changes: dict[str, dict[str, Any]]


def trained_config(folder: RunFolder) -> Config | None:
    """The config on record, or None if the folder is new or has only been evaluated."""
    config = recorded_config(folder)
    return config if config and config.train.envs else None


def running_config(folder: RunFolder) -> Config:
    """The config of a live run, which may not be on record yet."""
    command = _read(folder)
    return from_toml(command.config.encode() if command else folder.resolved_config.read_bytes())


def propose(folder: RunFolder, config: Config) -> None:
    """Notes a starting command's config. In a folder without groups, it goes on record at once."""
    command = _Command(to_toml(config), newest_version(folder) + 1)
    is_blank = not is_there(folder.groups) and (config.train.envs or not trained_config(folder))
    if is_blank or not is_there(folder.resolved_config):
        _record(folder, command)
    _write(folder, command)


def accept(folder: RunFolder) -> None:
    """Notes that the command goes ahead. A folder that has only been evaluated takes its config now."""
    if (command := _read(folder)) and not command.is_accepted:
        command.is_accepted = True
        if not trained_config(folder):
            _record(folder, command)
        _write(folder, command)


def was_accepted(folder: RunFolder) -> bool:
    command = _read(folder)
    return command is not None and command.is_accepted


def record_if_trained(folder: RunFolder) -> bool:
    """Records the last command's config if a step was taken with it. False while that is still to come."""
    command = _read(folder)
    if not command or command.is_recorded:
        return True
    config = from_toml(command.config.encode())
    if not (config.train.envs and command.is_accepted and newest_version(folder) >= command.first_step):
        return False
    _add_changes(folder, trained_config(folder), config, command.first_step)
    _add_line(folder.resumes, Resume(command.first_step, time.time()))
    _record(folder, command)
    _write(folder, command)
    return True


def begin_branch(branch: RunFolder, parent: RunFolder, step: int, config: Config) -> None:
    """A branch's config goes on record at once, or a resume by its folder would take its parent's."""
    lines = (read_if_there(parent.changes) or b"").splitlines()
    with reporting_damage(parent.changes, "forget when that run's settings changed"):
        earlier = [each for each in lines if msgspec.json.decode(each, type=Changes).first_step <= step]
    if earlier:
        write_atomically(branch.changes, b"\n".join(earlier) + b"\n")
    _add_changes(branch, trained_config(parent), config, step + 1)
    write_atomically(branch.resolved_config, to_toml(config).encode())


def _add_changes(folder: RunFolder, earlier: Config | None, config: Config, first_step: int) -> None:
    if earlier and (found := differences(earlier, config)):
        changes = {dotted(each.key): {"was": each.was, "now": each.now} for each in found}
        _add_line(folder.changes, Changes(first_step, time.time(), changes))


def _record(folder: RunFolder, command: _Command) -> None:
    write_if_changed(folder.resolved_config, command.config.encode())
    command.is_recorded = True


def _add_line(path: Path, line: Resume) -> None:
    """Adds a line to a file, in place of one for the same step that a crash left."""
    same_step = b'{"first_step":%d,' % line.first_step
    lines = (read_if_there(path) or b"").splitlines()
    lines = [*(each for each in lines if not each.startswith(same_step)), msgspec.json.encode(line)]
    write_atomically(path, b"\n".join(lines) + b"\n")


def _read(folder: RunFolder) -> _Command | None:
    data = read_if_there(_file(folder))
    return msgspec.json.decode(data, type=_Command) if data else None


def _write(folder: RunFolder, command: _Command) -> None:
    write_atomically(_file(folder), msgspec.json.encode(command))


def _file(folder: RunFolder) -> Path:
    return folder.live / "command.json"
