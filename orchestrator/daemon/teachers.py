"""What the daemon knows of teachers: where the run's own are, and which groups wait for one."""

import asyncio

from orchestrator.results.ledger.group import Group
from paceline._core.config.schema import Config
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import registered


class TeacherWatch:
    """Runners score at the teachers themselves, and say when they cannot."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._models, self._folder = config.train.teacher_models, folder
        self.urls: dict[str, str] = {}
        self._waiting: dict[int, str] = {}

    @property
    def waiting_groups(self) -> int:
        return len(self._waiting)

    @property
    def missing(self) -> str | None:
        """What the oldest waiting group waits for."""
        return next(iter(self._waiting.values()), None)

    async def look(self) -> None:
        entries = await asyncio.to_thread(registered, self._folder, "teacher") if self._models else []
        by_index = {entry.index: entry.url for entry in entries if entry.url}
        self.urls = {model: by_index[index] for index, model in enumerate(self._models) if index in by_index}

    def note(self, group: Group, reason: str | None) -> None:
        if reason:
            self._waiting[group.id] = f"the teacher of {group.env} ({reason})"
        else:
            self._waiting.pop(group.id, None)
