"""A worker's end of a weight update."""

import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from inference.protocol import Coverage, RankFacts, Rendezvous
from inference.transfer.channel import TIMEOUT, Channel, gpu_id, nccl_settings, nccl_version
from inference.transfer.load_check import (
    Destinations,
    DigestCheck,
    LoadCheck,
    NamedTensors,
    TensorSpec,
    not_held,
)
from inference.transfer.patch_receiver import PatchReceiver
from inference.transfer.patching import Load
from paceline._core.model_description import MANIFEST, BadCheckpoint, read_object
from paceline._core.models.checkpoint.quantization import PlainTensors
from paceline._core.models.checksums import checksum, weights_digest

Locate = Callable[[list[TensorSpec]], Destinations]
"""Where an engine's load will copy such tensors. The answer must hold for later versions too."""


class _Staged(NamedTuple):
    specs: list[TensorSpec]
    tensors: Mapping[str, Tensor]
    check: LoadCheck | DigestCheck


class Receiver:
    """One rank's receiver of weights. It loads and checks a version from files, a broadcast or patches."""

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex
        self.received: str | None = None
        """The digest of the last version, once the model has passed the check of its load."""
        self._fingerprint: Future[str] | None = None
        self._reader = ThreadPoolExecutor(1)
        self.patches = PatchReceiver(self._reader)
        self._staged: dict[str, Future[_Staged]] = {}
        self._loaded: Future[_Staged] | None = None
        self._channel: Channel | None = None
        self._specs: list[TensorSpec] = []
        self._destinations: Destinations = {}
        self._first_checksums: dict[TensorSpec, str] = {}
        self._coverage = Coverage(unchecked=0, skipped=[])

    def facts(self, device: torch.device, takes_broadcast: bool, is_quantized: bool = False) -> RankFacts:
        return RankFacts(
            id=self._id,
            gpu=gpu_id(device),
            takes_broadcast=takes_broadcast,
            nccl=nccl_version(device),
            checks_loads=True,
            is_quantized=is_quantized,
            takes_patches=takes_broadcast,
        )

    def stage(self, folder: str, as_stored: bool = False) -> bool:
        """Reads the files in the background, while generation goes on. True once they are read.

        A quantized base model is dequantized, unless the engine wants it `as_stored`.
        """
        if folder not in self._staged:
            reading = self._reader.submit(_read, Path(folder), as_stored, self._specs, self._new_check())
            self._staged = {folder: reading}
        reading = self._staged[folder]
        if reading.done() and (error := reading.exception()):
            self._staged = {}
            raise error
        return reading.done()

    def load_files(self, folder: str, locate: Locate, load: Load, as_stored: bool = False) -> None:
        self.stage(folder, as_stored)
        self._forget()
        self._loaded = self._staged.pop(folder)  # if this load is rejected, the next reads the files again
        specs, tensors, check = self._loaded.result()
        self._locate(specs, locate)
        wanted = self._new_check()
        if check.destinations is not wanted.destinations or check.to_copy != wanted.to_copy:
            check = _filled(wanted, tensors)  # these were not known when the files were read
        load(tensors.items())
        if isinstance(check, LoadCheck):
            self._verify(check)
        elif checksums := check.verified_checksums():
            self._accept(checksums)
        else:
            self._verify(_filled(wanted, tensors))  # to tell a damaged file from a load that missed a tensor

    def join(self, rendezvous: Rendezvous, rank: int, device: torch.device) -> None:
        self.leave()
        store = dist.TCPStore(rendezvous["host"], rendezvous["port"], timeout=TIMEOUT)
        wire_device = device if rendezvous["on_gpu"] else torch.device("cpu")
        with nccl_settings():
            self._channel = Channel(store, 1 + rank, rendezvous["size"], wire_device, rendezvous["host"])

    def leave(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def load_broadcast(self, locate: Locate, load: Load) -> None:
        if self._channel is None:
            raise RuntimeError("no sender has been joined")
        self._forget()
        specs, tensors = self._channel.receive()
        self._locate(specs, locate)
        check = self._new_check()
        load(check.adding(tensors))
        self._verify(check)

    def apply_patches(self, order_id: str, load: Load) -> None:
        """`load` gets the tensors whose destinations are not known, if there are any."""
        self.received = self._fingerprint = None
        self._accept(self.patches.apply(order_id, load).checksums)

    def coverage(self) -> Coverage:
        """What could not be checked of the last load. This also frees that load's files."""
        self._loaded = None  # unmapping is slow, so it has waited until after the pause
        return self._coverage

    def fingerprint(self, live: NamedTensors) -> str | None:
        """A digest of the model's own tensors, made in the background. None until it is ready."""
        if self._fingerprint is None:
            self._fingerprint = self._reader.submit(_digest, list(live))
        if not self._fingerprint.done():
            return None
        done, self._fingerprint = self._fingerprint, None
        return done.result()

    def _forget(self) -> None:
        self.received = self._fingerprint = None
        self.patches.forget()

    def _new_check(self) -> LoadCheck:
        return LoadCheck(self._destinations, self.patches.to_copy(self._specs, self._destinations))

    def _locate(self, specs: list[TensorSpec], locate: Locate) -> None:
        if specs != self._specs:
            self._destinations = locate(specs)
            self._specs = specs

    def _verify(self, check: LoadCheck) -> None:
        if wrong := check.mismatches():
            raise ValueError(f"after the load, {not_held(wrong)}")
        self._accept(check.checksums())
        self.patches.start_from(self._specs, check)

    def _accept(self, checksums: dict[str, str]) -> None:
        not_taken = [spec for spec in self._specs if self._destinations.get(spec.name) == []]
        # An engine may rightly do without a tensor, such as a buffer, as long as training leaves it alone.
        for spec in not_taken:
            self._first_checksums.setdefault(spec, checksums[spec.name])
        self._coverage = Coverage(
            unchecked=sum(spec.name not in self._destinations for spec in self._specs),
            skipped=[spec.name for spec in not_taken if checksums[spec.name] != self._first_checksums[spec]],
        )
        self.received = weights_digest(checksums)


def _read(folder: Path, as_stored: bool, known_specs: list[TensorSpec], check: LoadCheck) -> _Staged:
    tensors = PlainTensors(folder, as_stored=as_stored)
    specs = [TensorSpec(name, header.dtype, tuple(header.shape)) for name, header in tensors.headers.items()]
    if specs != known_specs:
        check = LoadCheck({})
    elif check.to_copy is None and (digest := _published_digest(folder)):
        return _Staged(specs, tensors, DigestCheck(check.destinations, tensors, digest))
    return _Staged(specs, tensors, _filled(check, tensors))


def _published_digest(folder: Path) -> str | None:
    """None for a folder that no trainer wrote, such as the base model's."""
    try:
        return read_object(folder / MANIFEST).get("digest")
    except (OSError, BadCheckpoint):
        return None


def _filled(check: LoadCheck, tensors: Mapping[str, Tensor]) -> LoadCheck:
    for name, tensor in tensors.items():
        check.add(name, tensor)
    return check


def _digest(tensors: NamedTensors) -> str:
    return weights_digest({name: checksum(tensor) for name, tensor in tensors})
