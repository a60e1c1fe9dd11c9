"""Applies patches to the version that one rank of a worker holds, and proves the result.

Most tensors are patched in place. Those that the engine converts or lays out anew are patched in a host
copy, which is then loaded again.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inference.transfer.load_check import (
    Destination,
    Destinations,
    LoadCheck,
    NamedTensors,
    TensorSpec,
    host_copy,
    sample_of,
)
from paceline._core.models.checksums import (
    Summary,
    hash_summaries,
    on_host,
    summarize,
    weights_digest,
)
from paceline._core.models.patches.changes import Integers, add_differences, bits_of
from paceline._core.models.patches.files import Patches

Load = Callable[[NamedTensors], object]

_THREADS = min(16, os.cpu_count() or 1)
_threads = ThreadPoolExecutor(_THREADS)


class _Write(NamedTuple):
    target: Tensor
    values: Tensor
    positions: Tensor | None = None
    """With these, `values` are differences. Without, they replace all of the target."""


class _HeldTensor(NamedTuple):
    """The summary of a whole tensor, and of each part of it that this rank has."""

    whole: Summary | None
    parts: list[Summary]
    checksum: str


class StagedPatches(NamedTuple):
    tensors: dict[str, _HeldTensor]
    writes: list[_Write]

    @property
    def checksums(self) -> dict[str, str]:
        return {name: each.checksum for name, each in self.tensors.items()}

    @property
    def digest(self) -> str:
        return weights_digest(self.checksums)


def names_to_copy(specs: list[TensorSpec], destinations: Destinations) -> set[str]:
    """The tensors that cannot be patched in place, as far as can be told before they are loaded."""
    return {
        spec.name
        for spec in specs
        if spec.name not in destinations
        or any(each.live.dtype != spec.dtype or each.is_erased for each in destinations[spec.name])
    }


def moved_since_load(check: LoadCheck) -> set[str]:
    """The tensors without a copy that the engine has laid out anew for its kernels."""
    moved = set(check.mismatches())
    for name, destination, _, sample in check.expected:
        assert sample is not None
        if not torch.equal(bits_of(sample_of(destination.live)).cpu(), bits_of(sample).cpu()):
            moved.add(name)
    return moved - check.copies.keys()


class HeldVersion:
    """A version in the model's memory, with the checksums that it must have."""

    def __init__(self, specs: list[TensorSpec], check: LoadCheck) -> None:
        """`check` is that of its whole load."""
        self._specs = {spec.name: spec for spec in specs}
        self._destinations, self._copies = check.destinations, check.copies
        self._targets = check.destinations | check.copies
        parts: dict[str, list[Summary]] = {name: [] for name in self._specs}
        in_place = [each for each in check.expected if each.name not in check.copies]
        for each, summary in zip(in_place, on_host([each.summary for each in in_place]), strict=True):
            parts[each.name].append(Summary.of(each.destination.live.nbytes, summary))
        for name, copies in check.copies.items():
            parts[name] = [_summary_of(each.live) for each in copies]
        self._tensors: dict[str, _HeldTensor] = {}
        for name, summary in zip(check.summaries, on_host(list(check.summaries.values())), strict=True):
            _, dtype, shape = self._specs[name]
            whole = Summary.of(math.prod(shape) * dtype.itemsize, summary)
            self._tensors[name] = _HeldTensor(whole, parts[name], whole.checksum())

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def stage(self, patches: Patches, checksums: str = "") -> StagedPatches:
        """Works out the writes and the resulting checksums. It leaves the model alone.

        Given the trainer's `checksums`, it leaves a tensor that it has no part of to the ranks that do.
        """
        staged = StagedPatches(dict(self._tensors), [])
        given = dict(zip(sorted(self._specs), checksums.split(), strict=False))
        others = {name for name in given if not self._targets[name]}
        for name in others:
            staged.tensors[name] = _HeldTensor(None, [], given[name])
        # Threads gain nothing on sparse changes, whose many small steps each wait for the GIL.
        merges = [name for name in patches.adapted if name not in others]
        jobs = {name: _threads.submit(self._stage_tensor, name, patches) for name in merges}
        for name in (patches.changes.keys() | jobs.keys()) - others:
            tensor, writes = jobs[name].result() if name in jobs else self._stage_tensor(name, patches)
            staged.tensors[name] = tensor
            staged.writes.extend(writes)
        return staged

    def apply(self, staged: StagedPatches, load: Load) -> None:
        for target, values, positions in staged.writes:
            if positions is None:
                target.copy_(values.view(target.shape))
            else:
                add_differences(target, positions, values)
        for name in self._copies.keys() & self._destinations.keys():
            for copy, destination in zip(self._copies[name], self._destinations[name], strict=True):
                destination.live.copy_(copy.live.view(destination.live.shape))
        if unplaced := [name for name in self._copies if name not in self._destinations]:
            # Clones, since a loader may change what it is given.
            load((name, self._copies[name][0].live.clone()) for name in unplaced)
        self._tensors = staged.tensors

    def mismatches(self) -> list[str]:
        """Reads all of this rank's weights, and returns the names of those that are not as they must be."""
        names = [name for name, targets in self._targets.items() if targets and name not in self._copies]
        batches = [list(self._copies), *(names[start::_THREADS] for start in range(_THREADS))]
        return sorted(name for wrong in _threads.map(self._mismatches_among, batches) for name in wrong)

    def _mismatches_among(self, names: list[str]) -> list[str]:
        """The tensors must be on one device."""
        held = iter(hash_summaries([summarize(each.live) for name in names for each in self._targets[name]]))
        found = {name: [next(held) for _ in self._targets[name]] for name in names}
        return [name for name in names if found[name] != self._part_checksums(name)]

    def _part_checksums(self, name: str) -> list[str]:
        held = self._tensors[name]
        return [held.checksum if each is held.whole else each.checksum() for each in held.parts]

    def _stage_tensor(self, name: str, patches: Patches) -> tuple[_HeldTensor, list[_Write]]:
        (_, dtype, shape), targets = self._specs[name], self._targets[name]
        if name in patches.adapted:
            merged = patches.merged(name, dtype)
            writes = [_Write(each.live, _part_of(merged, each)) for each in targets]
            whole = _summary_of(merged)
            parts = [whole if each.values is merged else _summary_of(each.values) for each in writes]
            return _HeldTensor(whole, parts, whole.checksum()), writes
        before = self._tensors[name]
        assert before.whole, "a patch without checksums follows one with them"
        whole = before.whole.copy()
        pairs = zip(targets, before.parts, strict=True)
        parts = [whole if each.live.numel() == math.prod(shape) else part.copy() for each, part in pairs]
        found: list[list[tuple[Integers, Integers]]] = [[] for _ in targets]
        for changes in patches.changes[name]:
            positions, differences = changes.unpack()
            whole.add_changes(positions, differences, dtype.itemsize)
            for target, summary, own in zip(targets, parts, found, strict=True):
                if summary is whole:
                    own.append((positions, differences))
                    continue
                own.append(within_part(positions, differences, shape, target.part))
                summary.add_changes(*own[-1], dtype.itemsize)
        writes = [_sparse_write(target.live, own) for target, own in zip(targets, found, strict=True)]
        return _HeldTensor(whole, parts, whole.checksum()), writes


def _sparse_write(target: Tensor, changes: list[tuple[Integers, Integers]]) -> _Write:
    positions, differences = map(np.concatenate, zip(*changes, strict=True))
    narrow = differences.astype(f"i{target.element_size()}")
    if target.numel() <= np.iinfo(np.int32).max:
        positions = positions.astype(np.int32)
    return _Write(target, torch.from_numpy(narrow), torch.from_numpy(positions))


def within_part(
    positions: Integers, differences: Integers, shape: tuple[int, ...], part: tuple[slice, ...]
) -> tuple[Integers, Integers]:
    """The changes that fall within a part of a tensor, with their positions in that part."""
    before = math.prod(shape[len(part) :])  # values for each step along the axis, once later axes are cut
    for axis in reversed(range(len(part))):
        start, stop, _ = part[axis].indices(shape[axis])
        size, kept = shape[axis] * before, (stop - start) * before
        if kept < size and axis == 0:
            first, end = positions.searchsorted([start * before, stop * before])
            positions, differences = positions[first:end] - start * before, differences[first:end]
        elif kept < size:
            outer = positions // size
            inner = positions - outer * size - start * before
            inside = np.flatnonzero(inner.view(np.uint64) < kept)
            positions, differences = outer[inside] * kept + inner[inside], differences[inside]
        before = kept
    return positions, differences


def _part_of(tensor: Tensor, destination: Destination) -> Tensor:
    return tensor if destination.live.numel() == tensor.numel() else host_copy(tensor[destination.part])


def _summary_of(tensor: Tensor) -> Summary:
    return Summary.of(tensor.nbytes, summarize(tensor).numpy())
