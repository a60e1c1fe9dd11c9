"""`paceline set`: changes a live run's setting, and returns once that has taken effect."""

import contextlib
import time

import msgspec

from orchestrator.cli.machine import machine_problems
from orchestrator.status import ENDED, Status, current_status
from paceline.config import rules
from paceline.config.resolved import from_toml
from paceline.config.schema import Config
from paceline.config.sources import parse_key, read_assignment
from paceline.config.tree import ConfigError, dotted, suggestion
from paceline.gpus import GpuPlan, visible_gpus
from paceline.role import Fatal
from paceline.runfolder.files import is_locked
from paceline.runfolder.layout import RunFolder
from paceline.runfolder.registry import registered
from paceline.runfolder.settings import LIVE_KEYS, live_config, record_change, value_of, with_value

_POLL_S = 0.1


class _Failed(Exception):
    pass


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
    _check_room(before, after)
    for index in range(after.inference.workers):
        folder.start_fault(f"worker-{index}").unlink(missing_ok=True)
    record_change(folder, configured, key, given.plain())
    pending = _pending_workers if key == "inference.workers" else _pending_urls
    deadline = time.monotonic() + after.orchestrator.stall_s
    try:
        while waiting_for := pending(folder, _live_status(folder), before, after):
            if time.monotonic() > deadline:
                raise Fatal(f"the change is recorded, but still waits for {waiting_for}")
            time.sleep(_POLL_S)
    except _Failed as error:
        record_change(folder, configured, key, value_of(before, key))
        raise Fatal(f"{key} is as it was, since {error}") from None


def _check_room(before: Config, after: Config) -> None:
    old, new = (GpuPlan(each, visible_gpus(), with_trainer=True) for each in (before, after))
    is_growing = after.inference.engine == "vllm" and after.inference.workers > before.inference.workers
    if is_growing and any(
        old.memory_share(index) != new.memory_share(index) for index in range(before.inference.workers)
    ):
        raise ConfigError("inference.workers: no GPU is free, and the running workers keep their memory")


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


def _live_status(folder: RunFolder) -> Status:
    status = current_status(folder)
    if status.state in ENDED:
        raise Fatal(f"the change is recorded, but the run has ended: {status.error or status.state}")
    return status


def _pending_urls(folder: RunFolder, status: Status, before: Config, after: Config) -> str | None:
    old, new = ({url.rstrip("/") for url in each.inference.urls} for each in (before, after))
    for url in sorted(new - old):
        if url in status.worker_faults:
            raise _Failed(status.worker_faults[url])
        if url not in status.workers:
            return f"{url} to join"
    leaving = (old - new) & {*status.workers, *status.worker_faults}
    return f"{min(leaving)} to leave" if leaving else None


def _pending_workers(folder: RunFolder, status: Status, before: Config, after: Config) -> str | None:
    urls, wanted = {entry.index: entry.url for entry in registered(folder, "worker")}, after.inference.workers
    for index in range(wanted):
        with contextlib.suppress(FileNotFoundError):
            raise _Failed(f"worker {index} cannot start: {folder.start_fault(f'worker-{index}').read_text()}")
        if urls.get(index) not in status.workers:
            return f"worker {index} to start"
    leaving = [index for index in range(wanted, before.inference.workers) if index in urls]
    return f"worker {leaving[0]} to stop" if leaving else None
