"""A run's results as flat dicts. Each value is a number, a string, a bool or None, and names nest by dots."""

from collections.abc import Iterator
from typing import Any

import msgspec

from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.journal import JournalReader
from orchestrator.results.ledger.lines import EvalLine, StepLine
from orchestrator.results.ledger.payloads import read_record
from paceline._core.arrays import count
from paceline._core.records import EpisodeRecord, Turn
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.parent import base_step

Record = dict[str, Any]


def step_records(folder: RunFolder) -> list[Record]:
    lines = JournalReader(folder.metrics, StepLine).new_lines()
    return [{"step": line.step} | _flat(line) for line in lines]


def eval_records(folder: RunFolder) -> list[Record]:
    records, base = [], base_step(folder)
    for line in JournalReader(folder.evals, EvalLine).new_lines():
        record = {"step": base + line.version} | _flat(line)
        del record["ci95"]
        record["ci95.low"], record["ci95.high"] = line.ci95 or (None, None)
        records.append(record)
    return records


def episode_records(folder: RunFolder, group: Group) -> Iterator[Record]:
    record = read_record(folder, group.id)
    shared = {name: getattr(group, name) for name in ("step", "split", "env", "task_id", "status", "reason")}
    for index, episode in enumerate(record.episodes):
        place = {"group": group.id, "episode": index, "answer": _scalar(record.answer)}
        yield shared | place | _flat(_fields_of(episode))


def _fields_of(episode: EpisodeRecord) -> Record:
    played = [turn for turn in episode.turns if turn.hook == "play"]
    plain = (
        "reward",
        "advantage",
        "stop",
        "error",
        "error_place",
        "note",
        "explanation",
        "metrics",
        "timing",
    )
    return {name: getattr(episode, name) for name in plain} | {
        "roles": episode.role_rewards,
        "turns": len(played),
        "reply_tokens": sum(map(_reply_tokens, played)),
        "reply": played[-1].reply.content if played else None,
    }


def _reply_tokens(turn: Turn) -> int:
    return turn.outside.completion_tokens if turn.outside else count(turn.token_ids)


def _flat(table: Any) -> Record:
    return dict(_leaves(msgspec.to_builtins(table), ""))


def _leaves(table: Record, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        elif not (value is None and name in ("timing", "wall")):  # other rows have their fields instead
            yield f"{prefix}{name}", _scalar(value)


def _scalar(value: Any) -> Any:
    """A list or a table becomes JSON."""
    return msgspec.json.encode(value).decode() if isinstance(value, list | tuple | dict) else value
