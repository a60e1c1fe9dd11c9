"""Refuses to go on training with another model or other tasks than the run began with."""

import hashlib
import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from paceline._core.adapter_folder import ADAPTER_CONFIG, is_adapter
from paceline._core.config.schema import Config, LoraConfig
from paceline._core.errors import FatalError
from paceline._core.hub import cached_base, cached_files
from paceline._core.model_description import quantization_of
from paceline._core.runfolder.files import write_atomically
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import is_there
from paceline._core.runfolder.settings import recorded_config
from paceline._core.runfolder.versions import newest_version, newest_whole_folder
from paceline._core.task import Task
from paceline._core.tokenizer_files import vocabulary_file

log = logging.getLogger(__name__)

_SAMPLES_PER_FILE, _SAMPLE_BYTES = 16, 1 << 16
_READING_S = 2.0
"""Tasks may be made lazily and slowly, so only as many are compared as can be read in this time."""
_DIGEST_BYTES = 4
_UNREADABLE = bytes(_DIGEST_BYTES)


class TaskDigests(msgspec.Struct):
    """What is recorded of a training env's tasks."""

    count: int
    digests: bytes
    """One for each task, in the order of `_scattered_indices`."""
    launch: str = ""

    @classmethod
    def of(cls, tasks: Sequence[Task]) -> "TaskDigests":
        return cls(len(tasks), b"".join(digest for _, digest in _digests(tasks)))

    def each(self) -> Iterator[bytes]:
        return (self.digests[at : at + _DIGEST_BYTES] for at in range(0, len(self.digests), _DIGEST_BYTES))

    def difference_of(self, other: "TaskDigests") -> str | None:
        """Like `task_difference`, for where the tasks themselves are not at hand."""
        if self.count != other.count:
            return f"it had {self.count} tasks, and now has {other.count}"
        for index, was, now in zip(_scattered_indices(self.count), self.each(), other.each(), strict=False):
            if was != now and _UNREADABLE not in (was, now):
                return f"task number {index + 1} is not the same as before"
        return None


def check_model(folder: RunFolder, config: Config) -> None:
    """Raises if the model's files, or the LoRA settings, differ from those that the run began with."""
    own, source = _model_folders(config)
    record = folder.fingerprints / "model.json"
    # An eval reuses the base model's scores. It may have the text files alone, and leave the rest to workers.
    evaluates_it = config.samples_for_itself and source and any(source.glob("*.safetensors"))
    if not (source and (config.train.envs or (evaluates_it and not newest_version(folder)))):
        return
    now = _model_digests(own, source)
    if not (_has_begun(folder) and is_there(record)):
        write_atomically(record, msgspec.json.encode(now))
    if changed := _changed_files(record, now):
        raise FatalError(
            f"{folder.path} began with another model: {changed[0]} of {config.model.name} has changed. "
            "Put it back, or set run.dir to a new folder."
        )
    if not newest_version(folder):
        return
    warn_of_misread_model(newest_whole_folder(folder))
    if recorded := recorded_config(folder):
        before, after = _describe_lora(recorded.trainer.lora), _describe_lora(config.trainer.lora)
        if before != after:
            raise FatalError(
                f"{folder.path} holds a run with trainer.lora {before}, but the config has it {after}. "
                "Set run.dir to a new folder."
            )


def check_branch(parent: RunFolder, step: int, config: Config) -> None:
    """Raises if this config cannot go on with the weights and the optimizer of the parent's step."""
    if (model := parent.identity().model) != config.model.name:
        raise FatalError(f"that run has model.name = {model!r}, but the config says {config.model.name!r}")
    own, source = _model_folders(config)
    record = parent.fingerprints / "model.json"
    if source and is_there(record) and (changed := _changed_files(record, _model_digests(own, source))):
        raise FatalError(f"that run began with another model: {changed[0]} of {model} has changed")
    if step and (recorded := recorded_config(parent)):
        before, after = _describe_lora(recorded.trainer.lora), _describe_lora(config.trainer.lora)
        if before != after:
            raise FatalError(f"that run has trainer.lora {before}, but the config has it {after}")


def _model_folders(config: Config) -> tuple[Path | None, Path | None]:
    """The model's own folder, and the one with its weights. They differ for an adapter."""
    own = cached_files(config.model.name)
    return own, cached_base(own) if own and is_adapter(own) else own


def _model_digests(own: Path | None, source: Path) -> dict[str, str]:
    digests = _sampled_digests(source)
    if own and own != source:
        return {f"the base model's {name}": each for name, each in digests.items()} | _sampled_digests(own)
    return digests


def _changed_files(record: Path, now: dict[str, str]) -> list[str]:
    was = msgspec.json.decode(record.read_bytes(), type=dict[str, str])
    return sorted(name for name in was | now if was.get(name) != now.get(name))


def warn_of_misread_model(version: Path) -> None:
    """Warns if a version names a quantization. Only the first release, which misread those, wrote one."""
    method = quantization_of(version).get("quant_method")
    if method in ("fp8", "fbgemm_fp8", "compressed-tensors"):
        log.warning(
            "An earlier Paceline began this run, and read the %s checkpoint without its scales. "
            "The run's weights are wrong; start again in a new run.dir.",
            method,
        )


def check_tasks(folder: RunFolder, env: str, tasks: Sequence[Task], launch: str) -> None:
    """Raises if an env's tasks have changed, since a run's position in its data is only a count.

    `launch` names the running command. If that already passed this check, edited tasks only give a warning.
    """
    if not (was := recorded_tasks(folder, env)):
        record_tasks(folder, env, TaskDigests.of(tasks), launch)
    elif difference := task_difference(was, tasks):
        finding = f"the tasks of train.envs.{env} have changed since {folder.path} began: {difference}."
        if was.launch != launch or was.count != len(tasks):
            raise FatalError(f"{finding} Put them back, or rename the env to train on them from their start.")
        log.warning("%s The run goes on, but will not resume with these tasks.", finding)
    elif was.launch != launch:
        record_tasks(folder, env, was, launch)


def recorded_tasks(folder: RunFolder, env: str, is_settled: bool = False) -> TaskDigests | None:
    """None until a group is played, as the tasks may change till then, unless the caller has settled them."""
    record = _tasks_file(folder, env)
    if (is_settled or _has_begun(folder)) and is_there(record):
        return msgspec.msgpack.decode(record.read_bytes(), type=TaskDigests)
    return None


def record_tasks(folder: RunFolder, env: str, tasks: TaskDigests, launch: str) -> None:
    write_atomically(
        _tasks_file(folder, env), msgspec.msgpack.encode(msgspec.structs.replace(tasks, launch=launch))
    )


def _tasks_file(folder: RunFolder, env: str) -> Path:
    return folder.fingerprints / f"tasks-{quote(env, safe='')}.msgpack"


def task_difference(was: TaskDigests, tasks: Sequence[Task]) -> str | None:
    if was.count != len(tasks):
        return f"it had {was.count} tasks, and now has {len(tasks)}"
    for before, (index, now) in zip(was.each(), _digests(tasks), strict=False):
        if before != now and _UNREADABLE not in (before, now) and before != _earlier_digest(tasks[index]):
            return f"task {tasks[index].id!r}, number {index + 1}, is not the same as before"
    return None


def _has_begun(folder: RunFolder) -> bool:
    return is_there(folder.groups)


def _describe_lora(lora: LoraConfig | None) -> str:
    if lora is None:
        return "unset"
    return f"at rank {lora.rank}, alpha {lora.alpha or 'unset'} and targets {sorted(lora.targets)}"


def _sampled_digests(model: Path) -> dict[str, str]:
    patterns = ("*.safetensors", vocabulary_file(model).name, ADAPTER_CONFIG)
    return {path.name: _sampled_digest(path) for pattern in patterns for path in model.glob(pattern)}


def _sampled_digest(path: Path) -> str:
    """A digest of a few slices of the file. Training changes them all, and a full read takes minutes."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return f"{size}-{digest.hexdigest()[:32]}"


def _digests(tasks: Sequence[Task]) -> Iterator[tuple[int, bytes]]:
    deadline = time.monotonic() + _READING_S
    for index in _scattered_indices(len(tasks)):
        try:
            yield index, _digest(tasks[index])
        except Exception:  # a bad task fails its own group, when its turn comes
            yield index, _UNREADABLE
        if time.monotonic() > deadline:
            return


def _digest(task: Task) -> bytes:
    content = _canonical([str(task.id), task.prompt, task.answer, task.info]).encode(errors="replace")
    return hashlib.blake2b(content, digest_size=_DIGEST_BYTES).digest()


def _earlier_digest(task: Task) -> bytes:
    """The digest that an earlier release gave a built-in env's task from the same data."""
    fields = {"id": task.id, "prompt": task.prompt, "answer": task.answer, "info": task.info}
    return _digest(Task(**fields | getattr(task, "_paceline_earlier", {})))


def _canonical(value: Any) -> str:
    """Text for a value that is the same in every process. An object that is not plain data gives its type."""
    if isinstance(value, str):
        return f"{len(value)}:{value}"
    if isinstance(value, dict):
        return _canonical({_canonical(pair) for pair in value.items()})
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(map(_canonical, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_canonical, value))}]"
    return repr(value) if isinstance(value, int | float | bytes | None) else type(value).__name__


def _scattered_indices(count: int) -> Iterator[int]:
    """Every index once, in an order whose first few are spread over the whole range."""
    stride = next(each for each in itertools.count(count * 618 // 1000) if math.gcd(each, count) == 1)
    return (turn * stride % count for turn in range(count))
