"""Builds the trainer's samples from a group's episodes."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from paceline._core.arrays import (
    ADVANTAGES,
    SUPERVISED,
    TEACHER_LOGPROBS,
    TEACHER_WEIGHTS,
    TokenArray,
    count,
    pack_floats,
    pack_ints,
)
from paceline._core.records import EpisodeRecord, GroupRecord, Turn, prompt_ids
from paceline._core.wire import Sample

Branch = tuple[bytes, dict[int, range]]
"""A sequence's token ids, and by the index of each turn that takes loss in it, where its tokens are."""


def samples_of(record: GroupRecord) -> list[Sample]:
    trained = [episode for episode in record.episodes if episode.advantage is not None]
    return [_sample(record, episode, *branch) for episode in trained for branch in branches(episode.turns)]


def branches(turns: list[Turn]) -> Iterator[Branch]:
    """One sequence for each branch of the history. A turn that branches share takes loss in only one."""
    unused_turns = {index for index, turn in enumerate(turns) if turn.trained}
    while unused_turns:
        last = max(unused_turns)
        token_ids = prompt_ids(turns, last) + turns[last].token_ids
        places, end = {}, count(token_ids)
        index: int | None = last
        while index is not None:
            turn = turns[index]
            start = end - count(turn.token_ids)
            if index in unused_turns:
                unused_turns.remove(index)
                places[index] = range(start, end)
            end = start - count(turn.new_prompt_ids)
            index = turn.parent
        yield token_ids, places


def _sample(
    record: GroupRecord, episode: EpisodeRecord, token_ids: bytes, places: dict[int, range]
) -> Sample:
    turns = [episode.turns[index] for index in places]
    loss_arrays = {}
    if turns[0].advantage is not None:
        loss_arrays[ADVANTAGES] = b"".join(_per_token(turn.advantage or 0.0, turn) for turn in turns)
    if record.objective == "sft":
        loss_arrays[SUPERVISED] = b"".join(_per_token(1.0, turn) for turn in turns)
    if record.teacher_weight:
        weights = [pack_floats([record.teacher_weight]) * count(turn.teacher_logprobs) for turn in turns]
        loss_arrays[TEACHER_WEIGHTS] = b"".join(map(_filled_up, weights, turns))
        loss_arrays[TEACHER_LOGPROBS] = b"".join(_filled_up(turn.teacher_logprobs, turn) for turn in turns)
    return Sample(
        token_ids=token_ids,
        loss_positions=b"".join(pack_ints(np.arange(each.start, each.stop)) for each in places.values()),
        logprobs=b"".join(_filled_up(turn.logprobs, turn) for turn in turns),
        temperatures=b"".join(_per_token(turn.temperature, turn) for turn in turns),
        advantage=episode.advantage or 0.0,
        episode_tokens=sum(count(turn.token_ids) for turn in episode.turns if turn.trained),
        arrays=_arrays_through(episode.turns, max(places)),
        loss_arrays=loss_arrays,
    )


def _per_token(value: float, turn: Turn) -> bytes:
    return pack_floats([value]) * count(turn.token_ids)


def _filled_up(packed: bytes, turn: Turn) -> bytes:
    """With zeros, to one float for each of the turn's tokens."""
    return packed.ljust(len(turn.token_ids), b"\0")


def _arrays_through(turns: list[Turn], last: int) -> dict[str, TokenArray]:
    """By name, the arrays of a turn and its ancestors, laid end to end."""
    pieces = defaultdict(list)
    index: int | None = last
    while index is not None:
        for name, array in turns[index].arrays.items():
            pieces[name].append(array.values)
        index = turns[index].parent
    return {name: TokenArray.of(np.concatenate(values[::-1])) for name, values in pieces.items()}
