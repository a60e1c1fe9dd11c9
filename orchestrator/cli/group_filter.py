"""Which of a run's groups `paceline rollouts` is asked for."""

import re
from dataclasses import dataclass

from orchestrator.results.ledger.group import Group
from paceline._core.config.tree import ConfigError
from paceline._core.task import Split

_NO_END = 10**18


@dataclass(frozen=True)
class GroupFilter:
    """None admits any value."""

    env: str | None = None
    steps: range | None = None
    task: str | None = None
    split: Split | None = None

    def admits(self, group: Group) -> bool:
        return (
            self.env in (None, group.env)
            and self.task in (None, group.task_id)
            and self.split in (None, group.split)
            and (self.steps is None or (group.step is not None and group.step in self.steps))
        )


def read_steps(text: str) -> range:
    """`7`, `7-12` or `7-`. Both ends count."""
    if not (match := re.fullmatch(r"([0-9]{1,17})(?:(-)([0-9]{0,17}))?", text.strip())):
        raise ConfigError(f"--step {text}: expected a step or a range of them, such as 7, 7-12 or 7-")
    first = int(match[1])
    last = int(match[3] or _NO_END) if match[2] else first
    if last < first:
        raise ConfigError(f"--step {text}: the range ends before it begins")
    return range(first, last + 1)
