"""Names for a run's weights: `RUN_DIR` for the newest, `RUN_DIR@N` for a step's, and `RUN_DIR@best`."""

import re
from collections.abc import Iterable
from pathlib import Path

from orchestrator.results.evals.results import scored_evals
from orchestrator.results.ledger.lines import EvalLine
from paceline._core.config.best import Criterion, criterion_of
from paceline._core.config.tree import ConfigError, hint
from paceline._core.errors import FatalError
from paceline._core.runfolder.files import numbered_folders
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.parent import parent_of
from paceline._core.runfolder.settings import recorded_config
from paceline._core.runfolder.versions import StoredVersions, newest_version

_STEP = re.compile(r"[0-9]{1,18}")


def split_reference(text: str) -> tuple[Path, str | None]:
    """The folder, and what follows its @. A folder that exists is taken whole, whatever its name holds."""
    path, at, label = text.rpartition("@")
    if not (at and path) or "/" in label.rstrip("/") or _is_folder(text):
        return Path(text), None
    return Path(path), label.rstrip("/")


def read_reference(text: str) -> tuple[RunFolder, int]:
    """The run and the step that `text` names. The step's files may be gone: see `require_step`."""
    path, label = split_reference(text)
    folder = RunFolder(path)
    try:
        folder.identity()
    except (FatalError, OSError) as error:
        raise ConfigError(str(error)) from None
    if label is None:
        return folder, newest_version(folder)
    if label == "best":
        return folder, best_step(folder)
    if not _STEP.fullmatch(label):
        raise ConfigError(f"{text}: expected RUN_DIR@N or RUN_DIR@best. {_steps_there(folder)}")
    return folder, int(label)


def best_step(folder: RunFolder) -> int:
    """The step with the best eval by `trainer.keep.best`, or else by the run's only eval env."""
    config, scored = recorded_config(folder), scored_evals(folder)
    if not (criterion := config and criterion_of(config)):
        if len(scored) > 1:
            raise ConfigError(
                f"{folder.path} has scores of {', '.join(scored)}, and trainer.keep.best does not say "
                f"which one counts. Name a step by its number. {_steps_there(folder)}"
            )
        criterion = Criterion(next(iter(scored), ""))
    lines = own_lines(folder, scored.get(criterion.env, {}).values())
    if not (best := best_line(lines, criterion)):
        raise ConfigError(f"{folder.path} has no best step, since no eval has given a score yet")
    if criterion.part and best.metrics.get(criterion.part) is None:
        raise ConfigError(f"{folder.path} has no best step: {missing_part(best, criterion.part)}")
    return best.version


def own_lines(folder: RunFolder, lines: Iterable[EvalLine]) -> list[EvalLine]:
    """Leaves out a branch's evals from before its first step, whose weights are its parent's."""
    parent = parent_of(folder)
    return [line for line in lines if not parent or line.version >= parent.step]


def best_line(lines: Iterable[EvalLine], criterion: Criterion) -> EvalLine | None:
    """Of equals, the earliest. Lines that lack the part come last, in the order of their scores."""

    def rank(line: EvalLine) -> tuple[bool, float, int]:
        part = line.metrics.get(criterion.part) if criterion.part else None
        return part is not None, (line.score or 0.0) if part is None else part, -line.version

    return max((line for line in lines if line.score is not None), key=rank, default=None)


def missing_part(line: EvalLine, part: str) -> str:
    return f"{line.env} reports no {part}, which trainer.keep.best names{hint(part, line.metrics, 'it has')}"


def steps_on_disk(folder: RunFolder) -> list[int]:
    """The steps whose weights can be had, as a version or from a checkpoint."""
    return sorted({*versions_on_disk(folder), *numbered_folders(folder.checkpoints)})


def versions_on_disk(folder: RunFolder) -> list[int]:
    """The steps whose weights are there as they were published. Step 0 is the base model."""
    stored = StoredVersions(folder)
    return [0, *(step for step in sorted(stored.wholes | stored.patches) if step and stored.chain(step))]


def require_step(folder: RunFolder, step: int) -> None:
    if step not in steps_on_disk(folder):
        raise step_is_gone(folder, step)


def step_is_gone(folder: RunFolder, step: int) -> ConfigError:
    if step > newest_version(folder):
        return ConfigError(f"{folder.path} has not reached step {step}. {_steps_there(folder)}")
    return ConfigError(
        f"{folder.path} no longer has the weights of step {step}. {_steps_there(folder)} "
        "To hold more of a run's steps, set trainer.keep."
    )


def _steps_there(folder: RunFolder) -> str:
    return f"It has these steps: {', '.join(map(str, steps_on_disk(folder)))}."


def _is_folder(text: str) -> bool:
    try:
        return Path(text).is_dir()
    except OSError:  # such as a name that is too long
        return False
