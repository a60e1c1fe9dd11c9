"""The steps of an update by patches on one rank: stage before the pause, apply in it, verify after it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

import msgspec
import torch

from inference.protocol import Outcome, PatchFault, PatchOrder
from inference.transfer.fetching import SenderFailed, read_patches, remove_downloads
from inference.transfer.load_check import Destinations, LoadCheck, TensorSpec, not_held
from inference.transfer.patching import HeldVersion, Load, StagedPatches, moved_since_load, names_to_copy
from paceline._core.models.patches.files import DamagedPatch

T = TypeVar("T")

_FIRST_WAIT_S = 0.1


class NeedsWholeVersion(Exception):
    """This rank cannot apply the patches until it has loaded a whole version."""


_FAULTS: dict[type[BaseException], PatchFault] = {
    DamagedPatch: "damaged",
    SenderFailed: "sender",
    NeedsWholeVersion: "needs_whole",
}


class PatchReceiver:
    """What one rank knows of its weights between whole loads. Slow work runs on `reader`."""

    def __init__(self, reader: ThreadPoolExecutor) -> None:
        self._reader = reader
        self._is_expected = False
        self._moved: set[str] = set()
        self._loaded: tuple[list[TensorSpec], LoadCheck] | None = None
        self._held: HeldVersion | None = None
        self._order: PatchOrder | None = None
        self._staging: Future[StagedPatches] | None = None
        self._verifying: Future[list[str]] | None = None

    def expect(self) -> None:
        """Makes later whole loads keep what patches need."""
        self._is_expected = True

    def to_copy(self, specs: list[TensorSpec], destinations: Destinations) -> set[str] | None:
        return names_to_copy(specs, destinations) | self._moved if self._is_expected else None

    def forget(self) -> None:
        """Call it before a whole load, which must not run beside anything that reads the model."""
        if self._staging or self._verifying:
            self._reader.submit(lambda: None).result()
        self._drop_order()
        self._loaded = self._held = self._verifying = None

    def start_from(self, specs: list[TensorSpec], check: LoadCheck) -> None:
        """Notes a whole load that has passed its check."""
        if check.to_copy is not None:
            self._loaded = specs, check

    def stage(self, encoded_order: str, held_digest: str | None, own_model: Callable[[], Path]) -> Outcome:
        """Fetches, unpacks and checks in the background, while generation goes on. Ask until it is done."""
        order = msgspec.json.decode(encoded_order, type=PatchOrder)
        if not self._staging or order != self._order:
            self._drop_order()
            self._order = order
            self._staging = self._start(lambda: self._stage(order, held_digest, own_model))
        if not self._staging.done():
            return Outcome(error=None, is_done=False)
        if (error := self._staging.exception()) and type(error) in _FAULTS:
            return Outcome(error=str(error), is_done=True, fault=_FAULTS[type(error)])
        self._staging.result()
        return Outcome(error=None, is_done=True)

    @property
    def are_in_place(self) -> bool:
        return self._held is not None and not self._held.has_copies

    def apply(self, order_id: str, load: Load) -> StagedPatches:
        if not (self._held and self._staging and self._order and self._order.id == order_id):
            raise RuntimeError("these patches have not been staged")
        held, staged = self._held, self._staging.result()
        self._held = self._verifying = None  # if this fails, only a whole load can follow
        held.apply(staged, load)
        self._held = held
        return staged

    def verify(self) -> bool:
        """Compares this rank's weights with their checksums, in the background. True once they match."""
        if not self._held:
            raise RuntimeError("no patch has been applied")
        if not self._verifying:
            self._verifying = self._start(self._held.mismatches)
            self._drop_order()
        if self._verifying.done() and (wrong := self._verifying.result()):
            raise ValueError(f"after the patch, {not_held(wrong)}")
        return self._verifying.done()

    def _start(self, job: Callable[[], T]) -> Future[T]:
        """On a CPU a job takes the cores from generation anyway, so a short one is waited for."""
        started = self._reader.submit(job)
        if not torch.cuda.is_available():
            wait([started], _FIRST_WAIT_S)
        return started

    def _drop_order(self) -> None:
        if self._order:
            self._reader.submit(remove_downloads, self._order)
        self._order = self._staging = None

    def _stage(
        self, order: PatchOrder, held_digest: str | None, own_model: Callable[[], Path]
    ) -> StagedPatches:
        self.expect()
        if self._loaded:
            (specs, check), self._loaded = self._loaded, None
            if moved := moved_since_load(check):
                self._moved |= moved
                raise NeedsWholeVersion(f"it lays {min(moved)} out anew, and so needs a copy of it")
            self._held = HeldVersion(specs, check)
        if not self._held or held_digest != order.base_digest:
            raise NeedsWholeVersion("it does not hold the version that the patches start from")
        patches = read_patches(order)
        if patches.adapted:
            assert order.base_model and order.base_dtype
            base = Path(order.base_model)
            patches.use_base(base if base.is_dir() else own_model(), getattr(torch, order.base_dtype))
        staged = self._held.stage(patches, order.checksums)
        if staged.digest != order.digest:
            version = order.patches[-1].version
            hint = "; has it another base model than the trainer?" if patches.adapted else ""
            raise ValueError(f"the patches do not give the weights of version {version}{hint}")
        return staged
