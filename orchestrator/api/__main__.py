"""The supervisor of a run that `start_run` began. Its config comes on stdin, since it may hold secrets."""

import sys

from orchestrator.cli.run import run_all
from paceline._core.config.resolved import from_toml
from paceline._core.config.tree import ConfigError
from paceline._core.errors import FatalError

if __name__ == "__main__":
    try:
        run_all(from_toml(sys.stdin.buffer.read()))
    except (ConfigError, FatalError, OSError) as error:
        sys.exit(str(error))
