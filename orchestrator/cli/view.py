"""`paceline view`."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.control import existing_run
from paceline._core.config.tree import ConfigError

MAX_RUNS = 24


def view(
    run_dirs: Annotated[
        list[Path], typer.Argument(metavar="RUN_DIR...", help="Several runs are laid over one another.")
    ],
    host: Annotated[str, typer.Option(help="Off loopback, the page needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 0,
) -> None:
    """Show the curves, groups and episodes of runs in a browser, live or afterwards."""
    from orchestrator.viewer.server import view_runs

    folders = {path.resolve(): existing_run(path) for path in run_dirs}
    if len(folders) > MAX_RUNS:
        raise ConfigError(f"The viewer shows at most {MAX_RUNS} runs at once, and got {len(folders)}.")
    view_runs(list(folders.values()), host, port)
