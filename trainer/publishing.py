"""Publishes each version as a Hugging Face folder with a manifest."""

import json
import os
import random
import shutil
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor

from paceline.hub import text_files
from paceline.models.checksums import checksum, weights_digest
from paceline.models.hub_layout import HubLayout
from paceline.models.loading import weight_tensors
from paceline.role import Fatal
from paceline.runfolder.files import commit_folder, staging_folder
from paceline.runfolder.layout import RunFolder
from paceline.runfolder.versions import MANIFEST, Manifest, Probe, StepResult
from trainer.learner import Learner
from trainer.sharding import whole

_SHARD_BYTES = 2 << 30  # the first rank holds two at most: one that it writes, and one that it gathers
_PROBE_TOKENS = 8
# On the mean difference. The digest is exact; the probe catches a worker that computes with other weights.
_PROBE_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.5}


class Publisher:
    """Every rank takes part in gathering. Only the first, which is given `on_published`, writes."""

    def __init__(
        self,
        learner: Learner,
        folder: RunFolder,
        base_model: Path,
        dtype: torch.dtype,
        on_published: Callable[[int], None] | None,
    ) -> None:
        self._learner = learner
        self._folder = folder
        self._base_model = base_model
        self._dtype = dtype
        self._on_published = on_published
        self._layout = HubLayout(learner.model)
        self._has_published = False
        self._checksums: dict[str, str] = {}
        self._writer = ThreadPoolExecutor(1)
        self._jobs: deque[Future[None]] = deque()

    def publish(self, version: int, result: StepResult) -> None:
        """The writing overlaps the next step's passes. Call `wait` before the weights change again."""
        stepped_at = time.time()
        self.wait()
        staging = staging_folder(self._folder.version(version))
        self._in_background(os.makedirs, staging)
        if self._has_published and not result.changed_weights:
            self._in_background(_link_files, self._folder.version(version - 1), staging)
        else:
            self._write_model(staging)
            self._probe = self._new_probe(version)
        self._has_published = True
        self._in_background(self._commit, version, result, stepped_at)

    def wait(self) -> None:
        while self._jobs:
            self._jobs.popleft().result()

    def raise_if_failed(self) -> None:
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()

    def _in_background(self, job: Callable[..., object], *args: object) -> None:
        """On the first rank only, in order. After one job fails, none runs, so no torn version commits."""
        if not self._on_published:
            return
        earlier = self._jobs[-1] if self._jobs else None

        def run() -> None:
            if earlier:
                earlier.result()
            job(*args)

        self._jobs.append(self._writer.submit(run))

    def _commit(self, version: int, result: StepResult, stepped_at: float) -> None:
        assert self._on_published
        final, digest = self._folder.version(version), weights_digest(self._checksums)
        manifest = Manifest(
            version=version, digest=digest, probe=self._probe, result=result, stepped_at=stepped_at
        )
        (staging_folder(final) / MANIFEST).write_bytes(msgspec.json.encode(manifest))
        commit_folder(final)
        self._on_published(version)

    def _new_probe(self, version: int) -> Probe:
        vocabulary = self._learner.model.config.get_text_config().vocab_size
        token_ids = random.Random(version).choices(range(vocabulary), k=_PROBE_TOKENS)
        logprobs = self._learner.logprobs(token_ids)
        if not logprobs.isfinite().all():
            raise Fatal(f"step {version} made the model's output non-finite, so it is not published")
        return Probe(token_ids, logprobs.tolist(), _PROBE_TOLERANCE[self._dtype])

    def _write_model(self, staging: Path) -> None:
        tensors = weight_tensors(self._learner.model)
        shards = self._shard_names(tensors)
        for file_name, names in shards.items():
            gathered: dict[str, Tensor] = {}
            for name in names:
                tensor = tensors[name]
                tensor = whole(tensor.to(self._dtype) if tensor.is_floating_point() else tensor)
                if self._on_published:
                    views = self._layout.views(name, tensor.cpu().contiguous())
                    gathered |= {part: view.contiguous() for part, view in views.items()}
            self.wait()
            self._in_background(self._write_shard, gathered, staging / file_name)
        self._in_background(self._write_description, staging, shards)

    def _write_shard(self, tensors: dict[str, Tensor], path: Path) -> None:
        self._checksums |= {name: checksum(tensor) for name, tensor in tensors.items()}
        save_file(tensors, path, metadata={"format": "pt"})

    def _shard_names(self, tensors: dict[str, Tensor]) -> dict[str, list[str]]:
        shards: list[list[str]] = [[]]
        size = 0
        for name, tensor in tensors.items():
            if size >= _SHARD_BYTES:
                shards.append([])
                size = 0
            shards[-1].append(name)
            size += tensor.numel() * self._dtype.itemsize
        if len(shards) == 1:
            return {"model.safetensors": shards[0]}
        return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": names for n, names in enumerate(shards, 1)}

    def _write_description(self, staging: Path, shards: dict[str, list[str]]) -> None:
        for path in text_files(self._base_model):
            shutil.copyfile(path, staging / path.name)
        config = json.loads((staging / "config.json").read_bytes())
        # Or transformers would load these weights in the base model's type, and round the training away.
        config["dtype"] = config["torch_dtype"] = str(self._dtype).removeprefix("torch.")
        (staging / "config.json").write_text(json.dumps(config, indent=2))
        if len(shards) > 1:
            weight_map = {
                part: file_name
                for file_name, names in shards.items()
                for name in names
                for part in self._layout.names(name)
            }
            index = {"metadata": {}, "weight_map": weight_map}
            (staging / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _link_files(source: Path, target: Path) -> None:
    for path in source.iterdir():
        if path.name != MANIFEST:
            try:
                os.link(path, target / path.name)
            except OSError:  # not every file system has hard links
                shutil.copyfile(path, target / path.name)
