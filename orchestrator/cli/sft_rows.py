"""`paceline rollouts --dataset`: a run's best episodes, as rows that the `dataset` env reads for SFT."""

import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from orchestrator.cli.group_filter import GroupFilter
from orchestrator.results.ledger.payloads import read_record
from orchestrator.results.ledger.reading import all_groups
from orchestrator.runner.samples import branches
from paceline._core.config.tree import ConfigError
from paceline._core.errors import FatalError
from paceline._core.records import EpisodeRecord, Turn, conversation
from paceline._core.runfolder.layout import RunFolder
from paceline._core.task import Split


class _Candidate(NamedTuple):
    reward: float
    group_id: int
    episode: int
    split: Split


def write_dataset(
    folder: RunFolder, wanted: GroupFilter, path: Path, min_reward: float | None, per_task: int
) -> str:
    """Returns a summary to print. `per_task` is how many episodes of a task to take at most, or 0 for all."""
    if path.exists():
        raise ConfigError(f"--dataset: {path} exists already; remove it, or choose another name")
    if not path.parent.is_dir():
        raise ConfigError(f"--dataset: there is no folder {path.parent}")
    left_out: Counter[str] = Counter()
    wanted = replace(wanted, split=wanted.split or "train")
    tasks = _candidates(folder, wanted, min_reward, left_out)
    chosen = [
        candidate
        for candidates in tasks
        for candidate in sorted(candidates, key=lambda each: -each.reward)[: per_task or None]
    ]
    reasons = "".join(f"\nLeft out: {count} {reason}." for reason, count in left_out.items())
    if not chosen:
        raise FatalError(
            f"no {wanted.split} episode of {folder.path} qualifies, so nothing was written.{reasons}"
        )
    rows = 0
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".paceline-") as scratch:
        with (unfinished := Path(scratch, "rows")).open("w", encoding="utf-8") as file:
            for each in chosen:
                for row in _rows(read_record(folder, each.group_id).episodes[each.episode], each.split):
                    print(json.dumps(row, ensure_ascii=False), file=file)
                    rows += 1
        unfinished.replace(path)
    rewards = [each.reward for each in chosen]
    return (
        f"Wrote {rows} rows to {path}, from {len(chosen)} episodes of {len(tasks)} tasks, "
        f"with rewards from {min(rewards):g} to {max(rewards):g}.{reasons}"
    )


def _candidates(
    folder: RunFolder, wanted: GroupFilter, min_reward: float | None, left_out: Counter[str]
) -> list[list[_Candidate]]:
    """For each task, the episodes that could be learnt from, the earliest first."""
    by_task = defaultdict(list)
    for group in all_groups(folder):
        if not (wanted.admits(group) and group.has_record):
            continue
        try:
            episodes = read_record(folder, group.id).episodes
        except FatalError:
            left_out["groups whose file is missing or damaged"] += 1
            continue
        for index, episode in enumerate(episodes):
            if flaw := _flaw(episode, group.split, min_reward):
                left_out[f"episodes {flaw}"] += 1
            else:
                candidate = _Candidate(episode.reward or 0.0, group.id, index, group.split)
                by_task[group.env, group.task_id].append(candidate)
    return list(by_task.values())


def _flaw(episode: EpisodeRecord, split: Split, min_reward: float | None) -> str | None:
    if episode.error is not None:
        return "that failed"
    if episode.reward is None:
        return "that have no reward"
    if min_reward is not None and not episode.reward >= min_reward:
        return f"with a reward below {min_reward:g}"
    taught = [turn for turn in episode.turns if _is_taught(turn, split)]
    if episode.stop != "done" or any(turn.reply.finish == "length" for turn in taught):
        return "that were truncated"
    if not taught:
        return "without a reply to train on"
    if not episode.turns[0].messages:
        return "whose messages are not on record: from an outside endpoint, or an earlier release"
    return None


def _is_taught(turn: Turn, split: Split) -> bool:
    """No turn of an eval was trained. A reply with an unreadable call cannot be written as it was said."""
    return (turn.trained if split == "train" else turn.hook == "play") and not turn.reply.malformed


def _rows(episode: EpisodeRecord, split: Split) -> Iterator[dict[str, Any]]:
    """One for each sequence that the trainer would get. A reply that branches share counts in only one."""
    turns = [msgspec.structs.replace(turn, trained=_is_taught(turn, split)) for turn in episode.turns]
    for _, places in reversed(list(branches(turns))):
        messages, tools = conversation(turns, max(places))
        replies = {len(conversation(turns, index)[0]) - 1: turns[index].reply for index in places}
        for place, message in enumerate(messages):
            if message["role"] == "assistant" and place not in replies:
                messages[place] = message | {"weight": 0}
            elif place in replies and replies[place].stop_string and not replies[place].tool_calls:
                message["content"] += replies[place].stop_string  # it was sampled, but is not in the content
        yield {"messages": messages, "tools": tools}
