"""What `paceline set` has changed. Roles read it as they run, and it outlasts a restart."""

import time
from typing import Any

import msgspec
from msgspec.structs import replace

from paceline.config.schema import Config
from paceline.role import Fatal
from paceline.runfolder.files import exclusive_lock, write_atomically
from paceline.runfolder.layout import RunFolder

LIVE_KEYS = ("inference.workers", "inference.urls")


class Change(msgspec.Struct, kw_only=True):
    key: str
    value: Any
    configured: Any
    """The config's own value at the time. Once that is edited, the change no longer counts."""
    at: float


def live_config(config: Config) -> Config:
    live = config
    for change in _changes(RunFolder(config.run.dir)):
        if change.key in LIVE_KEYS and value_of(config, change.key) == change.configured:
            live = with_value(live, change.key, change.value)
    return live


def record_change(folder: RunFolder, config: Config, key: str, value: Any) -> None:
    change = Change(key=key, value=value, configured=value_of(config, key), at=time.time())
    with exclusive_lock(folder.lock("settings"), patience_s=30):
        write_atomically(
            folder.settings, msgspec.json.format(msgspec.json.encode([*_changes(folder), change]))
        )


def value_of(config: Config, key: str) -> Any:
    table, name = key.split(".")
    return getattr(getattr(config, table), name)


def with_value(config: Config, key: str, value: Any) -> Config:
    table, name = key.split(".")
    return replace(config, **{table: replace(getattr(config, table), **{name: value})})


def _changes(folder: RunFolder) -> list[Change]:
    try:
        return msgspec.json.decode(folder.settings.read_bytes(), type=list[Change])
    except FileNotFoundError:
        return []
    except msgspec.DecodeError as error:
        raise Fatal(f"{folder.settings} is damaged; delete it to go by the config alone: {error}") from None
