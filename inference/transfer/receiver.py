"""One rank's end of a weight update. It keeps a digest of what it last handed to the model."""

import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from inference.protocol import Invitation, RankFacts
from inference.transfer.channel import TIMEOUT, Channel, gpu_id
from paceline.models.checksums import checksum, weights_digest
from paceline.models.files import mapped_tensors

NamedTensors = Iterable[tuple[str, Tensor]]


class Receiver:
    def __init__(self) -> None:
        self._id = uuid.uuid4().hex
        self.received: str | None = None
        self._fingerprint: Future[str] | None = None
        self._reader = ThreadPoolExecutor(1)
        self._staged: dict[str, Future[tuple[dict[str, Tensor], str]]] = {}
        self._channel: Channel | None = None

    def facts(self, device: torch.device, takes_broadcast: bool) -> RankFacts:
        return RankFacts(id=self._id, gpu=gpu_id(device), takes_broadcast=takes_broadcast)

    def fingerprint(self, live: NamedTensors) -> str | None:
        """A digest of the model's own tensors, made in the background. None until it is ready."""
        if self._fingerprint is None:
            self._fingerprint = self._reader.submit(_digest, list(live))
            self._staged = {}  # unmapping is slow, so it has waited until after the pause
        if not self._fingerprint.done():
            return None
        done, self._fingerprint = self._fingerprint, None
        return done.result()

    def stage(self, folder: str) -> bool:
        """Reads the files in the background, while generation goes on. True once they are read."""
        if folder not in self._staged:
            self._staged = {folder: self._reader.submit(_read, folder)}
        reading = self._staged[folder]
        if reading.done() and (error := reading.exception()):
            self._staged = {}
            raise error
        return reading.done()

    def from_files(self, folder: str) -> Iterator[tuple[str, Tensor]]:
        self.stage(folder)
        self.received = self._fingerprint = None
        tensors, digest = self._staged[folder].result()
        yield from tensors.items()
        self.received = digest

    def join(self, invitation: Invitation, rank: int, device: torch.device) -> None:
        self.leave()
        store = dist.TCPStore(invitation["host"], invitation["port"], timeout=TIMEOUT)
        wire_device = device if invitation["on_gpu"] else torch.device("cpu")
        self._channel = Channel(store, 1 + rank, invitation["size"], wire_device)

    def leave(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def from_broadcast(self) -> Iterator[tuple[str, Tensor]]:
        if self._channel is None:
            raise RuntimeError("no sender has been joined")
        self.received = self._fingerprint = None
        checksums = {}
        for name, tensor in self._channel.receive():
            checksums[name] = checksum(tensor)
            yield name, tensor
        self.received = weights_digest(checksums)


def _read(folder: str) -> tuple[dict[str, Tensor], str]:
    tensors = mapped_tensors(Path(folder))
    return tensors, _digest(tensors.items())


def _digest(tensors: NamedTensors) -> str:
    return weights_digest({name: checksum(tensor) for name, tensor in tensors})
