"""eval-definitions.json and train-definitions.json: what an env was when each group was admitted."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from orchestrator.results.evals.fingerprint import EnvFingerprint
from orchestrator.results.ledger.group import Group
from paceline._core.config.losses import divides_by_std
from paceline._core.config.schema import Config, EnvConfig, EvalEnvConfig
from paceline._core.config.secrets import MASK, masked
from paceline._core.runfolder.files import reporting_damage, write_atomically
from paceline._core.runfolder.layout import RunFolder
from paceline._core.task import Split

# These decide whether an episode fails, how soon it ends or how it is shown, but never its reward.
_IGNORED_KEYS = {
    *("setup_timeout_s", "score_timeout_s", "cleanup_timeout_s"),
    *("concurrency", "max_concurrency", "api_key_env", "report_by"),
}


class Definition(msgspec.Struct, kw_only=True):
    """What an env was at one time: its class, settings, code and tasks."""

    first_group: int
    """It holds for its env's groups from this id on, until the next one."""
    kind: str
    """The config's `env`, without a file's path."""
    settings: dict[str, str]
    """By key, a digest of each value that is not the default. Secrets are left out."""
    fingerprint: EnvFingerprint = msgspec.field(name="profile")  # its key in run folders

    def changes_from(self, earlier: "Definition") -> list[str]:
        keys = self.settings.keys() | earlier.settings.keys()
        changes = sorted(key for key in keys if self.settings.get(key) != earlier.settings.get(key))
        if self.kind != earlier.kind:
            return ["env", *changes]
        now, was = self.fingerprint, earlier.fingerprint
        scorer = "its revision" if ":" in self.kind else "Paceline's scorer"
        differs = {
            "its code": now.code != was.code,
            scorer: now.revision != was.revision,
            "its tasks": not now.has_tasks_of(was),
        }
        return changes + [name for name in differs if differs[name]]


class Definitions:
    """The history of each env's definition, kept in the run folder."""

    def __init__(self, folder: RunFolder, split: Split = "eval") -> None:
        self._path = folder.path / f"{split}-definitions.json"
        self._by_env: dict[str, list[Definition]] = {}
        with suppress(FileNotFoundError), reporting_damage(self._path, "reuse results unchecked"):
            self._by_env = msgspec.json.decode(self._path.read_bytes(), type=dict[str, list[Definition]])

    def of(self, group: Group) -> Definition | None:
        """The definition that a group was played under. The first also covers any groups before it."""
        history = self._by_env.get(group.env, [])
        candidates = [*history[:1], *(each for each in history if each.first_group <= group.id)]
        return candidates[-1] if candidates else None

    def newest(self, env: str) -> Definition | None:
        return next(reversed(self._by_env.get(env, [])), None)

    def is_known(self, group: Group) -> bool:
        return any(each.first_group <= group.id for each in self._by_env.get(group.env, ()))

    def repeats(self) -> dict[str, dict[int, int]]:
        """`EnvFingerprint.repeats` of each env as it is now."""
        return {env: history[-1].fingerprint.repeats for env, history in self._by_env.items()}

    def adopt(self, definitions: dict[str, Definition]) -> None:
        for env, definition in definitions.items():
            history = self._by_env.setdefault(env, [])
            if not history or definition.changes_from(history[-1]):
                # The first stays, for the groups that came before it.
                history[1:] = [each for each in history[1:] if each.first_group < definition.first_group]
                history.append(definition)
            for each in history:
                each.fingerprint.report_by = definition.fingerprint.report_by
                if each.fingerprint.has_tasks_of(definition.fingerprint):
                    each.fingerprint.repeats = definition.fingerprint.repeats
        write_atomically(self._path, msgspec.json.encode(self._by_env))


def define_training(config: Config, name: str, fingerprint: EnvFingerprint, first_group: int) -> Definition:
    """A training env's definition. It includes `train.advantage`, since groups store their advantages."""
    env = config.train.envs[name]
    teacher = env.teacher and replace(env.teacher, url=None)  # a server may move
    # The keys that choose the groups do not change one that has been played.
    choosing = ("weight", "weight_schedule", "curriculum", "group_size", "held_out_tasks")
    defaults = type(env)(env=env.env)
    env = replace(env, teacher=teacher, **{key: getattr(defaults, key) for key in choosing})
    definition = define(config, env, fingerprint, first_group)
    advantage = msgspec.to_builtins(config.train.advantage) | {"divide_by_std": divides_by_std(config)}
    advantage["function"] = advantage["function"] and Path(advantage["function"]).name
    chosen = {key: value for key, value in advantage.items() if value}
    definition.settings.update(_digests(chosen, ("train", "advantage")))
    return definition


def define(config: Config, env: EnvConfig, fingerprint: EnvFingerprint, first_group: int) -> Definition:
    blank = Config(run=config.run, model=type(config.model)(name=config.model.name))
    defaults = _settings(blank, type(env)(env=env.env))
    settings = {key: value for key, value in _settings(config, env).items() if defaults.get(key) != value}
    file, _, kind = env.env.rpartition(":")
    return Definition(
        first_group=first_group,
        kind=f"{Path(file).name}:{kind}" if file.endswith(".py") else env.env,
        settings=settings,
        fingerprint=fingerprint,
    )


def _settings(config: Config, env: EnvConfig) -> dict[str, str]:
    tree = msgspec.structs.asdict(env) | {"env": None, "every": None, "sampling": config.sampling(env)}
    if not (isinstance(env, EvalEnvConfig) and env.endpoint):
        tree["renderer"] = config.renderer
        tree["model"] = {"max_length": config.model.max_length, "dtype": config.model.dtype}
    return dict(_digests(masked(msgspec.to_builtins(tree)), ()))


def _digests(value: Any, key: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name in value.keys() - _IGNORED_KEYS:
            yield from _digests(value[name], (*key, name))
    elif value not in (None, MASK):
        data = msgspec.msgpack.encode(value, order="deterministic")
        yield ".".join(key), hashlib.sha256(data).hexdigest()[:16]
