"""Distributed checkpoints of weights and optimizer. They load under any count of ranks."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch.distributed.checkpoint as dcp

from paceline.runfolder import files
from paceline.runfolder.layout import RunFolder
from trainer.ranks import Ranks


class Checkpoints:
    """Every rank must make the same calls. An old checkpoint goes only once a newer one is whole."""

    def __init__(self, folder: RunFolder, ranks: Ranks, keep: int) -> None:
        self._folder, self._ranks, self._keep = folder, ranks, keep
        self._group = ranks.new_waiting_group()  # its collectives run beside the step's
        self._committer = ThreadPoolExecutor(1)
        self._under_way: Future[None] | None = None

    def load(self, state: dict[str, Any], step: int) -> None:
        dcp.load(state, checkpoint_id=self._folder.checkpoint(step), process_group=self._group)

    def save(self, state: dict[str, Any], step: int) -> None:
        self.wait()
        dcp.save(
            state,
            checkpoint_id=files.staging_folder(self._folder.checkpoint(step)),
            process_group=self._group,
        )
        self._commit(step)

    def save_in_background(self, state: dict[str, Any], step: int) -> None:
        """Returns once the state is copied to host memory."""
        self.wait()
        staging = files.staging_folder(self._folder.checkpoint(step))
        # Copying ahead would open a CUDA context on the first GPU, from every rank.
        writer = dcp.FileSystemWriter(staging, per_thread_copy_ahead=0)
        writing: Any = dcp.async_save(state, storage_writer=writer, process_group=self._group)

        def finish() -> None:
            writing.result()
            self._commit(step)

        self._under_way = self._committer.submit(finish)

    def wait(self) -> None:
        if self._under_way:
            self._under_way.result()

    def raise_if_failed(self) -> None:
        if self._under_way and self._under_way.done():
            self._under_way.result()

    def _commit(self, step: int) -> None:
        if self._ranks.is_first:
            files.commit_folder(self._folder.checkpoint(step))
            for older in files.numbered_folders(self._folder.checkpoints)[: -self._keep]:
                files.remove_folder(self._folder.checkpoint(older))
