"""What `run`, `eval` and the one-role commands do: claim the run folder, then supervise."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.cli.progress import Messages, progress_view
from orchestrator.status import ENDED, Status, recorded_status, write_status
from orchestrator.supervisor import launches
from orchestrator.supervisor.supervisor import Supervisor, role_locks
from paceline.config.resolved import from_toml, to_toml
from paceline.config.schema import Config
from paceline.config.tree import ConfigError
from paceline.role import Fatal
from paceline.runfolder.files import write_atomically
from paceline.runfolder.layout import RunFolder
from paceline.runfolder.registry import Role


def run_all(config: Config) -> None:
    roles: set[Role] = {"orchestrator", "trainer"} if config.train.envs else {"orchestrator"}
    with claimed(config, roles) as (config_file, locks), _keeping_training_state(config):
        workers = config.inference.workers if config.samples_for_itself else 0
        wanted = [launches.worker(config, config_file, index) for index in range(workers)]
        if config.train.envs:
            wanted.append(launches.trainer(config, config_file))
        wanted.append(launches.orchestrator(config_file))
        with progress_view(config) as view:
            ending = Supervisor(config, wanted, view, keeps_logs=True).run(locks)
        view.conclude(ending)


def run_one(config: Config, role: Role, index: int = 0) -> None:
    with claimed(config, {role}) as (config_file, locks):
        if role == "orchestrator":
            launch = launches.orchestrator(config_file)
        elif role == "trainer":
            launch = launches.trainer(config, config_file)
        else:
            launch = launches.worker(config, config_file, index)
        Supervisor(config, [launch], Messages(), keeps_logs=False).run(locks)


@contextmanager
def _keeping_training_state(config: Config) -> Iterator[None]:
    """An eval of an unfinished run must not make that run look done."""
    folder = RunFolder(config.run.dir)
    before, was_trained = (
        recorded_status(folder),
        bool(from_toml(folder.resolved_config.read_bytes()).train.envs),
    )
    try:
        yield
    finally:
        if not config.train.envs and before.state != "done" and was_trained:
            write_status(
                folder, before if before.state in ENDED else Status(state="stopped", step=before.step)
            )


@contextmanager
def claimed(config: Config, roles: set[Role]) -> Iterator[tuple[Path, list[int]]]:
    """The file from which children read the config, and the roles' locks."""
    folder = RunFolder(config.run.dir)
    try:
        folder.claim(config)
    except (Fatal, OSError) as error:
        raise ConfigError(f"run.dir: {error}") from None
    with role_locks(folder, roles) as locks:
        if "orchestrator" in roles and (config.train.envs or not folder.resolved_config.exists()):
            write_atomically(folder.resolved_config, to_toml(config).encode())
        config_file = folder.live / f"config-{uuid.uuid4().hex}.toml"
        write_atomically(config_file, to_toml(config).encode(), durable=False)
        try:
            yield config_file, locks
        finally:
            config_file.unlink(missing_ok=True)
