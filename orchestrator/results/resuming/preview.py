"""What a resume says before it acts: the settings that differ, and what follows from them."""

from collections.abc import Iterator, Sequence

from orchestrator.results.resuming.differences import Difference, differences, shown
from orchestrator.results.resuming.record import trained_config
from paceline._core.config.schema import Config
from paceline._core.config.secrets import masked
from paceline._core.config.tree import ConfigError, dotted
from paceline._core.runfolder.files import numbered_folders
from paceline._core.runfolder.kept_steps import marked_steps
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.settings import live_config, live_keys, value_of
from paceline._core.runfolder.step_settings import History, StepSettings
from paceline._core.runfolder.versions import newest_checkpoint, newest_version


def preview(config: Config) -> list[str]:
    """The lines to print. Raises `ConfigError` if the config asks for training that cannot take place."""
    folder = RunFolder(config.run.dir)
    if not (config.train.envs and (earlier := trained_config(folder))):
        return []
    step, found = newest_version(folder), differences(earlier, config)
    if step < config.run.steps:
        return _describe_resume(folder, config, found)
    _refuse_other_training(folder, config, found)
    ending = f"Nothing to train: {folder.path} has reached step {step}, and its record stays as it is."
    return [*_listed(found), ending]


def trainer_preview(config: Config) -> list[str]:
    """The lines for a trainer that is started alone. Never refuses: it may have a last step to save."""
    folder = RunFolder(config.run.dir)
    if not (earlier := trained_config(folder)):
        return []
    if newest_checkpoint(folder) >= config.run.steps:
        return [f"Nothing to train: {folder.path} has reached step {newest_version(folder)}."]
    found = [each for each in differences(earlier, config) if each.key[0] in ("run", "model", "trainer")]
    return _describe_resume(folder, config, found)


def _refuse_other_training(folder: RunFolder, config: Config, found: list[Difference]) -> None:
    """Refuses new training settings for a finished run, whose scores would seem to come from them."""
    step = newest_version(folder)
    unused = [str(each) for each in found if each.affects_training] + _loss_edits(folder, config)
    if step > config.run.steps:
        unused.append(f"run.steps: {config.run.steps}, which the run has passed; use {step} to end it")
    if unused:
        raise ConfigError(
            f"run.dir: nothing was trained and nothing has changed: {folder.path} has reached step {step} "
            "with other settings.\n"
            + "".join(f"  {text}\n" for text in unused)
            + f"Set run.dir to a new folder to train with these, or run.steps above {step} to go on."
        )


def _describe_resume(folder: RunFolder, config: Config, found: list[Difference]) -> list[str]:
    step, saved = newest_version(folder), newest_checkpoint(folder)
    lines = _listed([*found, *_loss_edits(folder, config)])
    if lines:
        lines.append(f"The changes begin at step {step + 1}.")
    if saved < step:
        steps = f"Step {step} is" if step == saved + 1 else f"Steps {saved + 1} to {step} are"
        lines.append(f"{steps} in no checkpoint, and will be replayed with the settings of that time.")
    keys = {dotted(each.key) for each in found}
    if "run.steps" in keys and config.trainer.schedule.decay != "none":
        lines.append(f"The learning rate moves to a schedule that decays until step {config.run.steps}.")
    checkpoints, keep = numbered_folders(folder.checkpoints), config.trainer.keep_checkpoints
    kept = marked_steps(folder)
    displaced = [each for each in checkpoints[: max(0, len(checkpoints) + 1 - keep)] if each not in kept]
    if len(displaced) > 1 or (displaced and "trainer.keep_checkpoints" in keys):
        doomed = ", ".join(map(str, displaced))
        lines.append(
            f"Warning: with trainer.keep_checkpoints = {keep}, the first save of a new step deletes the "
            f"checkpoints of these steps: {doomed}. To keep them, stop before step {step + 1} and raise it."
        )
    return [*lines, *_live_changes(config)]


def _listed(found: Sequence[Difference | str]) -> list[str]:
    return ["This differs from the run so far:", *(f"  {each}" for each in found)] if found else []


def _loss_edits(folder: RunFolder, config: Config) -> list[str]:
    step = newest_version(folder)
    was = History.planned(folder, config, step + 1).period_of(max(1, step)).settings
    now = StepSettings.of(config)
    is_edited = was.loss.name == now.loss.name and was.loss_code != now.loss_code
    return [f"the code of {now.loss.name}"] if is_edited else []


def _live_changes(config: Config) -> Iterator[str]:
    live = live_config(config)
    for key in live_keys(config):
        if (value := value_of(live, key)) != value_of(config, key):
            yield f"{dotted(key)} stays at {shown(masked(value))}, which `paceline set` gave it."
