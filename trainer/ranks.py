"""This process's place among the trainer's ranks, and the collectives by which they agree."""

import datetime
import os

import psutil
import torch
import torch.distributed as dist

from paceline._core.models.loading import pick_device
from paceline._core.process.gpus import STORE_FILE_VARIABLE, TRAINER_SHARE_VARIABLE

_AS_LONG_AS_IT_TAKES = datetime.timedelta(days=20)


class Ranks:
    def __init__(self) -> None:
        """Joins the group that its launcher describes in the environment. Without one, it is alone."""
        store_file = os.environ.get(STORE_FILE_VARIABLE)
        is_launched = store_file or "TORCHELASTIC_RUN_ID" in os.environ  # a cluster may set RANK too
        place = os.environ if is_launched else {}
        self.device = pick_device(int(place.get("LOCAL_RANK", 0)))
        self.rank, self.count = int(place.get("RANK", 0)), int(place.get("WORLD_SIZE", 1))
        store: dist.Store | None = dist.HashStore() if self.count == 1 else None
        if store_file:
            store = dist.FileStore(store_file, self.count)
        backend = "nccl" if self.has_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.count)
        self.waiting_group = self.new_waiting_group()

    @property
    def has_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def memory_bytes(self) -> int:
        """This rank's part of its device's memory."""
        if not self.has_gpu:
            return psutil.virtual_memory().total
        share = float(os.environ.get(TRAINER_SHARE_VARIABLE, 1))
        return int(share * torch.cuda.get_device_properties(self.device).total_memory)

    def new_waiting_group(self) -> dist.ProcessGroup:
        """A gloo group for long waits, which inside NCCL would spin a GPU and trip its watchdog."""
        return dist.new_group(backend="gloo", timeout=_AS_LONG_AS_IT_TAKES)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def broadcast(self, data: bytes) -> bytes:
        """Returns the first rank's `data`, which must not be empty, on every rank."""
        size = torch.tensor(len(data))
        dist.broadcast(size, 0, group=self.waiting_group)
        buffer = bytearray(data if self.is_first else int(size))
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, group=self.waiting_group)
        return bytes(buffer)

    def all_reduce(self, values: torch.Tensor) -> list[float]:
        summed = values.to("cpu", copy=True)
        dist.all_reduce(summed, group=self.waiting_group)
        return summed.tolist()

    def least(self, value: int) -> int:
        smallest = torch.tensor(value)
        dist.all_reduce(smallest, dist.ReduceOp.MIN, group=self.waiting_group)
        return int(smallest)

    def barrier(self) -> None:
        dist.barrier(group=self.waiting_group)
