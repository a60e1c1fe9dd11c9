"""The ledger of a branch: its parent's, as if the parent had been stopped right after one step."""

from collections.abc import Iterable
from contextlib import closing

import msgspec

from orchestrator.results.evals.results import scored_evals
from orchestrator.results.ledger import journal
from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.ledger import Ledger
from orchestrator.results.ledger.lines import StepLine
from orchestrator.results.ledger.reading import all_groups
from paceline._core.errors import FatalError
from paceline._core.runfolder.layout import RunFolder


def copy_ledger(parent: RunFolder, step: int, branch: RunFolder) -> list[Group]:
    """Writes the branch's ledger and journals, and returns its groups. The parent may be live."""
    # The lines first: a live run records a line only after the groups that are in it.
    steps = {line.step: line for line in journal.JournalReader(parent.metrics, StepLine).new_lines()}
    evals = [
        line for lines in scored_evals(parent).values() for line in lines.values() if line.version <= step
    ]
    # The branch's orchestrator can make the last line from the step's manifest.
    if missing := [each for each in range(1, step) if each not in steps]:
        raise FatalError(f"{parent.metrics} lacks step {missing[0]}. Starting that run again restores it.")
    groups = list(all_groups(parent))
    if not any(group.split == "train" and group.step for group in groups):
        raise FatalError(f"{parent.ledger} is missing or out of date: it does not know step {step}")
    scored = {(line.env, line.version) for line in evals}
    carried = _training_groups([group for group in groups if group.split == "train"], step)
    carried += [group for group in groups if group.split == "eval" and (group.env, group.version) in scored]
    with closing(Ledger.own(branch.ledger)) as ledger:
        with ledger.transaction():
            for group in carried:
                ledger.save(group)
            for each in range(1, step + 1):
                ledger.seal(each)
                if each in steps:
                    ledger.record_step(steps[each])
            for line in sorted(evals, key=lambda line: line.elapsed_s):
                ledger.record_eval(line)
        journal.rewrite(branch.metrics, ledger.step_lines())
        journal.rewrite(branch.evals, ledger.eval_lines())
    return carried


def _training_groups(groups: list[Group], step: int) -> list[Group]:
    """Those of the steps so far, and those that they overtook, which are to be played again.

    A run's place in its tasks is only a count, so without the latter their tasks would be skipped.
    """
    done = [group for group in groups if group.step is not None and group.step <= step]
    last_id, last_draws = max((group.id for group in done), default=0), _last_draws(done)
    carried = []
    for group in groups:
        if group.id > last_id and group.draw > last_draws.get(group.env, -1):
            continue
        is_settled = group.status == "dropped" if group.step is None else group.step <= step
        carried.append(group if is_settled else _unplayed(group, step))
    return carried


def _last_draws(groups: Iterable[Group]) -> dict[str, int]:
    return {group.env: group.draw for group in sorted(groups, key=lambda group: group.draw)}


def _unplayed(group: Group, version: int) -> Group:
    blank = dict.fromkeys(("step", "place", "reason", "summary"))
    return msgspec.structs.replace(
        group, version=version, status="admitted", playing=False, losses=0, **blank
    )
