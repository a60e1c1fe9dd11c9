"""Makes a branch's folder: all that its parent had after one step, so that the branch is a plain resume."""

import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from orchestrator.results.evals.definitions import Definition
from orchestrator.results.kept import step_is_gone
from orchestrator.results.ledger.group import Group
from orchestrator.results.resuming import record
from orchestrator.results.resuming.branch_ledger import copy_ledger
from orchestrator.results.status import Status, write_status
from orchestrator.results.step_files import open_step
from paceline._core.config.schema import Config
from paceline._core.config.tree import ConfigError
from paceline._core.runfolder import files
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import entries_of, is_there, read_if_there
from paceline._core.runfolder.open_files import OpenFiles, link_or_copy, open_all
from paceline._core.runfolder.parent import Origin
from paceline._core.runfolder.step_settings import History

_DEFINITIONS = ("train-definitions.json", "eval-definitions.json")
_PATIENCE_S = 30


def make_branch(parent: RunFolder, step: int, config: Config) -> None:
    """parent.json is written first and run.json last. What a kill leaves between the two is made afresh."""
    branch = RunFolder(config.run.dir)
    with ExitStack() as stack:
        try:
            stack.enter_context(files.exclusive_lock(branch.lock("create"), _PATIENCE_S))
        except files.Locked:
            raise ConfigError(f"run.dir: another command is making {branch.path}") from None
        if is_there(branch.identity_file):
            raise ConfigError(f"run.dir: another command has just made {branch.path}")
        if is_there(branch.parent_file):
            _clear(branch)
        if taken := [path.name for path in _contents(branch) if is_there(path)]:
            raise ConfigError(
                f"run.dir: {branch.path} is not a run folder, but already has {taken[0]}. Choose another."
            )
        try:
            Origin.of(parent, step).write(branch.parent_file)
            if step:
                _fill(branch, parent, step, config)
            branch.write_identity(config, parent.identity().format)
        except BaseException:
            if not is_there(branch.identity_file):
                _clear(branch)
            raise


def _fill(branch: RunFolder, parent: RunFolder, step: int, config: Config) -> None:
    saved_step = _carry_weights(branch, parent, step)
    groups = copy_ledger(parent, step, branch)
    _carry_groups(branch, parent, [group for group in groups if group.has_record], saved_step)
    _carry_definitions(branch, parent, max((group.id for group in groups), default=0))
    for entry in entries_of(parent.fingerprints):
        if not entry.name.startswith("."):
            files.write_atomically(branch.fingerprints / entry.name, Path(entry.path).read_bytes())
    History.planned(parent, config, step + 1).record(branch)
    record.begin_branch(branch, parent, step, config)
    write_status(branch, Status(state="stopped", step=step))


def _carry_weights(branch: RunFolder, parent: RunFolder, step: int) -> int:
    """Returns the step of the checkpoint, or 0. If it is an earlier one, the trainer replays the rest."""
    with ExitStack() as stack:
        if not (chain := open_step(parent, step, stack)):
            raise step_is_gone(parent, step)
        whole = step - len(chain) + 1
        targets = [branch.version(whole), *map(branch.patch, range(whole + 1, step + 1))]
        folders = dict(zip(targets, chain, strict=True))
        saved_step, checkpoint = _open_checkpoint(parent, step, stack)
        if saved_step:
            folders[branch.checkpoint(saved_step)] = checkpoint
        for target, opened in folders.items():
            for name, source in opened.items():
                link_or_copy(source, files.staging_folder(target) / name)
            files.commit_folder(target)
    return saved_step


def _open_checkpoint(parent: RunFolder, step: int, stack: ExitStack) -> tuple[int, OpenFiles]:
    for saved in reversed(files.numbered_folders(parent.checkpoints)):
        with suppress(FileNotFoundError):
            if saved <= step:
                return saved, open_all(parent.checkpoint(saved), stack)
    return 0, {}


def _carry_groups(branch: RunFolder, parent: RunFolder, groups: Iterable[Group], saved_step: int) -> None:
    for group in groups:
        pairs = [(parent.group(group.id), branch.group(group.id))]
        if group.split == "train" and (group.step or 0) > saved_step:
            pairs.append((parent.group_arrays(group.id), branch.group_arrays(group.id)))
        for path, target in pairs:
            # Few groups have arrays, and a record that is lost is reported by whatever needs it.
            with suppress(FileNotFoundError), path.open("rb") as source:
                link_or_copy(source, target)
    for folder in entries_of(branch.groups):
        files.sync_tree(Path(folder.path))


def _carry_definitions(branch: RunFolder, parent: RunFolder, last_group: int) -> None:
    """Without the later ones, which would claim the branch's own groups."""
    for name in _DEFINITIONS:
        if (data := read_if_there(parent.path / name)) is None:
            continue
        with files.reporting_damage(parent.path / name, "reuse results unchecked"):
            by_env = msgspec.json.decode(data, type=dict[str, list[Definition]])
        earlier = {env: [each for each in by_env[env] if each.first_group <= last_group] for env in by_env}
        carried = {env: history for env, history in earlier.items() if history}
        files.write_atomically(branch.path / name, msgspec.json.encode(carried))


def _contents(branch: RunFolder) -> list[Path]:
    """All that is made here but run.json, with parent.json last."""
    paths = [branch.weights, branch.checkpoints, branch.groups, branch.arrays, branch.fingerprints]
    paths += [branch.ledger, branch.path / f"{branch.ledger.name}-journal", branch.metrics, branch.evals]
    paths += [branch.status, branch.step_settings, branch.resolved_config, branch.changes]
    return [*paths, *(branch.path / name for name in _DEFINITIONS), branch.parent_file]


def _clear(branch: RunFolder) -> None:
    for path in _contents(branch):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
