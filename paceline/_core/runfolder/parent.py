"""parent.json and evaluated.json: another run's step, which a branch began from or an eval scores."""

from pathlib import Path

import msgspec

from paceline._core.runfolder.files import reporting_damage, write_atomically
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import read_if_there


class Origin(msgspec.Struct, frozen=True):
    """One step of one run."""

    run: str
    """The absolute path that its folder had."""
    id: str
    step: int

    @classmethod
    def of(cls, folder: RunFolder, step: int) -> "Origin":
        return cls(str(folder.path.resolve()), folder.identity().id, step)

    @classmethod
    def read(cls, path: Path) -> "Origin | None":
        if (data := read_if_there(path)) is None:
            return None
        with reporting_damage(path, "forget where these weights came from"):
            return msgspec.json.decode(data, type=cls)

    def write(self, path: Path) -> None:
        write_atomically(path, msgspec.json.encode(self))

    def __str__(self) -> str:
        return f"{self.run}@{self.step}"


def parent_of(folder: RunFolder) -> Origin | None:
    return Origin.read(folder.parent_file)


def evaluated_in(folder: RunFolder) -> Origin | None:
    """The step that `paceline eval --on` scored in this folder."""
    return Origin.read(folder.evaluated_file)


def base_step(folder: RunFolder) -> int:
    """The step that the folder's version 0 stands for. Add it to a version that is shown as a step."""
    origin = evaluated_in(folder)
    return origin.step if origin else 0
