"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Files = Annotated[
    list[str],
    typer.Argument(metavar="CONFIG...", help="TOML files or shipped configs' names; later ones win."),
]
FilesOrFolder = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="CONFIG...",
        help="TOML files or shipped configs' names; later ones win. Also a run's or a model's folder.",
    ),
]
On = Annotated[
    str | None,
    typer.Option("--on", metavar="RUN_DIR@N", help="Use a run's weights: step N's, @best, or the newest."),
]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Overrides one key. May be repeated.")
]
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run's folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
