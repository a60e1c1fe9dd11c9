"""One rank's pieces of the published weights, read off the training stream, with their checksums."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.hub import model_folder
from paceline._core.models.checkpoint.quantization import PlainTensors
from paceline._core.models.checksums import Summary
from paceline._core.models.patches.low_rank import LowRank
from paceline._core.process.heartbeat import note_progress
from trainer.model.lora import base_name
from trainer.model.policy import Policy
from trainer.parallel.layout import local
from trainer.publishing.gathering import Gatherer
from trainer.publishing.placement import Placement
from trainer.ranks import Ranks

Bytes = NDArray[np.uint8]

# On a CPU, a chunk stays in the shared cache from its rounding to its checksum.
_CHUNK_VALUES = {"cpu": 1 << 20, "cuda": 1 << 23}


class Shard:
    """Every rank must call `point_at` and `checksums` alike."""

    def __init__(self, policy: Policy, config: Config, ranks: Ranks) -> None:
        self._policy, self._rank = policy, ranks.rank
        self._gather = Gatherer(ranks, policy.parallel)
        self.group, self.chunk_values = self._gather.group, _CHUNK_VALUES[ranks.device.type]
        self._stream = torch.cuda.Stream(ranks.device) if ranks.device.type == "cuda" else None
        self._base = PlainTensors(model_folder(config.model.name), policy.dtype)
        self._lora_base = PlainTensors(policy.lora.base_folder, policy.dtype) if policy.lora else self._base
        self.placement = placement = Placement(policy, self._base.headers, ranks)
        self.pieces = {
            name: piece
            for name, tensor in placement.tensors.items()
            for piece in tensor.pieces
            if piece.rank == ranks.rank
        }
        self.carried = set(policy.carried)
        self.adapter: dict[str, Tensor] = {}
        """With LoRA, on the first rank: the whole adapter, under the names that peft saves."""
        self._version = 0
        self._live: dict[str, Tensor] = {}
        self._views: dict[str, Sequence[Tensor]] = {}
        self._converted: dict[str, Tensor] = {}
        self._changes: dict[str, LowRank] = {}
        counts = [Summary.word_count(each.nbytes) for each in placement.tensors.values()]
        self._words = np.zeros(sum(counts), np.uint64)
        self._ends = np.cumsum(counts)[:-1]
        self._summaries = self._summaries_in(self._words)

    def point_at(self, version: int, tensors: dict[str, Tensor]) -> None:
        """Takes the model's live tensors, which must not change until `release`."""
        self._version, lora = version, self._policy.lora
        self._live = {plain: each for name, each in tensors.items() if (plain := base_name(name))}
        rows = {source.live: source.rows for source in self.placement.sources.values()}
        own_updates: dict[str, Tensor] = {}
        with self._off_the_training_stream():
            for weight, update, names in lora.factor_names() if lora else ():
                down, up = (self._gather.everywhere(tensors[name]) for name in names)
                named = dict(zip(update.names, (down, up), strict=True))
                if self._rank == 0:
                    self.adapter |= named
                if self.placement.gathered.get(weight) == self._rank:
                    own_updates |= named
                elif weight in rows:
                    is_stack = self._live[weight].ndim == 3
                    self._changes[weight] = LowRank.of(update, down, up, is_stack).rows(*rows[weight])
            self._convert_gathered(own_updates)
            # Many small calls are cheaper here than in threads, which would queue for the GIL at each.
            views = {
                name: self._values(name) for name in self.placement.sources if not self.is_low_rank(name)
            }
            self._views = {name: self._split(view) for name, view in views.items() if view.is_contiguous()}
        if lora and self._rank == 0:
            self.adapter |= lora.fixed

    def release(self) -> None:
        self.adapter, self._live, self._views, self._converted, self._changes = {}, {}, {}, {}, {}

    def is_low_rank(self, name: str) -> bool:
        """Whether the piece is the base model's plus the adapter's update, which a worker can work out."""
        return name in self.placement.sources and self.placement.sources[name].live in self._changes

    def chunks(self, name: str) -> Iterator[Bytes]:
        """The piece's values, in host memory. Reading them all renews its share of the digest."""
        dtype, summary = self.placement.tensors[name].dtype, self._summaries[name]
        summary.words[:], start = 0, self.pieces[name].start * dtype.itemsize
        with self._off_the_training_stream():
            parts = self._views.get(name) or self._split(self._values(name))
        for part in parts:
            with self._off_the_training_stream():
                chunk = part.to(dtype).cpu().view(torch.uint8).numpy()
            summary.add_bytes(start, chunk)
            start += len(chunk)
            yield chunk
        note_progress()

    def require_finite(self, name: str, data: Bytes) -> None:
        values = torch.from_numpy(data).view(self.placement.tensors[name].dtype)
        if name not in self.carried and not math.isfinite(values.sum().item()):
            raise FatalError(f"step {self._version} made {name} non-finite, so it is not published")

    def checksums(self) -> dict[str, str]:
        """The checksums of all ranks' pieces, each as it was last read."""
        words = self._words.copy()
        dist.all_reduce(torch.from_numpy(words.view(np.int64)), group=self.group)
        return {name: each.checksum() for name, each in sorted(self._summaries_in(words).items())}

    def _split(self, values: Tensor) -> Sequence[Tensor]:
        return values.reshape(-1).split(self.chunk_values) if values.numel() else ()

    def _values(self, name: str) -> Tensor:
        if name in self._converted:
            return self._converted[name]
        if name in self.carried:
            return self._base[name]
        live, _, window = self.placement.sources[name]
        if live not in self._changes:
            return window.of(local(self._live[live]).contiguous())
        _, start, size = self.pieces[name]
        # From the checkpoint, since the live weight may be rounded.
        base = self._lora_base[name].reshape(-1)[start : start + size]
        return self._changes[live].merged(base, window, self.placement.dtypes[live])

    def _convert_gathered(self, updates: dict[str, Tensor]) -> None:
        lora, own = self._policy.lora, {}
        for name, rank in self.placement.gathered.items():
            live, dtype = self._live[name], self.placement.dtypes[name]
            if lora and lora.adapts(name):
                if rank == self._rank:
                    own[name] = lora.merged(name, live, updates).to(dtype)
            elif not (whole := self._gather(live, dtype, rank)).is_meta:
                own[name] = whole
            note_progress()
        self._converted = self._policy.layout.take_stored(own)

    def _summaries_in(self, words: np.ndarray) -> dict[str, Summary]:
        pairs = zip(self.placement.tensors.items(), np.split(words, self._ends), strict=True)
        return {name: Summary(tensor.nbytes, own) for (name, tensor), own in pairs}

    def _off_the_training_stream(self) -> contextlib.AbstractContextManager[object]:
        """The optimizer's step has ended on the GPU, so this stream has nothing to wait for."""
        if self._stream is None:
            return contextlib.nullcontext()
        torch.cuda.set_device(self._stream.device)  # or a new thread would open a context on the first GPU
        return torch.cuda.stream(self._stream)
