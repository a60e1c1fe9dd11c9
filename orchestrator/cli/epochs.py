"""Works out the step at which `run.epochs` ends a run."""

import math
from collections.abc import Mapping

from orchestrator.daemon.schedule.task_order import draws_in_epochs
from orchestrator.results.kept import read_reference
from orchestrator.results.ledger.journal import JournalReader
from orchestrator.results.ledger.lines import StepLine
from paceline._core.config.schema import Config
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import is_there


def last_step(config: Config, task_counts: Mapping[str, int], parent: str | None) -> int:
    """Counts on from the steps so far, since an earlier end may have left one short. `parent` is `--from`."""
    folder = RunFolder(config.run.dir)
    source, through = (
        read_reference(parent) if parent and not is_there(folder.identity_file) else (folder, math.inf)
    )
    lines = [line for line in JournalReader(source.metrics, StepLine).new_lines() if line.step <= through]
    wanted = sum(draws_in_epochs(config, task_counts).values())
    taken = sum(sum(line.groups.values()) for line in lines)
    return max(1, len(lines) + math.ceil((wanted - taken) / config.train.groups_per_step))
