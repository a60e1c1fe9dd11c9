"""Finds the evals that `RUN_DIR[:ENV][@VERSION]` names, for `paceline compare`."""

import re
from dataclasses import dataclass
from pathlib import Path

from orchestrator.cli.control import existing_run
from orchestrator.results.evals.results import scored_evals
from orchestrator.results.kept import best_line, best_step, own_lines
from orchestrator.results.ledger.lines import EvalLine
from paceline._core.config.best import Criterion, criterion_of
from paceline._core.config.tree import ConfigError, hint
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.parent import base_step
from paceline._core.runfolder.settings import recorded_config


class NoEvals(ConfigError):
    """A run that has not finished any eval."""


@dataclass(frozen=True)
class EvalChoice:
    """One argument of `paceline compare`."""

    text: str
    folder: RunFolder
    env: str | None
    scored: dict[str, dict[int, EvalLine]]
    """The evals of the chosen env and version only."""

    def newest(self, env: str) -> EvalLine:
        return self.scored[env][max(self.scored[env])]


def choose(text: str) -> EvalChoice:
    path, env, label = _parse(text)
    folder = existing_run(path)
    if not (scored := scored_evals(folder)):
        raise NoEvals(f"{path} has no finished eval")
    if env is not None:
        if env not in scored:
            raise ConfigError(f"{path} has no score for {env}{hint(env, scored, 'it has')}")
        scored = {env: scored[env]}
    if label is not None:
        version = _best_version(folder, env, scored) if label == "best" else int(label)
        if version == (base := base_step(folder)):
            version = 0
        known = sorted({each for lines in scored.values() for each in lines})
        if version not in known:
            steps = ", ".join(str(base + each) for each in known)
            raise ConfigError(f"{text}: no score at that version, only at {steps}")
        scored = {name: {version: lines[version]} for name, lines in scored.items() if version in lines}
    return EvalChoice(text, folder, env, scored)


def _best_version(folder: RunFolder, env: str | None, scored: dict[str, dict[int, EvalLine]]) -> int:
    """The run's best step, unless the argument names another env than the one that decides that."""
    config = recorded_config(folder)
    criterion = config and criterion_of(config)
    if env is None or (criterion and criterion.env == env):
        return best_step(folder)
    if not (best := best_line(own_lines(folder, scored[env].values()), Criterion(env))):
        raise ConfigError(f"{folder.path} has no best step, since no eval of {env} has given a score")
    return best.version


def _parse(text: str) -> tuple[Path, str | None, str | None]:
    """The longest prefix that is a folder wins: it may hold : or @."""
    ends = [len(text), *reversed([match.start() for match in re.finditer("[:@]", text)])]
    end = next((end for end in ends if Path(text[:end]).is_dir()), ends[-1])
    if not (match := re.fullmatch(r"(?::(.+?))?(?:@([0-9]{1,18}|best))?", text[end:])):
        raise ConfigError(
            f"{text}: expected RUN_DIR[:ENV][@VERSION], such as runs/mine:held_out@20 or runs/mine@best"
        )
    return Path(text[:end]), match[1], match[2]
