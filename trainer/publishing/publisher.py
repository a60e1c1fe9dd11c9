"""Chooses how each version is written, and commits it with its manifest."""

import logging
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from msgspec.structs import replace
from safetensors.torch import save_file
from torch import Tensor

from paceline._core.config.schema import Config
from paceline._core.hub import model_folder
from paceline._core.model_description import MANIFEST, copy_description
from paceline._core.models.checkpoint.files import write_index
from paceline._core.models.checksums import weights_digest
from paceline._core.models.loading import weight_tensors
from paceline._core.models.patches.files import Record, crc_of, rank_file
from paceline._core.models.patches.low_rank import AdaptedWeight
from paceline._core.process.background import BackgroundJob
from paceline._core.process.heartbeat import note_progress
from paceline._core.runfolder.files import commit_folder, remove_folder, staging_folder
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import (
    ADAPTER_FILES,
    BaseModel,
    Manifest,
    Patch,
    Probe,
    StepResult,
    StoredVersions,
    read_manifest,
    version_folder,
)
from trainer.model.policy import Policy
from trainer.publishing.patch import PatchFile, PatchWriter
from trainer.publishing.probe import Prober
from trainer.publishing.shard import Shard
from trainer.publishing.whole import WholeWriter
from trainer.ranks import Ranks

log = logging.getLogger(__name__)

_NO_PROBE = Probe([], [], 0.0)
_LONGEST_CHAIN = 50
"""The most patches that a new worker, or an export, may have to apply."""


class Publisher(BackgroundJob):
    """Writes versions in the background. Every rank must make the same calls, and the first commits."""

    def __init__(
        self, policy: Policy, config: Config, ranks: Ranks, on_published: Callable[[int], None]
    ) -> None:
        super().__init__()
        self._policy, self._config, self._ranks, self._on_published = policy, config, ranks, on_published
        self._folder, self._base_folder = RunFolder(config.run.dir), model_folder(config.model.name)
        self._dtype = str(policy.dtype).removeprefix("torch.")
        self._prober = Prober(policy, self._base_folder, config.model.max_length)
        self._shard = shard = Shard(policy, config, ranks)
        self._patches = PatchWriter(shard) if config.inference.deltas else None
        self._wholes = WholeWriter(
            shard, ranks, self._patches.remembered_chunks if self._patches else shard.chunks
        )
        self._last: Manifest | None = None
        """The newest version, if this process published it and can make a patch of it."""
        self._last_whole = self._bytes_since_whole = 0

    def publish(self, version: int, result: StepResult) -> None:
        """Starts writing a version from the live weights. Call `wait` before they change again."""
        self.wait()
        last, now = self._last, time.time()
        may_patch = self._patches and version != self._config.run.steps
        if last and not result.changed_weights and (may_patch or self._last_whole == last.version):
            self._last = replace(last, version=version, result=result, stepped_at=now)
            self.start(self._repeat, self._last, bool(may_patch))
            return
        self._last = Manifest(version=version, digest="", probe=_NO_PROBE, result=result, stepped_at=now)
        # Only the manifest needs the probe, so its pass runs while the weights are written.
        probe: Future[Probe] = Future()
        base_digest = last.digest if last and may_patch else None
        self.start(self._write, self._last, weight_tensors(self._policy.model), probe, base_digest)
        try:
            probe.set_result(self._prober.probe(version))
        finally:
            probe.cancel()  # if the pass failed, the writer gives up too

    def add_whole(self, version: int) -> None:
        """Starts writing the newest version whole, if it is only a patch so far. Workers need not wait."""
        self.start(self._add_whole, self._latest, version, weight_tensors(self._policy.model))

    def _write(
        self, manifest: Manifest, tensors: dict[str, Tensor], probe: Future[Probe], base_digest: str | None
    ) -> None:
        version = manifest.version
        self._shard.point_at(version, tensors)
        patch = self._write_patch(version, base_digest) if base_digest else None
        if not patch:
            self._write_whole(version)
        checksums = self._shard.checksums()
        manifest.digest, manifest.probe = weights_digest(checksums), probe.result()
        if patch:
            patch = replace(patch, checksums=" ".join(checksums.values()))
        self._announce(manifest, patch)
        chain_is_long = version - self._last_whole >= _LONGEST_CHAIN
        if patch and (chain_is_long or self._bytes_since_whole >= self._shard.placement.nbytes):
            self._write_whole_again(manifest)
        self._shard.release()

    def _repeat(self, manifest: Manifest, as_patch: bool) -> None:
        """Publishes a step that changed nothing, with links to the last version's files."""
        version = manifest.version
        patch = Patch(manifest.digest, {}, self._base_model()) if as_patch else None
        if self._ranks.is_first:
            source = version_folder(self._folder, version - 1)
            staging = _new_staging(self._folder.patch(version) if patch else self._folder.version(version))
            for path in sorted(source.rglob("*")):
                if path.name in ADAPTER_FILES or not (patch or path.name == MANIFEST):
                    _link(path, staging / path.relative_to(source))
        if not patch:
            self._last_whole = version
        self._announce(manifest, patch, has_written=False)

    def _add_whole(self, earlier_job: Future[None], version: int, tensors: dict[str, Tensor]) -> None:
        earlier_job.result()
        if self._last_whole == version:
            return
        is_there = self._ranks.is_first and version in StoredVersions(self._folder).wholes
        if not self._from_first(is_there):
            manifest = self._last or read_manifest(self._folder, version)
            self._shard.point_at(version, tensors)
            self._write_whole_again(manifest)
            self._shard.release()

    def _write_patch(self, version: int, base_digest: str) -> Patch | None:
        """Returns None, and leaves nothing behind, if some rank has too many changes."""
        assert self._patches
        ranks, staging = self._ranks, _new_staging(self._folder.patch(version))
        own = self._patches.write(staging / rank_file(ranks.rank), self._adapted_weights())
        adapter_bytes = sum(each.nbytes for each in self._shard.adapter.values())
        table = torch.zeros(ranks.count, len(own) + 1, dtype=torch.int64)
        table[ranks.rank] = torch.tensor([*own, adapter_bytes])
        dist.all_reduce(table, group=self._shard.group)
        written = [PatchFile(*row) for row in table[:, :-1].tolist()]
        if any(each.is_too_large for each in written):
            if ranks.is_first:
                remove_folder(staging)
            return None
        self._bytes_since_whole += sum(each.nbytes for each in written) + int(table[0, -1])
        crcs = {rank_file(rank): each.crc for rank, each in enumerate(written) if each.nbytes}
        if weights_file := self._write_adapter(staging):
            crcs[weights_file.name] = crc_of(weights_file)
        return Patch(base_digest, crcs, self._base_model())

    def _write_whole(self, version: int) -> None:
        staging = _new_staging(self._folder.version(version))
        self._wholes.write(staging, self._folder.version(self._last_whole) if self._last_whole else None)
        if self._ranks.is_first:
            copy_description(self._base_folder, staging, self._dtype, self._config.model.max_length)
            write_index(staging, self._wholes.weight_map)
            self._write_adapter(staging)
        self._last_whole, self._bytes_since_whole = version, 0

    def _write_whole_again(self, manifest: Manifest) -> None:
        """Adds a whole copy of a version, unless a replay has given other bits than were published."""
        final = self._folder.version(manifest.version)
        self._write_whole(manifest.version)
        if weights_digest(self._shard.checksums()) == manifest.digest:
            self._commit(final, replace(manifest, patch=None))
            return
        self._last = None
        if self._ranks.is_first:
            log.warning("version %d stays a patch, as the trainer no longer has its bits", manifest.version)
            remove_folder(staging_folder(final))

    def _write_adapter(self, staging: Path) -> Path | None:
        if not (self._policy.lora and self._ranks.is_first):
            return None
        weights_file, config_file = (staging / name for name in ADAPTER_FILES)
        save_file(self._shard.adapter, weights_file)
        config_file.write_bytes(self._policy.lora.description(self._config.model.name))
        return weights_file

    def _adapted_weights(self) -> list[Record]:
        lora, layout = self._policy.lora, self._policy.layout
        if not (lora and self._ranks.is_first):
            return []
        return [
            AdaptedWeight(update, lora.is_stack(weight), layout.windows(weight))
            for weight, update, _ in lora.factor_names()
            if weight not in self._shard.placement.gathered
        ]

    def _base_model(self) -> BaseModel | None:
        lora = self._policy.lora
        return BaseModel(str(lora.base_folder), self._dtype) if lora else None

    def _announce(self, manifest: Manifest, patch: Patch | None, has_written: bool = True) -> None:
        if not self._ranks.is_first:
            return
        final = self._folder.patch(manifest.version) if patch else self._folder.version(manifest.version)
        if patch:
            self._folder.allow_patches()
        if has_written:
            paths = [path for path in staging_folder(final).rglob("*") if path.is_file()]
            manifest.result.published_bytes = sum(path.stat().st_size for path in paths)
        manifest.result.publish_s = time.time() - manifest.stepped_at
        self._commit(final, replace(manifest, patch=patch))
        self._on_published(manifest.version)

    def _commit(self, final: Path, manifest: Manifest) -> None:
        if self._ranks.is_first:
            (staging_folder(final) / MANIFEST).write_bytes(msgspec.json.encode(manifest))
            commit_folder(final)

    def _from_first(self, flag: bool) -> bool:
        shared = torch.tensor(int(flag))
        dist.broadcast(shared, 0, self._shard.group)
        return bool(shared)


def _new_staging(final: Path) -> Path:
    staging = staging_folder(final)
    staging.mkdir(parents=True, exist_ok=True)
    return staging


def _link(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir()
        return
    try:
        os.link(source, target)
    except OSError:  # not every file system has hard links
        shutil.copyfile(source, target)
    note_progress()
