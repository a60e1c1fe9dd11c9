"""A group's per-token arrays in the run folder: apart from its record, and while a step may need them."""

import contextlib

import msgspec
import numpy as np
import pytest

from orchestrator.daemon.run_store import RunStore
from orchestrator.results.ledger.ledger import Ledger
from paceline._core import wire
from paceline._core.arrays import TokenArray, pack_floats, pack_ints
from paceline._core.errors import FatalError
from paceline._core.records import EpisodeRecord, GroupRecord, Turn, detach_arrays, encode_record
from paceline._core.reply import Reply
from paceline._core.runfolder.files import write_atomically
from paceline._core.runfolder.layout import RunFolder

MARKS = {"mark": TokenArray.of(np.arange(2, dtype=np.uint8))}


def record_with_arrays(**fields):
    tokens = {"new_prompt_ids": pack_ints([1, 2]), "token_ids": pack_ints([3]), "logprobs": pack_floats([0])}
    turn = Turn(**tokens, temperature=1.0, reply=Reply(), trained=True, arrays=MARKS)
    return GroupRecord(episodes=[EpisodeRecord(advantage=1.0, turns=[turn])], **fields)


@contextlib.asynccontextmanager
async def store_with(folder, steps):
    """One group for each of `steps`, where None is one that still waits."""
    with contextlib.closing(Ledger.own(folder.ledger)) as ledger:
        for step in steps:
            group, record = ledger.admit("train", "a", 0, 0, 1, 0), record_with_arrays()
            group.status, group.step, group.place = "batched" if step else "finished", step, 0
            ledger.save(group)
            write_atomically(folder.group_arrays(group.id), msgspec.msgpack.encode(detach_arrays(record)))
            write_atomically(folder.group(group.id), encode_record(record))
    store = RunStore(folder)
    await store.open()
    try:
        yield store
    finally:
        await store.close()


def test_a_dropped_group_keeps_none():
    record = record_with_arrays(drop_reason="no_signal")
    assert not (detach_arrays(record) or record.has_array_file or record.episodes[0].turns[0].arrays)


@pytest.mark.parametrize(
    ("checkpoints", "keep", "left"), [([], 1, [1, 2, 3, 4]), ([1, 2], 1, [3, 4]), ([1, 2], 2, [2, 3, 4])]
)
async def test_those_that_a_replay_or_a_later_step_needs_are_kept(tmp_path, checkpoints, keep, left):
    folder = RunFolder(tmp_path)
    for step in checkpoints:
        folder.checkpoint(step).mkdir(parents=True)
    async with store_with(folder, [1, 2, 3, None]) as store:
        await store.remove_old_arrays(keep)
    assert sorted(int(path.stem) for path in folder.arrays.iterdir()) == left


async def test_a_missing_file_gives_a_warning_and_a_damaged_one_an_error(tmp_path, caplog):
    async def arrays_sent():
        data, _ = await store.stream_item(wire.Position(1))
        return msgspec.msgpack.decode(data, type=wire.GroupSamples).samples[0].arrays

    folder = RunFolder(tmp_path)
    async with store_with(folder, [1]) as store:
        assert await arrays_sent() == MARKS
        folder.group_arrays(1).write_bytes(b"torn")
        with pytest.raises(FatalError, match=r"1\.msgpack is damaged; delete it"):
            await arrays_sent()
        folder.group_arrays(1).unlink()
        assert await arrays_sent() == {} and "1.msgpack is gone" in caplog.text
