"""`paceline run --from`: makes a branch's folder, or finds that an earlier command has made it."""

import re
import shlex
from pathlib import Path

from orchestrator.results.kept import read_reference, require_step, split_reference
from orchestrator.results.resuming.branching import make_branch
from orchestrator.results.resuming.differences import differences
from orchestrator.results.resuming.record import trained_config
from paceline._core.config.schema import Config
from paceline._core.config.tree import ConfigError
from paceline._core.errors import FatalError
from paceline._core.runfolder.continuity import check_branch
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import is_there
from paceline._core.runfolder.parent import Origin, parent_of


def ensure_branch(reference: str, config: Config) -> list[str]:
    """Returns the lines to print. An existing branch needs no parent: that may be gone, or have moved on."""
    folder = RunFolder(config.run.dir)
    if is_there(folder.identity_file):
        _require_branch_of(reference, folder)
        return []
    parent, step = read_reference(reference)
    require_step(parent, step)
    if config.run.steps <= step:
        raise ConfigError(f"run.steps: a branch goes on from step {step}, so it must be more than that")
    try:
        check_branch(parent, step, config)
    except FatalError as error:
        raise ConfigError(f"--from {reference}: {error}") from None
    earlier = trained_config(parent)
    make_branch(parent, step, config)
    found = [f"  {each}" for each in differences(earlier, config)] if earlier else []
    return [
        f"Branching from step {step} of {parent.path}" + (", with these changes:" if found else "."),
        *found,
    ]


def _require_branch_of(reference: str, folder: RunFolder) -> None:
    path, origin = split_reference(reference)[0], parent_of(folder)
    if origin and _may_name(reference, origin):
        return
    if path.resolve() == folder.path.resolve():
        what = "is the run to branch from"
    else:
        what = f"holds a branch of {origin}" if origin else "holds another run"
    example = shlex.quote(f"run.dir={folder.path}-branch")
    raise ConfigError(
        f"run.dir: {folder.path} {what}. Give the branch a new folder, as with --set {example}, "
        "or leave out --from to resume this one."
    )


def _may_name(reference: str, origin: Origin) -> bool:
    """The best and the newest step are whichever they were when the branch was made."""
    path, label = split_reference(reference)
    if Path(reference).resolve() == Path(origin.run):  # its name may hold an @, and it may be gone
        path, label = Path(reference), None
    if label not in (None, "best") and not re.fullmatch(f"0*{origin.step}", label or ""):
        return False
    named = RunFolder(path)
    return (
        named.identity().id == origin.id
        if is_there(named.identity_file)
        else path.resolve() == Path(origin.run)
    )
