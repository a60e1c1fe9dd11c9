"""`paceline view`."""

from typing import Annotated

import typer

from orchestrator.cli.arguments import RunDir
from orchestrator.cli.control import existing_run


def view(
    run_dir: RunDir,
    host: Annotated[str, typer.Option(help="Off loopback, the page needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 0,
) -> None:
    """Show a run's curves, groups and episodes in a browser, live or afterwards."""
    from orchestrator.viewer.server import view_run

    view_run(existing_run(run_dir), host, port)
