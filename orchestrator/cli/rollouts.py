"""`paceline rollouts`: the ledger's groups joined with their episodes."""

import sys
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import asdict

from orchestrator.cli.arguments import AsJson, RunDir
from orchestrator.cli.control import existing_run
from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.payloads import read_record
from orchestrator.results.ledger.reading import all_groups
from paceline._core.arrays import floats, ints
from paceline._core.errors import FatalError
from paceline._core.records import EpisodeRecord, GroupRecord, Turn, prompt_ids
from paceline._core.runfolder.layout import RunFolder


def rollouts(run_dir: RunDir, as_json: AsJson = False) -> None:
    """List a run's groups, one per line, live or afterwards."""
    print_rollouts(existing_run(run_dir), as_json)


def print_rollouts(folder: RunFolder, as_json: bool) -> None:
    """Prints one line per group. A damaged file costs only its own group, and is reported at the end."""
    faults = []
    for group in all_groups(folder):
        if not as_json:
            print(_one_line(group))
            continue
        try:
            record = read_record(folder, group.id) if group.has_record else GroupRecord()
        except FatalError as error:
            faults.append(str(error))
            record = GroupRecord()
        sys.stdout.buffer.writelines(_json_pieces(_expanded(group, record)))
        sys.stdout.buffer.write(b"\n")
    sys.stdout.flush()
    if faults:
        raise FatalError("\n".join(faults))


def _json_pieces(fields: dict[str, Any]) -> Iterator[bytes]:
    """Streams a JSON object, with iterators as arrays. Turns repeat their history, so it may be huge."""
    for index, (name, value) in enumerate(fields.items()):
        yield (b"," if index else b"{") + msgspec.json.encode(name) + b":"
        if isinstance(value, Iterator):
            yield b"["
            for place, item in enumerate(value):
                yield b"," if place else b""
                yield from _json_pieces(item)
            yield b"]"
        else:
            yield msgspec.json.encode(value)
    yield b"}"


def _one_line(group: Group) -> str:
    rewards = group.summary.rewards if group.summary else []
    shown = " ".join("failed" if reward is None else f"{reward:.3g}" for reward in rewards)
    fate = group.status + (f" ({group.reason})" if group.reason else "")
    step = "-" if group.step is None else group.step
    task = group.task_id or "-"
    return f"{group.id:>6}  {group.split:<5}  {group.env}  {task}  step {step}  {fate}  {shown}"


def _expanded(group: Group, record: GroupRecord) -> dict[str, Any]:
    names = ("id", "env", "task_id", "split", "status", "step", "reason")
    return {name: getattr(group, name) for name in names} | {
        "path": record.path if group.has_record else None,
        "metadata": record.metadata,
        "metrics": record.metrics,
        "episodes": map(_episode, record.episodes),
    }


def _episode(episode: EpisodeRecord) -> dict[str, Any]:
    turns = (_turn(turn, prompt_ids(episode.turns, index)) for index, turn in enumerate(episode.turns))
    return asdict(episode) | {"turns": turns}


def _turn(turn: Turn, prompt: bytes) -> dict[str, Any]:
    expanded = {
        "prompt_ids": ints(prompt).tolist(),
        "token_ids": ints(turn.token_ids).tolist(),
        "logprobs": floats(turn.logprobs).tolist(),
        "versions": ints(turn.versions).tolist(),
        "turn_s": turn.model_s + turn.env_s,
    }
    left_out = ("new_prompt_ids", "arrays")
    return {name: value for name, value in asdict(turn).items() if name not in left_out} | expanded
