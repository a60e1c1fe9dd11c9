"""A checkpoint that is dropped from the page cache as it is written."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp

from trainer import page_cache

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the system has no posix_fadvise")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_it_loads_as_it_was_saved(tmp_path, monkeypatch):
    dropped = []
    monkeypatch.setattr(page_cache, "_CACHED_BYTES", 10_000)
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: dropped.append(arguments))
    state = {"large": torch.randn(100, 100), "small": torch.randn(3)}
    dcp.save(state, storage_writer=page_cache.uncached_writer(tmp_path), no_dist=True)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    assert len(dropped) >= 3
