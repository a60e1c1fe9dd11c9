"""`paceline status`: prints a run's state, kept steps, workers, recent faults and processes."""

import json
import time

import msgspec

from orchestrator.results.kept import best_step, steps_on_disk
from orchestrator.results.status import current_status
from paceline._core.config.tree import ConfigError
from paceline._core.errors import FatalError
from paceline._core.runfolder.faults import recorded_faults
from paceline._core.runfolder.kept_steps import Reason, marked_steps
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.parent import evaluated_in, parent_of
from paceline._core.runfolder.registry import registered

_RECENT_FAULTS = 10


def print_status(folder: RunFolder, as_json: bool) -> None:
    status = current_status(folder)
    processes = [{"role": each.role, "pid": each.pid, "host": each.host} for each in registered(folder)]
    faults = recorded_faults(folder)[-_RECENT_FAULTS:]
    parent, on_disk = parent_of(folder), steps_on_disk(folder)
    kept = {step: reasons for step, reasons in marked_steps(folder).items() if step in on_disk}
    if as_json:
        fields = msgspec.structs.asdict(status)
        fields |= {"parent": msgspec.to_builtins(parent), "kept": list(kept), "steps_on_disk": on_disk}
        print(json.dumps(fields | {"processes": processes, "faults": msgspec.to_builtins(faults)}))
        return
    print(f"{status.state}, after step {status.step}")
    for relation, origin in (("a branch of", parent), ("the scores of", evaluated_in(folder))):
        if origin:
            print(relation, origin)
    if kept:
        print("kept steps:", _describe_kept(folder, kept))
    if others := [step for step in on_disk if step and step not in kept]:
        print("also on disk for now:" if kept else "steps on disk:", ", ".join(map(str, others)))
    for title, text in (("waiting for", status.waiting_for), ("error:", status.error), ("url:", status.url)):
        if text:
            print(title, text)
    for url, version in status.workers.items():
        print(f"{url} serves version {version}")
    for url, reason in status.worker_faults.items():
        print(f"{url} is out of service: {reason}")
    for env, episodes in status.timeouts.items():
        print(f"{episodes} episodes of {env} ran out of time")
    for fault in faults:
        print(f"{time.ctime(fault.at)}: replaced the {fault.role}: {fault.cause}")
    for process in processes:
        print("{role:<13} pid {pid} on {host}".format(**process))


def _describe_kept(folder: RunFolder, kept: dict[int, list[Reason]]) -> str:
    try:
        best = best_step(folder)
    except (ConfigError, FatalError):
        best = None
    return ", ".join(f"{step} (best)" if step == best else str(step) for step in kept)
