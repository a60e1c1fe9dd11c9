"""Checksums of weights, computed where the tensors are and at the speed of memory."""

import hashlib
import json

import torch
from torch import Tensor

_WORD_BYTES = 8
_ROW_WORDS = 4096


def checksum(tensor: Tensor) -> str:
    """Hashes the sum of each 32 KiB. That catches faults, not forgeries."""
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    if data.storage_offset() % _WORD_BYTES:
        data = data.clone()
    in_rows = len(data) - len(data) % (_WORD_BYTES * _ROW_WORDS)
    hashed = hashlib.sha256(data[in_rows:].cpu().numpy().data)
    if in_rows:
        hashed.update(data[:in_rows].view(torch.int64).view(-1, _ROW_WORDS).sum(1).cpu().numpy().data)
    return hashed.hexdigest()[:16]


def weights_digest(checksums: dict[str, str]) -> str:
    """One digest for a model, from a checksum of each tensor by name."""
    return hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()[:32]
