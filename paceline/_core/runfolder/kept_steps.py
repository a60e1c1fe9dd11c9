"""The steps that `trainer.keep` holds. Their files stay where they are, and a mark in kept/ spares them.

A mark is on disk before its version is published, and outlasts any change of the config.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from paceline._core.runfolder.files import numbered_folders, remove_folder, write_atomically
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import entries_of, read_if_there, remove_if_there

Reason = Literal["every", "best"]
"""A step with the mark "best" has the best score so far, or still waits for its eval."""
REASONS: tuple[Reason, ...] = ("every", "best")


def mark(folder: RunFolder, step: int, reason: Reason, criterion: str = "") -> None:
    """`criterion` is the value of `trainer.keep.best` by which the step is to be judged."""
    write_atomically(_file(folder, step, reason), criterion.encode())


def unmark(folder: RunFolder, step: int, reason: Reason) -> None:
    remove_if_there(_file(folder, step, reason))


def marked_steps(folder: RunFolder) -> dict[int, list[Reason]]:
    found: dict[int, list[Reason]] = {}
    for name in sorted(entry.name for entry in entries_of(folder.kept)):
        step, _, ending = name.partition(".")
        for reason in REASONS:
            if step.isdecimal() and ending == reason:
                found.setdefault(int(step), []).append(reason)
    return found


def candidates(folder: RunFolder, criterion: str) -> set[int]:
    """The steps that are marked as the best by this criterion, or as the next that may be."""
    steps = (step for step, reasons in marked_steps(folder).items() if "best" in reasons)
    return {step for step in steps if read_if_there(_file(folder, step, "best")) == criterion.encode()}


def remove_old_checkpoints(folder: RunFolder, keep: int, among: Iterable[int] | None = None) -> None:
    """Removes those that are neither marked nor among the newest `keep`."""
    old = set(numbered_folders(folder.checkpoints)[:-keep]) - marked_steps(folder).keys()
    for step in sorted(old if among is None else old.intersection(among)):
        with contextlib.suppress(FileNotFoundError):  # the trainer and the orchestrator may both be at it
            remove_folder(folder.checkpoint(step))


def _file(folder: RunFolder, step: int, reason: Reason) -> Path:
    return folder.kept / f"{step:06d}.{reason}"
