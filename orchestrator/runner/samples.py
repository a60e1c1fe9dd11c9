"""Builds the trainer's samples from a group's episodes."""

from collections import defaultdict

import numpy as np

from paceline._core.arrays import TokenArray, count, pack_floats, pack_ints
from paceline._core.records import EpisodeRecord, GroupRecord, Turn, prompt_ids
from paceline._core.wire import Sample


def samples_of(record: GroupRecord) -> list[Sample]:
    return [sample for episode in record.episodes for sample in _branches(episode)]


def _branches(episode: EpisodeRecord) -> list[Sample]:
    """One sample for each branch of the history. A turn that branches share takes loss in only one."""
    if episode.advantage is None:
        return []
    turns, samples = episode.turns, []
    unused_turns = {index for index, turn in enumerate(turns) if turn.trained}
    episode_tokens = sum(count(turns[index].token_ids) for index in unused_turns)
    while unused_turns:
        last = max(unused_turns)
        token_ids = prompt_ids(turns, last) + turns[last].token_ids
        positions, temperatures, logprobs = b"", b"", b""
        end = count(token_ids)
        index: int | None = last
        while index is not None:
            turn = turns[index]
            start = end - count(turn.token_ids)
            if index in unused_turns:
                unused_turns.remove(index)
                positions += pack_ints(np.arange(start, end))
                temperatures += pack_floats([turn.temperature]) * (end - start)
                logprobs += turn.logprobs
            end = start - count(turn.new_prompt_ids)
            index = turn.parent
        samples.append(
            Sample(
                token_ids=token_ids,
                loss_positions=positions,
                logprobs=logprobs,
                temperatures=temperatures,
                advantage=episode.advantage,
                episode_tokens=episode_tokens,
                arrays=_arrays_through(turns, last),
            )
        )
    return samples


def _arrays_through(turns: list[Turn], last: int) -> dict[str, TokenArray]:
    """By name, the arrays of a turn and its ancestors, laid end to end."""
    pieces = defaultdict(list)
    index: int | None = last
    while index is not None:
        for name, array in turns[index].arrays.items():
            pieces[name].append(array.values)
        index = turns[index].parent
    return {name: TokenArray.of(np.concatenate(values[::-1])) for name, values in pieces.items()}
