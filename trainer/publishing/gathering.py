"""Brings one whole tensor to a rank's host memory, from a thread beside the training."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from trainer.parallel.layout import ParallelLayout, local
from trainer.ranks import Ranks


class Gatherer:
    """Gathers over a gloo group of its own, since NCCL collectives from two threads could deadlock."""

    def __init__(self, ranks: Ranks, parallel: ParallelLayout) -> None:
        self._rank, self._parallel = ranks.rank, parallel
        self.group = ranks.new_waiting_group()

    def __call__(self, tensor: Tensor, dtype: torch.dtype, to: int = 0) -> Tensor:
        """Every rank must call this. Only the rank `to` gets the values; the others get a meta tensor."""
        shards = self._parallel.shards
        own, replica = local(tensor), to // shards
        is_sharded = isinstance(tensor, DTensor) and shards > 1
        if self._rank != to:
            if is_sharded and self._rank // shards == replica and own.numel():
                dist.send(own.to(dtype).cpu().contiguous(), to, self.group)
            return torch.empty(tensor.shape, dtype=dtype, device="meta")
        if not is_sharded:
            return own.to(dtype).cpu().contiguous()
        whole = torch.empty(tensor.shape, dtype=dtype)
        for rank, rows in enumerate(self._parallel.rows_by_shard(tensor), replica * shards):
            if rank == to:
                whole[rows.start : rows.stop] = own
            elif rows:
                dist.recv(whole[rows.start : rows.stop], rank, self.group)
        return whole

    def everywhere(self, tensor: Tensor) -> Tensor:
        """The whole tensor in float32, on every rank."""
        gathered = self(tensor, torch.float32)
        whole = torch.empty(tensor.shape) if gathered.is_meta else gathered
        dist.broadcast(whole, 0, self.group)
        return whole
