"""Opens the run's ledger, checks it against the weights on disk, and reads batches from it."""

from collections.abc import Callable

import msgspec

from orchestrator.results.ledger import journal
from orchestrator.results.ledger.array_files import obsolete_array_files, read_arrays, remove_files
from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.ledger import Ledger
from orchestrator.results.ledger.payloads import read_record
from orchestrator.runner.samples import samples_of
from paceline._core import wire
from paceline._core.errors import FatalError
from paceline._core.process.background import BackgroundJob
from paceline._core.records import GroupRecord, attach_arrays
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import newest_version, read_manifest


class RunStore:
    """The open ledger. It is used only on `thread`, so that a slow disk never blocks the event loop."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.held_out_at: Callable[[int], dict[str, list[wire.Sample]]] = lambda step: {}
        """By env, the demonstrations whose loss the trainer is to measure after a step."""
        self.thread = BackgroundJob()
        self._cleanup = BackgroundJob()

    async def open(self) -> int:
        """Returns the last finished step."""
        return await self.thread.call(self._open)

    async def close(self) -> None:
        await self.thread.call(self.ledger.close)
        await self._cleanup.finished()

    async def remove_old_arrays(self, keep_checkpoints: int) -> None:
        """Starts to delete the per-token arrays of the steps that can no longer be replayed."""
        if paths := await self.thread.call(obsolete_array_files, self._folder, self.ledger, keep_checkpoints):
            self._cleanup.start(remove_files, paths)

    async def stream_item(self, position: wire.Position) -> tuple[bytes, wire.Position] | None:
        """The trainer's message at `position`, and the position after it. None if there is none yet."""
        return await self.thread.call(self._stream_item, position)

    async def groups_after(self, group_id: int, limit: int) -> list[Group]:
        return await self.thread.call(self.ledger.groups_after, group_id, limit)

    def _open(self) -> int:
        self.ledger = Ledger.own(self._folder.ledger)
        journal.rewrite(self._folder.metrics, self.ledger.step_lines())
        journal.rewrite(self._folder.evals, self.ledger.eval_lines())
        recorded, published = self.ledger.trained_steps(), newest_version(self._folder)
        if published < recorded:
            raise FatalError(
                f"{self._folder.version(recorded)} is missing: it holds the run's newest weights"
            )
        if published > self.ledger.sealed_steps():
            raise FatalError(
                f"{self._folder.ledger} is missing or out of date: it does not know step {published}"
            )
        return recorded

    def _stream_item(self, position: wire.Position) -> tuple[bytes, wire.Position] | None:
        item: wire.StreamItem
        if group := self.ledger.group_at(position.step, position.index):
            item = wire.GroupSamples(position, samples_of(self._record_with_arrays(group.id)))
        elif position.step <= self.ledger.sealed_steps():
            item = wire.EndOfBatch(position, self._earlier_lr(position.step), self.held_out_at(position.step))
        else:
            return None
        return msgspec.msgpack.encode(item), item.following

    def _record_with_arrays(self, group_id: int) -> GroupRecord:
        record = read_record(self._folder, group_id)
        if record.has_array_file and (arrays := read_arrays(self._folder, group_id)):
            attach_arrays(record, arrays)
        return record

    def _earlier_lr(self, step: int) -> float | None:
        if line := self.ledger.step_line(step):
            return line.lr
        if step <= newest_version(self._folder):  # published, and not yet recorded
            return read_manifest(self._folder, step).result.lr
        return None
