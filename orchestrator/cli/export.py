"""`paceline export`: copies the weights of one of a run's steps to a Hugging Face folder."""

import shutil
import subprocess
import uuid
from contextlib import ExitStack
from pathlib import Path

from orchestrator.cli.export_description import describe_adapter, describe_export
from orchestrator.results.kept import step_is_gone
from orchestrator.results.step_files import open_step
from paceline._core.config.tree import ConfigError
from paceline._core.errors import FatalError
from paceline._core.hub import model_folder
from paceline._core.model_description import MANIFEST, TEXT_FILES
from paceline._core.process.children import python_command
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.open_files import OpenFiles, copy_file, link_or_copy
from paceline._core.runfolder.versions import ADAPTER_FILES, StoredVersions, newest_version


def export_weights(
    folder: RunFolder, target: Path, adapter: bool = False, *, step: int | None = None, may_link: bool = False
) -> int:
    """Exports a step, by default the newest, and returns its number. `target` appears whole or not at all.

    `may_link` is for a folder of our own, whose weights nobody will edit in place.
    """
    if adapter and step == 0:
        raise ConfigError("step 0 is the model before training, so it has no adapter")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{target} already exists and is not an empty folder; choose another")
    with ExitStack() as stack:
        whole, sources, patches = _open_weights(folder, step, stack)
        version = whole + len(patches)
        if patches:
            sources |= {name: patches[-1][name] for name in ADAPTER_FILES if name in patches[-1]}
        if adapter and not sources.keys() >= ADAPTER_FILES.keys():
            raise ConfigError(f"{folder.path} was not trained with trainer.lora, so it has no adapter")
        is_new = not target.exists()
        staging = (target.absolute().parent if is_new else target) / f".partial-{uuid.uuid4().hex}"
        staging.mkdir(parents=True)
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        for name, source in sources.items():
            if exported := _exported_name(name, adapter):
                stays_as_it_is = name.endswith(".safetensors") and not patches
                transfer = link_or_copy if may_link and stays_as_it_is else copy_file
                transfer(source, staging / exported)
        if patches and not adapter and (problem := _apply_patches(patches, staging)):
            raise _not_rebuilt(folder, version, whole, problem)
        describe_export(folder, version, staging)
        if adapter:
            describe_adapter(staging)
        if is_new:
            staging.rename(target)
        else:  # it may be a mount point or someone's current folder, so it cannot be replaced
            for path in list(staging.iterdir()):
                path.rename(target / path.name)
    return version


def _exported_name(name: str, adapter: bool) -> str | None:
    """The exported name of a version's file, or None if this kind of export leaves it out."""
    if name in ADAPTER_FILES:
        return ADAPTER_FILES[name] if adapter else None
    return None if name == MANIFEST or (adapter and ".safetensors" in name) else name


def _apply_patches(patches: list[OpenFiles], export: Path) -> str | None:
    """Returns what went wrong, if anything."""
    scratch = export / ".patches"
    for number, files in enumerate(patches):
        for name, source in files.items():
            copy_file(source, scratch / str(number) / name)
    # In a process of its own, since the orchestrator never imports torch.
    folders = (scratch / str(number) for number in range(len(patches)))
    command = python_command("paceline._core.models.patches.rebuilding", export, *folders)
    ended = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    shutil.rmtree(scratch, ignore_errors=True)
    last_line = ended.stderr.strip().rpartition("\n")[2] if ended.returncode > 0 else ""
    return (last_line or f"applying them ended with code {ended.returncode}") if ended.returncode else None


def _not_rebuilt(folder: RunFolder, version: int, whole: int, problem: str) -> FatalError:
    advice = f" {folder.version(whole)} holds version {whole} whole." if whole else ""
    return FatalError(f"version {version} cannot be rebuilt from its patches: {problem}.{advice}")


def _open_weights(
    folder: RunFolder, step: int | None, stack: ExitStack
) -> tuple[int, OpenFiles, list[OpenFiles]]:
    """The last whole version up to the step, its files, and those of the patches since."""
    if step == 0:
        return 0, _open_base_model(folder, stack), []
    while version := step or newest_version(folder):
        if opened := open_step(folder, version, stack):
            return version - len(opened) + 1, opened[0], opened[1:]
        if step:
            raise step_is_gone(folder, step)
        if (stored := StoredVersions(folder)).newest == version:
            raise _not_rebuilt(folder, version, stored.newest_whole(version), "one of them is missing")
    raise FatalError(f"{folder.path} has no weights yet: no step has finished")


def _open_base_model(folder: RunFolder, stack: ExitStack) -> OpenFiles:
    base = model_folder(folder.identity().model)
    paths = {path for pattern in (*TEXT_FILES, "*.safetensors") for path in base.glob(pattern)}
    return {path.name: stack.enter_context(path.open("rb")) for path in paths}
