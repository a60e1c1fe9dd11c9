"""Makes a model's folder of the weights that `RUN_DIR@N` names, for as long as a command needs it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.cli.export import export_weights
from orchestrator.cli.targets import Targets, path_assignment
from orchestrator.results.kept import read_reference, split_reference
from orchestrator.results.step_files import scratch_beside
from paceline._core.config.resolved import as_plain
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.settings import recorded_config


@contextlib.contextmanager
def weights_of(targets: Targets) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yields the assignments that put the named weights in a config, and the defaults that come with them.

    A run's step is in a folder of its own meanwhile, which stays whole whatever a live run deletes.
    """
    if not targets.run:
        yield [path_assignment("model.name", targets.model)] if targets.model else [], {}
        return
    folder, step = chosen_weights(targets.run)
    with scratch_beside(folder) as scratch:
        model = Path(scratch).resolve() / "model"
        export_weights(folder, model, step=step, may_link=True)
        yield [path_assignment("model.name", model)], inherited_settings(folder)


def chosen_weights(reference: str) -> tuple[RunFolder, int | None]:
    """Like `read_reference`, but with None for the newest step, which a live run soon replaces."""
    folder, step = read_reference(reference)
    is_newest = step > 0 and split_reference(reference)[1] is None
    return folder, None if is_newest else step


def inherited_settings(folder: RunFolder) -> dict[str, Any]:
    """How a run's weights were prompted and computed. A config that is used with them starts from this."""
    if not (config := recorded_config(folder)):
        return {}
    return {"model": {"dtype": config.model.dtype}, "renderer": as_plain(config.renderer)}
