"""The Python API for runs. Programs import it from `orchestrator` itself."""

from orchestrator.api.runs import Run, RunFailed, start_run
from paceline._core.config.tree import ConfigError

__all__ = ["ConfigError", "Run", "RunFailed", "start_run"]
