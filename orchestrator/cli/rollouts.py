"""`paceline rollouts`: the ledger's groups joined with their episodes."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from msgspec.structs import asdict

from orchestrator.cli.arguments import AsJson, RunDir
from orchestrator.cli.columns import in_one_line, printable
from orchestrator.cli.control import existing_run
from orchestrator.cli.episode_text import message_lines, outcome_lines, reply_lines, tools_line
from orchestrator.cli.group_filter import GroupFilter, read_steps
from orchestrator.cli.recorded_messages import MessageFiller, last_conversation, new_messages, prompt_of
from orchestrator.cli.sft_rows import write_dataset
from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.payloads import read_record
from orchestrator.results.ledger.reading import all_groups
from paceline._core.arrays import floats, ints
from paceline._core.config.tree import ConfigError, hint
from paceline._core.errors import FatalError
from paceline._core.records import EpisodeRecord, GroupRecord, Turn, prompt_ids
from paceline._core.runfolder.layout import RunFolder
from paceline._core.task import Split

_ALL = GroupFilter()


def rollouts(
    run_dir: RunDir,
    as_json: AsJson = False,
    as_text: Annotated[bool, typer.Option("--text", help="Print each episode's messages.")] = False,
    env: Annotated[str | None, typer.Option(metavar="NAME", help="Only this env.")] = None,
    step: Annotated[str | None, typer.Option(metavar="N[-M]", help="Only this step, or these.")] = None,
    task: Annotated[str | None, typer.Option(metavar="ID", help="Only this task.")] = None,
    split: Annotated[Split | None, typer.Option(help="Only this split.")] = None,
    dataset: Annotated[
        Path | None, typer.Option(metavar="OUT.jsonl", help="Write each task's best episode, for SFT.")
    ] = None,
    min_reward: Annotated[float | None, typer.Option(help="With --dataset: the lowest reward.")] = None,
    per_task: Annotated[
        int | None, typer.Option(min=0, help="With --dataset: the most episodes of a task. 0 is all.")
    ] = None,
) -> None:
    """List a run's groups, one per line, live or afterwards."""
    if sum([as_json, as_text, dataset is not None]) > 1:
        raise ConfigError("give only one of --json, --text and --dataset")
    if dataset is None and (min_reward is not None or per_task is not None):
        raise ConfigError("--min-reward and --per-task go with --dataset")
    wanted = GroupFilter(env, None if step is None else read_steps(step), task, split)
    folder = existing_run(run_dir)
    if dataset is None:
        print_rollouts(folder, as_json, as_text, wanted)
    else:
        print(write_dataset(folder, wanted, dataset, min_reward, 1 if per_task is None else per_task))


def print_rollouts(
    folder: RunFolder, as_json: bool, as_text: bool = False, wanted: GroupFilter = _ALL
) -> None:
    """A damaged file costs only its own group, and is reported at the end."""
    faults, filler = [], MessageFiller(folder)
    for group in _matching(folder, wanted):
        if not (as_json or as_text):
            print(_one_line(group))
            continue
        try:
            record = read_record(folder, group.id) if group.has_record else GroupRecord()
        except FatalError as error:
            faults.append(str(error))
            record = GroupRecord()
        filler.fill(record)
        if as_text:
            print(*_text_lines(group, record), sep="\n")
        else:
            sys.stdout.buffer.writelines(_json_pieces(group, record))
    sys.stdout.flush()
    if filler.lacked_tokenizer:
        print("note: some prompts are on record only as ids, and the tokenizer is not here", file=sys.stderr)
    if faults:
        raise FatalError("\n".join(faults))


def _matching(folder: RunFolder, wanted: GroupFilter) -> Iterator[Group]:
    """Says so if there is none. That is no error, since a live run may yet get there."""
    envs: dict[str, None] = {}
    has_match = False
    for group in all_groups(folder):
        envs[group.env] = None
        if wanted.admits(group):
            has_match = True
            yield group
    if wanted != _ALL and not has_match:
        ending = hint(wanted.env, envs, "its envs are") if wanted.env and wanted.env not in envs else ""
        print(printable(f"note: no group of {folder.path} matches{ending}"), file=sys.stderr)


def _text_lines(group: Group, record: GroupRecord) -> Iterator[str]:
    yield f"=== group {_one_line(group).strip()}"
    for number, episode in enumerate(record.episodes, 1):
        yield f"\n--- episode {number} of {len(record.episodes)}"
        for message in () if episode.turns else record.prompt or ():
            yield from message_lines(message)
        for index, turn in enumerate(episode.turns):
            if index and not turn.outside and turn.parent != index - 1:
                yield "(a new chat)" if turn.parent is None else f"(going on from turn {turn.parent + 1})"
            if turn.tools:
                yield tools_line(turn.tools)
            for message in new_messages(turn):
                yield from message_lines(message)
            yield from reply_lines(index + 1, turn)
        yield from outcome_lines(episode, record.answer)
    yield ""


def _json_pieces(group: Group, record: GroupRecord) -> Iterator[bytes]:
    """Streams a group's line, a turn at a time. Turns repeat their history, so it may be huge."""
    yield _with_open_array(_group(group, record), "episodes")
    for place, episode in enumerate(record.episodes):
        yield (b"," if place else b"") + _with_open_array(_episode(episode), "turns")
        for index, turn in enumerate(episode.turns):
            yield b"," if index else b""
            yield msgspec.json.encode(_turn(turn, prompt_ids(episode.turns, index)))
        yield b"]}"
    yield b"]}\n"


def _with_open_array(fields: dict[str, Any], name: str) -> bytes:
    """A JSON object up to the first item of its last field, the array `name`."""
    others = {key: value for key, value in fields.items() if key != name}
    return msgspec.json.encode(others | {name: []}).removesuffix(b"]}")


def _one_line(group: Group) -> str:
    rewards = group.summary.rewards if group.summary else []
    shown = " ".join("failed" if reward is None else f"{reward:.3g}" for reward in rewards)
    fate = group.status + (f" ({group.reason})" if group.reason else "")
    step = "-" if group.step is None else group.step
    task = group.task_id or "-"
    return in_one_line(f"{group.id:>6}  {group.split:<5}  {group.env}  {task}  step {step}  {fate}  {shown}")


def _group(group: Group, record: GroupRecord) -> dict[str, Any]:
    names = ("id", "env", "task_id", "split", "status", "step", "reason")
    return {name: getattr(group, name) for name in names} | {
        "path": record.path if group.has_record else None,
        "metadata": record.metadata,
        "metrics": record.metrics,
        "objective": record.objective,
        "prompt": prompt_of(record),
        "answer": record.answer,
    }


def _episode(episode: EpisodeRecord) -> dict[str, Any]:
    return asdict(episode) | {"messages": last_conversation(episode.turns)}


def _turn(turn: Turn, prompt: bytes) -> dict[str, Any]:
    expanded = {
        "prompt_ids": ints(prompt).tolist(),
        "token_ids": ints(turn.token_ids).tolist(),
        "logprobs": floats(turn.logprobs).tolist(),
        "versions": ints(turn.versions).tolist(),
        "teacher_logprobs": floats(turn.teacher_logprobs).tolist(),
        "messages": new_messages(turn),
        "turn_s": turn.model_s + turn.env_s,
    }
    left_out = ("new_prompt_ids", "arrays")
    return {name: value for name, value in asdict(turn).items() if name not in left_out} | expanded
