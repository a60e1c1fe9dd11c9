"""Which of a config's envs `paceline play` may mean, and who answers in each."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from orchestrator.runner.envs import source_split
from paceline._core.config.loading import ParsedConfig, parse_config
from paceline._core.config.schema import Config, EndpointConfig, EnvConfig, EvalEnvConfig
from paceline._core.config.tree import ConfigError, hint
from paceline._core.task import Split


@dataclass(frozen=True)
class Request:
    """What the command line asks for."""

    env: str | None
    split: Split | None
    task: str | None
    endpoint: EndpointConfig | None
    ignores_endpoints: bool
    """Whether the policy or a file answers even in an env that has an endpoint."""


@dataclass(frozen=True)
class Choice:
    """An env of the config, with the split to play it on."""

    table: Split
    name: str
    settings: EnvConfig
    split: Split
    endpoint: EndpointConfig | None

    def __str__(self) -> str:
        whose = "" if self.tasks_split == self.table else f" ({self.tasks_split} split)"
        return f"{self.table}.envs.{self.name}{whose}"

    @property
    def tasks_split(self) -> Split:
        return source_split(self.split, self.settings) if self.split == self.table else self.split

    @property
    def is_sft(self) -> bool:
        return getattr(self.settings, "objective", None) == "sft"

    @property
    def for_client(self) -> EvalEnvConfig:
        """The settings as the renderer client takes them: only an eval env can have an endpoint."""
        shared = {name: getattr(self.settings, name) for name in EnvConfig.__struct_fields__}
        return EvalEnvConfig(**shared, endpoint=self.endpoint)

    def alone_in(self, config: Config) -> Config:
        """The config without its other envs."""
        envs: dict[str, dict[str, EnvConfig]] = {"train": {}, "eval": {}}
        if isinstance(self.settings, EvalEnvConfig):
            envs["eval"][self.name] = replace(self.settings, endpoint=self.endpoint)
        else:
            envs["train"][self.name] = self.settings
        train, evals = replace(config.train, envs=envs["train"]), replace(config.eval, envs=envs["eval"])
        return replace(config, train=train, eval=evals)


def load_choices(
    files: Sequence[str], assignments: Sequence[str], request: Request, defaults: Mapping[str, Any] = {}
) -> tuple[ParsedConfig, list[Choice]]:
    """The envs to look for the task in, in order. Without a task's id, that is just one."""
    parsed = parse_config(files, assignments, defaults=defaults)
    envs = parsed.checked().envs()
    if not envs:
        raise ConfigError(f"{files[0]}: there is no env to play; add one, such as [train.envs.mine]")
    names = dict.fromkeys(name for _, name in envs)
    if request.env is not None and request.env not in names:
        raise ConfigError(f"--env: the config has no env {request.env}{hint(request.env, names, 'it has')}")
    if (variable := request.endpoint and request.endpoint.api_key_env) and not os.environ.get(variable):
        raise ConfigError(f"--api-key-env: the environment variable {variable} is not set")
    named = {key: settings for key, settings in envs.items() if request.env in (None, key[1])}
    choices: list[Choice] = []
    splits: list[Split] = [request.split] if request.split else ["train", "eval"]
    for split in splits:
        # A split that has no env of its own is played with the other's.
        own = {key: settings for key, settings in named.items() if key[0] == split}
        for (table, name), settings in (own or named).items():
            choices.append(Choice(table, name, settings, split, _endpoint(settings, request)))
    choices.sort(key=lambda choice: choice.split != choice.table)
    return parsed, choices[:1] if request.task is None else choices


def _endpoint(settings: EnvConfig, request: Request) -> EndpointConfig | None:
    own: EndpointConfig | None = getattr(settings, "endpoint", None)
    if request.endpoint:  # the env's key is for its own address only
        return replace(request.endpoint, model=own and own.model)
    return None if request.ignores_endpoints else own
