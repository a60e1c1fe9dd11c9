"""`paceline export`."""

import shutil
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from paceline.config.tree import ConfigError
from paceline.process.role import Fatal
from paceline.runfolder.layout import RunFolder
from paceline.runfolder.versions import ADAPTER_FILES, MANIFEST, newest_version


def export_weights(folder: RunFolder, target: Path, adapter: bool = False) -> int:
    """The version that it wrote. `target` appears whole or not at all."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{target} already exists and is not an empty folder; choose another")
    with ExitStack() as stack:
        version, sources = _open_newest(folder, stack)
        if not adapter:
            sources = {name: source for name, source in sources.items() if name not in ADAPTER_FILES}
        elif sources.keys() >= ADAPTER_FILES.keys():
            sources = {exported: sources[name] for name, exported in ADAPTER_FILES.items()}
        else:
            raise ConfigError(f"{folder.path} was not trained with trainer.lora, so it has no adapter")
        is_new = not target.exists()
        staging = (target.absolute().parent if is_new else target) / f".partial-{uuid.uuid4().hex}"
        staging.mkdir(parents=True)
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        for name, source in sources.items():
            with (staging / name).open("wb") as copy:
                shutil.copyfileobj(source, copy, 16 << 20)
        if is_new:
            staging.rename(target)
        else:  # it may be a mount point or someone's current folder, so it cannot be replaced
            for name in sources:
                (staging / name).rename(target / name)
    return version


def _open_newest(folder: RunFolder, stack: ExitStack) -> tuple[int, dict[str, BinaryIO]]:
    """A live run deletes old versions, but a file that is open stays readable."""
    while version := newest_version(folder):
        try:
            paths = [path for path in folder.version(version).iterdir() if path.name != MANIFEST]
            sources: dict[str, BinaryIO] = {path.name: stack.enter_context(path.open("rb")) for path in paths}
        except FileNotFoundError:
            if newest_version(folder) == version:
                raise
        else:
            if folder.version(version).exists():
                return version, sources
    raise Fatal(f"{folder.path} has no weights yet: no step has finished")
