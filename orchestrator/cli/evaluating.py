"""`paceline eval`: works out which weights to score, with which envs, and in which folder."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.cli.config_checks import ALL_ROLES, checked_config
from orchestrator.cli.export import export_weights
from orchestrator.cli.run import run_all
from orchestrator.cli.targets import Targets, own_config, path_assignment, sort_targets
from orchestrator.cli.weights_of import inherited_settings
from orchestrator.results.kept import read_reference, require_step
from orchestrator.results.resuming.record import trained_config
from orchestrator.results.status import is_running
from paceline._core.config.loading import parse_config
from paceline._core.config.tree import ConfigError
from paceline._core.errors import FatalError
from paceline._core.runfolder.files import Locked, exclusive_lock, remove_partial_folders
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import is_there
from paceline._core.runfolder.parent import Origin, evaluated_in


def evaluate(arguments: Sequence[str], assignments: Sequence[str], on: str | None) -> None:
    targets = sort_targets(arguments, on)
    files = targets.configs
    if targets.run and (files or on or targets.names_a_step or _is_training(RunFolder(targets.run))):
        _evaluate_step(targets.run, files, assignments)
    elif targets.run and (origin := evaluated_in(RunFolder(targets.run))):
        in_place = [path_assignment("run.dir", targets.run), *assignments]
        _evaluate_step(str(origin), [own_config(RunFolder(targets.run))], in_place)
    else:
        files, implied = _implied_by(targets, assignments)
        run_all(checked_config(files, [*implied, *assignments], purpose="eval", starts=ALL_ROLES))


def _is_training(folder: RunFolder) -> bool:
    return is_running(folder) and trained_config(folder) is not None


def _implied_by(targets: Targets, assignments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The config files, and the assignments that a folder among the arguments stands for."""
    if targets.run:
        return [own_config(RunFolder(targets.run))], [path_assignment("run.dir", targets.run)]
    if not targets.configs:
        example = f"paceline eval suite.toml {targets.model or 'my-export'}"
        raise ConfigError(f"name a config with the envs to evaluate on, as in `{example}`")
    if not targets.model:
        return targets.configs, []
    model = path_assignment("model.name", targets.model)
    folder = _results_folder(targets.configs, model, assignments, Path(targets.model).resolve().name)
    return targets.configs, [model, path_assignment("run.dir", folder.path)]


def _evaluate_step(reference: str, files: list[str], assignments: Sequence[str]) -> None:
    """The run is only read, so it may be training meanwhile. The results get a folder of their own."""
    run, step = read_reference(reference)
    require_step(run, step)
    origin, defaults = Origin.of(run, step), inherited_settings(run)
    files, name = files or [own_config(run)], f"{run.path.resolve().name}-{step}"
    base = path_assignment("model.name", run.path)  # it stands in until the weights have a place
    folder = _results_folder(files, base, assignments, name, run)
    _require_free(folder, origin)
    model = folder.path / "model"
    fixed = [path_assignment("model.name", model), path_assignment("run.dir", folder.path)]
    with _holding(folder, model, origin):
        export_weights(run, model, step=step, may_link=True)
        config = checked_config(
            files, [*assignments, *fixed], purpose="eval", starts=ALL_ROLES, defaults=defaults
        )
        run_all(config)


def _results_folder(
    files: Sequence[str], model: str, assignments: Sequence[str], name: str, run: RunFolder | None = None
) -> RunFolder:
    """The config's `run.dir`, if that was chosen for these weights. Else one that is named after them."""
    parsed = parse_config(files, [*assignments, model], purpose="eval")
    folder = RunFolder(parsed.whole.run.dir)
    chosen = parsed.tree.find(("run", "dir"))
    if chosen and chosen.source.name == "--set":
        return folder
    if run and (folder.path.resolve() == run.path.resolve() or files[0] == str(run.resolved_config)):
        return RunFolder(run.path.resolve().with_name(f"eval-{name}"))
    is_default = folder.path == Path.cwd().resolve() / "runs" / Path(files[0]).stem
    if is_default or parsed.whole.train.envs or trained_config(folder):
        return RunFolder(folder.path.with_name(f"{folder.path.name}-{name}"))
    return folder


def _require_free(folder: RunFolder, origin: Origin) -> None:
    earlier = evaluated_in(folder)
    if earlier and (earlier.id, earlier.step) == (origin.id, origin.step):
        return
    if is_there(folder.identity_file):
        what = f"the scores of {earlier}" if earlier else "another run"
        raise ConfigError(f"run.dir: {folder.path} holds {what}. Set run.dir to a new folder.")
    if not earlier and is_there(folder.path / "model"):
        raise ConfigError(
            f"run.dir: {folder.path} is not a run folder, but already has model. Choose another."
        )


@contextlib.contextmanager
def _holding(folder: RunFolder, model: Path, origin: Origin) -> Iterator[None]:
    """The weights are there only while the command runs, but always at one path, so that it can resume."""
    is_new = not folder.path.exists()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(exclusive_lock(folder.lock("model")))
        except Locked:
            raise FatalError(f"{folder.path} is in use: its eval is already running") from None
        origin.write(folder.evaluated_file)
        shutil.rmtree(model, ignore_errors=True)
        remove_partial_folders(folder.path)
        try:
            yield
        finally:
            for weights in model.glob("*.safetensors"):  # the viewer still needs the tokenizer
                weights.unlink()
            if is_new and not is_there(folder.identity_file):
                shutil.rmtree(folder.path, ignore_errors=True)
