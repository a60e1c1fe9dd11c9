"""`paceline serve`: workers and a gateway, in a scratch run folder that holds only their addresses."""

import os
import secrets
import shlex
import tempfile
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from orchestrator.cli.config_checks import ALL_ROLES, checked_config
from orchestrator.cli.progress import StderrView
from orchestrator.cli.run import claimed, inference_specs
from orchestrator.cli.targets import sort_targets
from orchestrator.cli.weights_of import weights_of
from orchestrator.results.kept import split_reference
from orchestrator.results.status import recorded_status
from orchestrator.runner.gateway import API_KEY_VARIABLE
from orchestrator.supervisor import process_specs
from orchestrator.supervisor.supervisor import Supervisor
from paceline._core.addresses import is_loopback
from paceline._core.config.schema import Config
from paceline._core.config.tree import ConfigError
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.settings import recorded_config
from paceline._core.runfolder.versions import newest_version


class _Announcer(StderrView):
    def __init__(self, config: Config, name: str) -> None:
        self._config, self._name = config, name
        self._url: str | None = None

    def refresh(self) -> None:
        url = recorded_status(RunFolder(self._config.run.dir)).url
        if url and url != self._url:
            self._url = url
            print(f"Serving {self._name} at {url}", flush=True)


def serve_model(arguments: Sequence[str], assignments: Sequence[str], on: str | None) -> None:
    targets = sort_targets(arguments, on)
    if not (arguments or on):
        raise ConfigError(
            "name a config, a model's folder, or a run's, as RUN_DIR, RUN_DIR@N or RUN_DIR@best"
        )
    with weights_of(targets) as (model, defaults):
        if not targets.configs:
            defaults["run"] = {"dir": "."}
            if targets.run and (trained := recorded_config(RunFolder(split_reference(targets.run)[0]))):
                defaults["model"]["max_length"] = trained.model.max_length
                defaults["inference"] = _engine_of(trained)
        config = checked_config(
            targets.configs, [*assignments, *model], purpose="serve", starts=ALL_ROLES, defaults=defaults
        )
        run = RunFolder(config.run.dir)
        if not model and (version := newest_version(run)):
            newest = shlex.quote(f"{run.path}@{version}")
            print(f"This is the model before training. For step {version} of the run, add: --on {newest}")
        _supervise(config, targets.run or config.model.name)


def _engine_of(config: Config) -> dict[str, Any]:
    """Never the run's ports or GPUs, which it may be using."""
    vllm: dict[str, Any] = {"tensor_parallel": config.inference.vllm.tensor_parallel}
    vllm |= {"command": config.inference.vllm.command} if config.inference.vllm.command else {}
    return {"engine": config.inference.engine, "vllm": vllm}


def _supervise(config: Config, name: str) -> None:
    if not os.environ.get(API_KEY_VARIABLE) and not is_loopback(config.gateway.host):
        os.environ[API_KEY_VARIABLE] = key = f"sk-{secrets.token_hex(16)}"
        print(f"API key: {key} (set {API_KEY_VARIABLE} to choose your own)", flush=True)
    with tempfile.TemporaryDirectory(prefix="paceline-serve-") as scratch:
        config = replace(config, run=replace(config.run, dir=scratch))
        with claimed(config, {"orchestrator"}) as (config_file, locks):
            wanted = [*inference_specs(config, config_file), process_specs.gateway(config_file, name)]
            Supervisor(config, lambda: wanted, _Announcer(config, name), keeps_logs=False).run(locks)
