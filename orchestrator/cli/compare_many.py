"""`paceline compare` with three or more arguments: a table for each env, with a row for each run."""

import sys
from collections.abc import Iterator
from typing import Any

import msgspec

from orchestrator.cli.columns import aligned, in_one_line, span, warning
from orchestrator.cli.eval_choice import EvalChoice, NoEvals, choose
from orchestrator.cli.figures import figure_tables
from orchestrator.cli.run_differences import difference_sections
from orchestrator.results.evals.pairing import Comparison, Unpaired, compare
from orchestrator.results.evals.report import warnings_about
from orchestrator.results.evals.results import Result, read_results
from orchestrator.results.ledger.lines import EvalLine
from orchestrator.results.run_settings import differing_settings, last_config
from paceline._core.config.tree import ConfigError
from paceline._core.runfolder.parent import Origin, base_step, parent_of


class Row(EvalLine, kw_only=True):
    """One eval of one argument, as `--json` prints it."""

    run: str
    step: int
    """`version`, except for `paceline eval --on`, in whose folder the step is version 0."""
    against_first: Comparison | None = None
    """With the first row of its table as A."""
    settings: dict[str, Any]
    parent: Origin | None
    warnings: list[str]


def print_table(names: list[str], as_json: bool) -> None:
    choices = list(_with_evals(names))
    if not choices:
        raise ConfigError("none of these runs has a finished eval")
    tables = _tables(choices)
    if as_json:
        rows = [row for table in tables.values() for row in table]
        print(msgspec.json.format(msgspec.json.encode(rows)).decode())
        return
    sections = []
    for title, rows in tables.items():
        sections.append(_scores(title, rows))
        sections += figure_tables(title, [(row.run, row) for row in rows])
    sections.append(["* marks an interval without 0. Any other difference from the first row may be chance."])
    sections += difference_sections([(choice.text, choice.folder) for choice in choices])
    sections.append([line for rows in tables.values() for row in rows for line in _warnings(row)])
    print("\n\n".join("\n".join(section) for section in sections if section))


def _with_evals(names: list[str]) -> Iterator[EvalChoice]:
    """A run of a sweep that has no score yet does not hide the others."""
    for name in names:
        try:
            yield choose(name)
        except NoEvals as error:
            print(in_one_line(f"Left out: {error}."), file=sys.stderr)


def _tables(choices: list[EvalChoice]) -> dict[str, list[Row]]:
    """Envs are paired by name. Arguments that each come down to one env share a table, whatever its name."""
    is_one_table = all(len(choice.scored) == 1 for choice in choices)
    shared_title = ", ".join(dict.fromkeys(env for choice in choices for env in choice.scored))
    tables: dict[str, list[Row]] = {}
    firsts: dict[str, Result] = {}
    configs = [last_config(each.folder) for each in choices]
    for choice, settings in zip(choices, differing_settings(configs), strict=True):
        for result in read_results(choice.folder, [choice.newest(env) for env in choice.scored]):
            title = shared_title if is_one_table else result.line.env
            row = Row(
                **msgspec.structs.asdict(result.line),
                run=choice.text,
                step=base_step(choice.folder) + result.line.version,
                settings=settings,
                parent=parent_of(choice.folder),
                warnings=list(warnings_about(result.line)),
            )
            if (first := firsts.setdefault(title, result)) is not result:
                _pair(row, first, result)
            tables.setdefault(title, []).append(row)
    return tables


def _pair(row: Row, first: Result, result: Result) -> None:
    try:
        row.against_first = paired = compare(first, result)
    except Unpaired as error:
        row.warnings.append(f"as B, with the first row as A: {error}.")
        return
    of_one_side = ("in A, ", "in B, ")  # each row has those of its own
    notes = [text for text in paired.warnings if not text.startswith(of_one_side)]
    if paired.differs_in:
        notes.append(f"the evals differ in {', '.join(paired.differs_in)}.")
    row.warnings += [f"as B, with the first row as A: {text}" for text in notes]


def _scores(title: str, rows: list[Row]) -> list[str]:
    table = [[title, "step", "score", "95% interval", "vs first", "95% interval", "", "errors"]]
    for row in rows:
        difference = ["-", "-", ""]
        if paired := row.against_first:
            difference = [
                f"{paired.difference:+z.3f}",
                span(paired.ci95, "+"),
                "*" if paired.is_clear else "",
            ]
        table.append([row.run, str(row.step), row.score_text, span(row.ci95), *difference, str(row.errors)])
    return aligned(table)


def _warnings(row: Row) -> Iterator[str]:
    for text in row.warnings:
        yield from warning(f"{row.env} of {row.run}", text)
