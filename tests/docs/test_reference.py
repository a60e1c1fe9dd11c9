"""The reference pages name every command, flag and recorded field."""

import re
from pathlib import Path

import pytest
import typer

from orchestrator.cli.main import app
from orchestrator.results.ledger.lines import EnvFigures, EvalLine, StepLine
from paceline._core.records import EpisodeRecord

DOCS = Path(__file__).parents[2] / "docs"


def test_the_table_of_commands_has_every_flag():
    rows = re.findall(r"^\| (`.+`) \|", (DOCS / "commands.md").read_text(), re.MULTILINE)
    usages = re.findall(r"`([^`]+)`", " ".join(rows))
    for name, command in typer.main.get_command(app).commands.items():
        usage = next(usage for usage in usages if usage.startswith(f"{name} "))
        flags = {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
        assert set(re.findall(r"--[\w-]+", usage)) == flags - {"--set"}, name


@pytest.mark.parametrize("record", [StepLine, EnvFigures, EvalLine, EpisodeRecord])
def test_the_page_on_the_run_folder_has_every_field(record):
    named = set(re.findall(r"`(\w+)[`.]", (DOCS / "run-folder.md").read_text()))
    assert set(record.__struct_fields__) <= named
