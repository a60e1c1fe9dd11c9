"""Runs the planner on the ledger's thread, and writes the files that go with each plan.

What the ledger names is on disk first: a group's payload before its result, a version before its step.
"""

import time

import msgspec

from orchestrator.daemon.schedule.planner import Events, Plan, Planner
from orchestrator.results.evals.definitions import Definitions
from orchestrator.results.evals.reuse import review_evals
from orchestrator.results.ledger import journal
from orchestrator.results.ledger.ledger import Ledger
from orchestrator.results.resuming import record
from orchestrator.results.resuming.waiting_groups import review_waiting_groups
from orchestrator.runner.messages import EnvInfo, Finished
from paceline._core.config.schema import Config
from paceline._core.runfolder import files
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.parent import parent_of
from paceline._core.runfolder.settings import Change, with_changes
from paceline._core.runfolder.versions import StepResult, newest_version, read_manifest


class Planning:
    """The planner and its files. Its methods block, so the daemon calls them on `RunStore.thread`."""

    def __init__(self, config: Config, folder: RunFolder, ledger: Ledger, envs: list[EnvInfo]) -> None:
        """Accepts the command, whose envs have started, and decides which earlier groups still count."""
        self._config, self._folder, self._ledger = config, folder, ledger
        self._changes: tuple[Change, ...] = ()
        self._config_is_recorded = False
        record.accept(folder)
        for split, review in (("eval", review_evals), ("train", review_waiting_groups)):
            fingerprints = {each.env: each.fingerprint for each in envs if each.split == split}
            review(config, folder, ledger, fingerprints)
        sizes = {(env.split, env.env): env.tasks for env in envs}
        repeats = Definitions(folder).repeats() if config.eval.envs else {}
        began_at = folder.identity().created_at - _inherited_s(folder, ledger)
        self.planner = Planner(config, ledger, sizes, lambda: time.time() - began_at, repeats)

    def advance(
        self, events: Events, payloads: list[Finished], announced: int, changes: tuple[Change, ...]
    ) -> Plan:
        """`announced` is the trainer's newest version, and `changes` all that `paceline set` has made."""
        self._write(payloads)
        events.published = self._new_results(self.planner.version, announced)
        if events.published and not self._config_is_recorded:
            self._config_is_recorded = record.record_if_trained(self._folder)
        if changes != self._changes:
            self._changes = changes
            self.planner.reconfigure(with_changes(self._config, changes))
        plan = self.planner.advance(events)
        plan.changes = len(changes)
        journal.append(self._folder.metrics, plan.steps)
        journal.append(self._folder.evals, plan.evals)
        return plan

    def _write(self, payloads: list[Finished]) -> None:
        contents = {}
        for each in payloads:
            contents[self._folder.group(each.group_id)] = each.record
            if each.arrays:
                contents[self._folder.group_arrays(each.group_id)] = msgspec.msgpack.encode(each.arrays)
        files.write_all_atomically(contents)

    def _new_results(self, recorded: int, announced: int) -> dict[int, StepResult]:
        """Never asks for a version that may not exist yet, since NFS would cache the failed lookup."""
        if recorded >= self._ledger.sealed_steps():
            return {}
        # The listing is for a trainer that ended before its announcement was sent.
        newest = max(announced, newest_version(self._folder))
        return {step: read_manifest(self._folder, step).result for step in range(recorded + 1, newest + 1)}


def _inherited_s(folder: RunFolder, ledger: Ledger) -> float:
    """A branch's clock goes on from its parent's at the step that it began from."""
    step = parent.step if (parent := parent_of(folder)) else 0
    line = ledger.step_line(step) or ledger.step_line(step - 1)
    return line.elapsed_s if line else 0.0
