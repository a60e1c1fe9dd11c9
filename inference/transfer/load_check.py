"""How a worker checks a version that it has loaded: the model's memory must hold that version's bytes.

No comparison of logprobs could do this, as one step moves them by less than bfloat16's noise.
"""

import mmap
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from paceline._core.models.checksums import hash_summaries, summarize, weights_digest

NamedTensors = Iterable[tuple[str, Tensor]]

_SAMPLED_VALUES = 61


class TensorSpec(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


class Destination(NamedTuple):
    """A part of a version's tensor, and the view of the model that a load copies it to."""

    part: tuple[slice, ...]
    """Empty for the whole tensor."""
    live: Tensor
    is_erased: bool = False
    """Whether the engine clears it at the start of every update."""


Destinations = dict[str, list[Destination]]
"""By a tensor's name. An empty list: this rank takes none of it. No entry: where it goes is not known."""


class Expectation(NamedTuple):
    """What one destination should hold."""

    name: str
    destination: Destination
    summary: Tensor
    sample: Tensor | None


class LoadCheck:
    """Compares the checksums of a version's tensors, as they arrived, with those of the live model."""

    def __init__(self, destinations: Destinations, to_copy: Container[str] | None = None) -> None:
        """With `to_copy`, it also keeps what patches will need, such as host copies of those tensors."""
        self.destinations, self.to_copy = destinations, to_copy
        self.summaries: dict[str, Tensor] = {}
        self.expected: list[Expectation] = []
        self.copies: Destinations = {}
        """One for each destination of a tensor, or one of all of it if they are not known."""

    def add(self, name: str, tensor: Tensor) -> None:
        self.summaries[name] = summarize(tensor)
        for destination in self.destinations.get(name, ()):
            wanted = tensor[destination.part].to(destination.live.dtype)
            is_whole = wanted.shape == tensor.shape and wanted.dtype == tensor.dtype
            summary = self.summaries[name] if is_whole else summarize(wanted)
            sample = None if self.to_copy is None else sample_of(wanted)
            self.expected.append(Expectation(name, destination, summary, sample))
        if self.to_copy and name in self.to_copy:
            parts = [each.part for each in self.destinations[name]] if name in self.destinations else [()]
            self.copies[name] = [Destination(part, host_copy(tensor[part])) for part in parts]

    def adding(self, tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        """Passes the tensors on, and adds each."""
        for name, tensor in tensors:
            self.add(name, tensor)
            yield name, tensor

    def checksums(self) -> dict[str, str]:
        return dict(zip(self.summaries, hash_summaries(list(self.summaries.values())), strict=True))

    def mismatches(self) -> list[str]:
        """The names of the tensors that the model does not hold as they arrived."""
        wanted = hash_summaries([each.summary for each in self.expected])
        held = hash_summaries([summarize(each.destination.live) for each in self.expected])
        pairs = zip(self.expected, wanted, held, strict=True)
        return sorted({each.name for each, one, other in pairs if one != other})


class DigestCheck:
    """A cheaper `LoadCheck` for files whose digest is known: the live tensors must give that digest.

    It skips the file's checksum of a tensor that the model will hold as it is, so it cannot name a wrong one.
    """

    def __init__(self, destinations: Destinations, tensors: Mapping[str, Tensor], digest: str) -> None:
        self.destinations, self.to_copy, self._digest = destinations, None, digest
        self._live: dict[str, Tensor] = {}
        self._others = LoadCheck(destinations)
        for name, tensor in tensors.items():
            found = [each.live for each in destinations.get(name, ())]
            if [(each.shape, each.dtype) for each in found] == [(tensor.shape, tensor.dtype)]:
                self._live[name] = found[0]
                _read_pages(tensor)
            else:
                self._others.add(name, tensor)

    def verified_checksums(self) -> dict[str, str] | None:
        """The version's checksums, or None unless the model holds it."""
        held = hash_summaries([summarize(each) for each in self._live.values()])
        checksums = self._others.checksums() | dict(zip(self._live, held, strict=True))
        if weights_digest(checksums) != self._digest or self._others.mismatches():
            return None
        return checksums


def _read_pages(mapped: Tensor) -> None:
    """Reads a byte of each page, so that the load need not wait for the disk."""
    mapped.reshape(-1).view(torch.uint8)[:: mmap.PAGESIZE].sum()


def sample_of(tensor: Tensor) -> Tensor:
    """A few of its values. They show a reordering that leaves every sum of the summary as it was."""
    size = tensor.numel()
    return tensor.take(torch.arange(0, size, size // _SAMPLED_VALUES | 1, device=tensor.device))


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def not_held(names: list[str]) -> str:
    more = f" and {len(names) - 1} more tensors" if len(names) > 1 else ""
    return f"the model does not hold this version's {names[0]}{more}"
