"""From files and `--set` to a checked config."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from paceline._core.config import rules
from paceline._core.config.copies import resolve_copies
from paceline._core.config.paths import anchor_paths
from paceline._core.config.schema import Config
from paceline._core.config.secrets import hidden_keys
from paceline._core.config.sources import read_assignment, read_file, read_settings
from paceline._core.config.tree import ConfigError, Node, Source
from paceline._core.config.typecheck import typed_config

NO_MODEL = "(none)"


@dataclass(frozen=True)
class ParsedConfig:
    """A config that has its types but is not yet checked, with the file that set each of its values."""

    whole: Config
    """With all of its envs, also those that the purpose does not play."""
    purpose: rules.Purpose
    tree: Node

    def checked(self, further_problems: Callable[[Config], Iterable[rules.Problem]] = lambda _: ()) -> Config:
        """The config for the purpose. `model.max_length` follows the model, once that is on this machine."""
        config = self.whole
        if self.purpose != "train":
            config = replace(config, train=replace(config.train, envs={}))
        if self.purpose == "serve":
            config = replace(config, eval=replace(config.eval, envs={}))
        model = config.model
        if not self.tree.find(("model", "max_length")) and (context := rules.model_context(model.name)):
            config = replace(config, model=replace(model, max_length=min(model.max_length, context)))
        self.refuse(
            [*rules.problems(config, self.purpose), *_lost_secrets(config), *further_problems(config)]
        )
        return config

    def refuse(self, problems: Iterable[rules.Problem]) -> None:
        """Raises `ConfigError` if there are any, naming for each the file that set its key."""
        if lines := [self.tree.problem(key, text) for key, text in dict.fromkeys(problems)]:
            raise ConfigError("\n".join(lines))


def parse_config(
    files: Sequence[str],
    assignments: Sequence[str] = (),
    *,
    purpose: rules.Purpose | None = None,
    needs_model: bool = True,
    defaults: Mapping[str, Any] = {},
    settings: Mapping[str, Any] = {},
) -> ParsedConfig:
    """Merges `defaults`, files, assignments and `settings`. By default, the envs decide the purpose."""
    first = Source(files[0] if files else "settings", Path.cwd())
    default_dir = {"run": {"dir": f"runs/{Path(first.name).stem}"}} if files else {"run": {}}
    layers = [Node.of(default_dir | {"model": {}}, first), Node.of(dict(defaults), first)]
    layers += [*map(read_file, files), *map(read_assignment, assignments), read_settings(settings)]
    merged = functools.reduce(Node.under, layers)
    is_suite = merged.find(("eval", "envs")) and not merged.find(("train", "envs"))
    if is_suite and not (needs_model or merged.find(("model", "name"))):
        merged = Node.of({"model": {"name": NO_MODEL, "max_length": 2**20}}, layers[0].source).under(merged)
    tree = anchor_paths(resolve_copies(Node(merged.value, layers[0].source)))
    config = _without_disabled_evals(typed_config(tree))
    if not purpose and config.train.envs:
        purpose = "train"
    return ParsedConfig(config, purpose or ("eval" if config.eval.envs else "serve"), tree)


def load_config(
    files: Sequence[str], assignments: Sequence[str] = (), *, purpose: rules.Purpose | None = None
) -> Config:
    """A config by its own rules alone. Commands use `checked_config`, which asks the envs too."""
    return parse_config(files, assignments, purpose=purpose).checked()


def _without_disabled_evals(config: Config) -> Config:
    enabled = {name: env for name, env in config.eval.envs.items() if env.enabled}
    return replace(config, eval=replace(config.eval, envs=enabled))


def _lost_secrets(config: Config) -> list[rules.Problem]:
    return [(key, "was hidden when this config was printed; set it again") for key in hidden_keys(config)]
