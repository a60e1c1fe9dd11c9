"""`paceline run`, `eval` and the one-role commands: claim the run folder, then supervise the roles."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from orchestrator.cli.eval_summary import newest_lines
from orchestrator.cli.progress import StderrView, progress_view
from orchestrator.results.evals.reuse import begin_command
from orchestrator.results.resuming import record
from orchestrator.results.resuming.preview import preview, trainer_preview
from orchestrator.results.status import ENDED, State, Status, recorded_status, write_status
from orchestrator.supervisor import process_specs
from orchestrator.supervisor.child import ProcessSpec
from orchestrator.supervisor.supervisor import Supervisor, role_locks
from orchestrator.supervisor.unnamed_file import config_for_children
from paceline._core.config.schema import Config
from paceline._core.config.tree import ConfigError
from paceline._core.errors import FatalError
from paceline._core.runfolder.continuity import check_model
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.registry import Role
from paceline._core.runfolder.settings import live_config
from paceline._core.runfolder.versions import newest_version


def run_all(config: Config) -> None:
    """Runs every role on this machine, for `paceline run` and `eval`."""
    roles = {"orchestrator", "workers"}
    if config.train.envs:
        roles.add("trainer")
    with claimed(config, roles) as (config_file, locks), _keeping_training_state(config):

        def wanted() -> list[ProcessSpec]:
            live = live_config(config)
            trainers = (
                [process_specs.trainer(live, config_file, with_workers=True)] if config.train.envs else []
            )
            samplers = [*inference_specs(live, config_file), *process_specs.teachers(config, config_file)]
            return [*samplers, *trainers, process_specs.orchestrator(config_file)]

        with progress_view(config) as view:
            ending = Supervisor(config, wanted, view, keeps_logs=True).run(locks)
        view.show_ending(ending)
        if failure := _failure_of_evals(config, ending):
            folder = RunFolder(config.run.dir)
            write_status(folder, Status(state="failed", step=recorded_status(folder).step, error=failure))
            raise FatalError(failure)


def run_one(config: Config, role: Role, index: int = 0) -> None:
    """Runs one role. `index` is the worker's number, or the trainer's node."""
    lock = f"{role}-{index}" if index else role
    with claimed(config, [] if role == "worker" else [lock]) as (config_file, locks):
        if role == "orchestrator":
            wanted = [*process_specs.teachers(config, config_file), process_specs.orchestrator(config_file)]
        elif role == "trainer":
            wanted = [process_specs.trainer(config, config_file, index)]
            if index == 0:
                wanted += process_specs.sender(config, config_file)
        else:
            wanted = [process_specs.worker(config, config_file, index, with_trainer=False)]
        is_secondary = role == "worker" or index > 0
        supervisor = Supervisor(
            config, lambda: wanted, StderrView(), keeps_logs=False, is_secondary=is_secondary
        )
        ending = supervisor.run(locks)
        if role == "orchestrator" and (failure := _failure_of_evals(config, ending)):
            raise FatalError(failure)  # the state stays "done", which is the workers' cue to exit


def inference_specs(config: Config, config_file: Path) -> list[ProcessSpec]:
    """The processes of the workers, and of the weight sender if there is one."""
    if not config.needs_workers:
        return []
    count, trains = config.inference.workers, bool(config.train.envs)
    workers = [process_specs.worker(config, config_file, i, with_trainer=trains) for i in range(count)]
    return workers + process_specs.sender(config, config_file)


def _failure_of_evals(config: Config, ending: State) -> str | None:
    """The error for a command that only evaluates, if some env has not one finished episode."""
    lines = newest_lines(config) if ending == "done" and not config.train.envs else []
    if not (failed := [line for line in lines if line.errors == line.episodes]):
        return None
    return (
        f"every episode of {', '.join(line.env for line in failed)} failed, such as with: "
        f"{failed[0].first_error}\nRun the same command again to retry."
    )


@contextmanager
def _keeping_training_state(config: Config) -> Iterator[None]:
    """Restores the status after an eval, which must not make a training run look done or failed."""
    folder = RunFolder(config.run.dir)
    before, was_trained = recorded_status(folder), record.trained_config(folder) is not None
    try:
        yield
    finally:
        if not config.train.envs and was_trained:
            stopped = Status(state="stopped", step=before.step)
            write_status(folder, before if before.state in ENDED else stopped)


@contextmanager
def _keeping_state_if_idle(folder: RunFolder, has_all_roles: bool) -> Iterator[None]:
    """Restores the status if no step was taken, and the command was refused or the run was already done."""
    before, step = recorded_status(folder), newest_version(folder)

    def restore() -> None:
        was_refused = before.state in ("done", "stopped") and not record.was_accepted(folder)
        was_finished = before.state == "done" and step > 0
        if (was_refused or was_finished) and newest_version(folder) == step:
            write_status(folder, before)

    try:
        yield
    except Exception:
        with suppress(OSError):  # a full disk must not hide the cause
            restore()
        raise
    if has_all_roles:  # others would take "done" as their cue to exit, though we may only have been evicted
        restore()


def claim_folder(config: Config) -> RunFolder:
    folder = RunFolder(config.run.dir)
    try:
        folder.claim(config)
        check_model(folder, config)
    except (FatalError, OSError) as error:
        raise ConfigError(f"run.dir: {error}") from None
    return folder


@contextmanager
def claimed(config: Config, roles: Collection[str]) -> Iterator[tuple[Path, list[int]]]:
    """Claims the run folder and previews a resume. Yields the children's config file and the roles' locks."""
    folder = claim_folder(config)
    with role_locks(folder, roles) as locks, ExitStack() as stack:
        if "orchestrator" in roles:
            record.record_if_trained(folder)  # the last command may have been killed before it could
            for line in preview(config):
                print(line, flush=True)
            record.propose(folder, config)
            begin_command(folder, retries_failures=not config.train.envs)
            stack.enter_context(_keeping_state_if_idle(folder, has_all_roles="workers" in roles))
        elif "trainer" in roles:
            for line in trainer_preview(config):
                print(line, flush=True)
        with config_for_children(config) as config_file:
            yield config_file, locks
