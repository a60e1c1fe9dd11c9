"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Files = Annotated[
    list[str],
    typer.Argument(metavar="CONFIG...", help="TOML files or shipped configs' names; later ones win."),
]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Overrides one key. May be repeated.")
]
RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run's folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
