"""`paceline set`: changes a live run's setting, and returns once that has taken effect."""

import time

import msgspec

from orchestrator.cli.machine import machine_problems
from orchestrator.status import ENDED, Status, current_status
from paceline.config import rules
from paceline.config.resolved import from_toml
from paceline.config.schema import Config
from paceline.config.sources import parse_key, read_assignment
from paceline.config.tree import ConfigError, dotted, suggestion
from paceline.role import Fatal
from paceline.runfolder.files import is_locked
from paceline.runfolder.layout import RunFolder
from paceline.runfolder.registry import registered
from paceline.runfolder.settings import LIVE_KEYS, live_config, record_change, with_value

_POLL_S = 0.1


def change_setting(folder: RunFolder, assignment: str) -> None:
    node, path = read_assignment(assignment), parse_key(assignment.partition("=")[0]) or ()
    key, given = dotted(path), node.find(path)
    if key not in LIVE_KEYS or given is None:
        hint = suggestion(key, LIVE_KEYS) or f"; these can: {', '.join(LIVE_KEYS)}"
        raise ConfigError(f"{key} cannot be changed in a live run{hint}")
    if not is_locked(folder.lock("orchestrator")):
        raise Fatal(f"{folder.path} is not running; change its config instead")
    if key == "inference.workers" and not is_locked(folder.lock("workers")):
        raise Fatal("this run's roles were started one by one, so start or stop `paceline worker` instead")
    configured = with_value(from_toml(folder.resolved_config.read_bytes()), "run.dir", str(folder.path))
    before = live_config(configured)
    after = _checked(with_value(before, key, given.plain()), key)
    record_change(folder, configured, key, given.plain())
    deadline = time.monotonic() + after.orchestrator.stall_s
    while waiting_for := _pending(folder, before, after):
        if time.monotonic() > deadline:
            raise Fatal(f"the change is recorded, but still waits for {waiting_for}")
        time.sleep(_POLL_S)


def _checked(config: Config, key: str) -> Config:
    try:
        config = msgspec.convert(msgspec.to_builtins(config), Config)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{key}: {str(error).partition(' - at ')[0]}") from None
    found = [
        *rules.problems(config, "serve"),
        *machine_problems(config, {"worker"} if key == "inference.workers" else set()),
    ]
    if found:
        raise ConfigError("\n".join(f"{dotted(where)}: {text}" for where, text in found))
    return config


def _pending(folder: RunFolder, before: Config, after: Config) -> str | None:
    status = current_status(folder)
    if status.state in ENDED:
        raise Fatal(f"the change is recorded, but the run has ended: it is {status.state}")
    old, new = ({url.rstrip("/") for url in each.inference.urls} for each in (before, after))
    for url in sorted(new - old):
        if url in status.worker_faults:
            raise Fatal(
                f"{url} stays listed and is tried again, but is out of service: {status.worker_faults[url]}"
            )
        if url not in status.workers:
            return f"{url} to join"
    if leaving := (old - new) & {*status.workers, *status.worker_faults}:
        return f"{min(leaving)} to leave"
    return _pending_workers(folder, status, before.inference.workers, after.inference.workers)


def _pending_workers(folder: RunFolder, status: Status, before: int, after: int) -> str | None:
    urls = {entry.index: entry.url for entry in registered(folder, "worker")}
    for index in range(before, after):
        if urls.get(index) not in status.workers:
            return f"worker {index} to start"
    return next((f"worker {index} to stop" for index in range(after, before) if index in urls), None)
