"""Checkpoints and versions, which are written without filling the page cache."""

import errno
import os
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

from trainer import page_cache

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the system has no posix_fadvise")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_loads_as_it_was_saved(tmp_path, monkeypatch):
    dropped = []
    monkeypatch.setattr(page_cache, "_STRETCH_BYTES", 10_000)
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: dropped.append(arguments))
    state = {"large": torch.randn(100, 100), "small": torch.randn(3)}
    dcp.save(state, storage_writer=page_cache.uncached_writer(tmp_path), no_dist=True)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    assert len(dropped) >= 3


@pytest.mark.parametrize("is_there", [True, False])
def test_a_new_file_takes_the_pages_of_the_outdated_one_and_leaves_its_bytes(tmp_path, monkeypatch, is_there):
    old, new, ends, advise = tmp_path / "old", tmp_path / "new", [], os.posix_fadvise
    monkeypatch.setattr(page_cache, "_STRETCH_BYTES", 10)
    monkeypatch.setattr(
        os, "posix_fadvise", lambda *arguments: ends.append(arguments[2]) or advise(*arguments)
    )
    if is_there:
        old.write_bytes(b"o" * 30)
    page_cache.write_durably(new, [b"12345"] * 6, outdated=old)
    assert new.read_bytes() == b"12345" * 6
    assert ends == ([10, 20, 30] if is_there else [])
    assert not is_there or old.read_bytes() == b"o" * 30


@pytest.fixture
def failing_early_sync(monkeypatch):
    faults = [OSError(errno.EIO, "scripted")]

    def fails_once(descriptor):
        if faults and threading.current_thread() is not threading.main_thread():
            raise faults.pop()

    monkeypatch.setattr(os, "fsync", fails_once)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("values", [3_000, 30_000], ids=["one stretch", "many"])
def test_a_checkpoint_fails_with_an_early_sync(tmp_path, monkeypatch, failing_early_sync, values):
    monkeypatch.setattr(page_cache, "_STRETCH_BYTES", 10_000)
    with pytest.raises(dcp.CheckpointException, match="scripted"):
        dcp.save({"x": torch.ones(values)}, storage_writer=page_cache.uncached_writer(tmp_path), no_dist=True)


@pytest.mark.parametrize("chunks", [2, 500])
def test_a_version_fails_with_an_early_sync(tmp_path, monkeypatch, failing_early_sync, chunks):
    monkeypatch.setattr(page_cache, "_STRETCH_BYTES", 1)
    with pytest.raises(OSError, match="scripted"):
        page_cache.write_durably(tmp_path / "new", [b"1"] * chunks)
