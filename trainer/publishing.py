"""Publishes each version as a Hugging Face folder with a manifest."""

import json
import os
import random
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor

from paceline.hub import text_files
from paceline.models.loading import checksum, weight_tensors
from paceline.role import Fatal
from paceline.runfolder.files import commit_folder, staging_folder
from paceline.runfolder.layout import RunFolder
from paceline.runfolder.versions import MANIFEST, Manifest, Probe, StepResult, weights_digest
from trainer.learner import Learner
from trainer.sharding import whole

_SHARD_BYTES = 2 << 30  # the most that the first rank holds at once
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
        self._last: Manifest | None = None
        self._committer = ThreadPoolExecutor(1)
        self._commit: Future[None] | None = None

    def publish(self, version: int, result: StepResult) -> None:
        """Returns once the weights are copied out. Syncing to disk and the commit overlap the next step."""
        self.wait()
        staging = staging_folder(self._folder.version(version))
        if self._on_published:
            staging.mkdir(parents=True)
        if self._last and not result.changed_weights:
            digest, probe = self._last.digest, self._last.probe
            if self._on_published:
                _link_files(self._folder.version(self._last.version), staging)
        else:
            probe = self._probe(version)
            digest = self._write_model(staging)
        self._last = Manifest(version=version, digest=digest, probe=probe, result=result)
        if self._on_published:
            (staging / MANIFEST).write_bytes(msgspec.json.encode(self._last))
            self._commit = self._committer.submit(self._finish, version, self._on_published)

    def wait(self) -> None:
        if self._commit:
            self._commit.result()

    def raise_if_failed(self) -> None:
        if self._commit and self._commit.done():
            self._commit.result()

    def _finish(self, version: int, on_published: Callable[[int], None]) -> None:
        commit_folder(self._folder.version(version))
        on_published(version)

    def _probe(self, version: int) -> Probe:
        vocabulary = self._learner.model.config.get_text_config().vocab_size
        token_ids = random.Random(version).choices(range(vocabulary), k=_PROBE_TOKENS)
        logprobs = self._learner.logprobs(token_ids)
        if not logprobs.isfinite().all():
            raise Fatal(f"step {version} made the model's output non-finite, so it is not published")
        return Probe(token_ids, logprobs.tolist(), _PROBE_TOLERANCE[self._dtype])

    def _write_model(self, staging: Path) -> str:
        tensors = weight_tensors(self._learner.model)
        shards = self._shard_names(tensors)
        checksums = {}
        for file_name, names in shards.items():
            gathered = {}
            for name in names:
                tensor = whole(
                    tensors[name].to(self._dtype) if tensors[name].is_floating_point() else tensors[name]
                )
                if self._on_published:
                    gathered[name] = tensor.cpu().contiguous()
                    checksums[name] = checksum(gathered[name])
            if self._on_published:
                save_file(gathered, staging / file_name, metadata={"format": "pt"})
        if self._on_published:
            self._write_description(staging, shards)
        return weights_digest(checksums)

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
            weight_map = {name: file_name for file_name, names in shards.items() for name in names}
            index = {"metadata": {}, "weight_map": weight_map}
            (staging / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _link_files(source: Path, target: Path) -> None:
    for path in source.iterdir():
        if path.name != MANIFEST:
            try:
                os.link(path, target / path.name)
            except OSError:  # not every file system has hard links
                shutil.copyfile(path, target / path.name)
