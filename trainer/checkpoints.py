"""Distributed checkpoints of weights and optimizer. They load under any parallel layout."""

import contextlib
import io
import logging
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from paceline._core.process.background import BackgroundJob
from paceline._core.process.heartbeat import note_progress
from paceline._core.runfolder import files
from paceline._core.runfolder.kept_steps import remove_old_checkpoints
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.settings import recorded_config
from paceline._core.runfolder.versions import newest_checkpoint
from trainer.earlier_names import under_stored_names
from trainer.page_cache import uncached_writer
from trainer.ranks import Ranks

log = logging.getLogger(__name__)


class _SavePlanner(dcp.DefaultSavePlanner):
    """Notes progress at each tensor, so that a long save is not taken for a hang."""

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor | io.BytesIO:
        note_progress()
        return super().resolve_data(write_item)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Notes progress at each tensor, so that a long load is not taken for a hang."""

    def commit_tensor(self, read_item: dcp.ReadItem, tensor: torch.Tensor) -> None:
        note_progress()
        super().commit_tensor(read_item, tensor)


class TornCheckpoint(Exception):
    """A checkpoint's bytes are not those that were written."""


class _CheckingReader(dcp.FileSystemReader):
    """Checks each piece as it is read. A piece is a zip archive, whose checksums torch ignores."""

    def _slice_file(self, file: Any, sinfo: Any) -> io.BytesIO:
        file.seek(sinfo.offset)
        data = file.read(sinfo.length)
        with contextlib.suppress(EOFError, ValueError, NotImplementedError, zipfile.BadZipFile):
            if not zipfile.ZipFile(io.BytesIO(data)).testzip():
                return io.BytesIO(data)
        raise TornCheckpoint(sinfo.relative_path)


class Checkpoints(BackgroundJob):
    """A run's checkpoints. Every rank must make the same calls. Old ones go once a newer one is whole."""

    def __init__(self, folder: RunFolder, ranks: Ranks, keep: int, replay_until: int = 0) -> None:
        """A lower `keep` than before, like any changed setting, applies only after the replayed steps."""
        super().__init__()
        self._folder, self._ranks, self._keep = folder, ranks, keep
        self._replay_until = replay_until
        recorded = recorded_config(folder) if ranks.is_first else None
        self._keep_in_replay = max(keep, recorded.trainer.keep_checkpoints) if recorded else keep
        self._group = ranks.new_waiting_group()  # its collectives run beside the step's

    def newest_intact(self) -> int:
        """Returns the step of the newest checkpoint with all its files, or 0. `load` checks the bytes."""
        step = 0
        if self._ranks.is_first:
            while (step := newest_checkpoint(self._folder)) and _lacks_data(self._folder.checkpoint(step)):
                self._set_aside(step)
        return int(self._ranks.broadcast(b"%d" % step))

    def load(self, state: dict[str, Any], step: int) -> None:
        """Each rank reads only the pieces that hold its shards."""
        reader = _CheckingReader(self._folder.checkpoint(step))
        state = under_stored_names(state, reader.read_metadata().state_dict_metadata)
        try:
            dcp.load(state, storage_reader=reader, planner=_LoadPlanner(), process_group=self._group)
        except dcp.CheckpointException as error:
            if not any(isinstance(failure, TornCheckpoint) for failure, _ in error.failures.values()):
                raise
            if self._ranks.is_first:
                self._set_aside(step)
            self._ranks.barrier()
            raise TornCheckpoint(
                f"the checkpoint of step {step} is torn; the next start goes without it"
            ) from None

    def save(self, state: dict[str, Any], step: int) -> None:
        self.wait()
        staging = files.staging_folder(self._folder.checkpoint(step))
        writer = uncached_writer(staging)
        dcp.save(state, storage_writer=writer, planner=_SavePlanner(), process_group=self._group)
        self._commit(step)

    def save_in_background(self, state: dict[str, Any], step: int) -> None:
        """Returns once the state is copied to host memory."""
        self.wait()
        staging = files.staging_folder(self._folder.checkpoint(step))
        # Copying ahead would open a CUDA context on the first GPU, from every rank.
        writer = uncached_writer(staging, per_thread_copy_ahead=0)
        writing: Any = dcp.async_save(
            state, storage_writer=writer, planner=_SavePlanner(), process_group=self._group
        )

        def finish() -> None:
            writing.result()
            self._commit(step)

        self.start(finish)

    def _commit(self, step: int) -> None:
        if self._ranks.is_first:
            files.commit_folder(self._folder.checkpoint(step))
            keep = self._keep if step > self._replay_until else self._keep_in_replay
            remove_old_checkpoints(self._folder, keep)

    def _set_aside(self, step: int) -> None:
        path = self._folder.checkpoint(step)
        aside = path.with_name(f"torn-{path.name}")
        log.warning(f"the checkpoint of step {step} is torn; it is now {aside}, and may be deleted")
        if aside.exists():
            files.remove_folder(aside)
        path.rename(aside)


def _lacks_data(path: Path) -> bool:
    try:
        ends: dict[str, int] = {}
        for piece in dcp.FileSystemReader(path).read_metadata().storage_data.values():
            ends[piece.relative_path] = max(ends.get(piece.relative_path, 0), piece.offset + piece.length)
        return any((path / name).stat().st_size < end for name, end in ends.items())
    except (FileNotFoundError, EOFError, ValueError, pickle.UnpicklingError):
        return True
