"""`paceline compare`: the paired difference between two evals, or a table of many."""

import functools
import sys
from collections.abc import Callable
from typing import Annotated

import msgspec
import typer

from orchestrator.cli.arguments import AsJson
from orchestrator.cli.columns import aligned, span, warning
from orchestrator.cli.compare_many import print_table
from orchestrator.cli.eval_choice import EvalChoice, choose
from orchestrator.cli.figures import figure_tables
from orchestrator.cli.run_differences import difference_sections
from orchestrator.results.evals.pairing import Comparison, Side, Unpaired, compare
from orchestrator.results.evals.results import Result, read_results
from orchestrator.results.ledger.lines import EvalLine
from paceline._core.config.tree import ConfigError
from paceline._core.runfolder.parent import base_step

_Title = Callable[[Side | EvalLine, Side | EvalLine], str]


def compare_evals(
    names: Annotated[
        list[str],
        typer.Argument(metavar="RUN_DIR...", help="Each with optional :ENV, and @VERSION or @best."),
    ],
    as_json: AsJson = False,
) -> None:
    """Compare a run's first and last evals, two evals task by task, or many in a table."""
    if len(names) > 2:
        print_table(names, as_json)
    else:
        print_comparison(names[0], names[1] if len(names) > 1 else None, as_json)


def print_comparison(first: str, second: str | None, as_json: bool) -> None:
    a = choose(first)
    b = a if second is None else choose(second)
    pairs = _first_and_last(a) if second is None else _newest_of_each(a, b)
    firsts, seconds = zip(*pairs, strict=True)
    title = functools.partial(_title, base_step(a.folder), base_step(b.folder))
    comparisons = _compare_each(read_results(a.folder, firsts), read_results(b.folder, seconds), title)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(comparisons)).decode())
        return
    if a.folder.path != b.folder.path:
        print(f"A is {a.folder.path}, and B is {b.folder.path}.\n")
    print(*_describe(comparisons, title), sep="\n")
    paired = {line.env for pair in pairs for line in pair}
    if not (a.env or b.env) and (left_out := [env for env in a.scored | b.scored if env not in paired]):
        print(f"Left out, with a score on one side only: {', '.join(left_out)}")
    sections: list[list[str]] = []
    for before, after in pairs:
        sections += figure_tables(title(before, after), [("A", before), ("B", after)])
    sections += difference_sections([("A", a.folder), ("B", b.folder)] if second else [(first, a.folder)])
    for section in sections:
        print("", *section, sep="\n")


def _compare_each(firsts: list[Result], seconds: list[Result], title: _Title) -> list[Comparison]:
    """Compares each pair. An env that cannot be compared is reported, and does not hide the others."""
    comparisons, problems = [], []
    for a, b in zip(firsts, seconds, strict=True):
        try:
            comparisons.append(compare(a, b))
        except Unpaired as error:
            problems.append(f"{title(a.line, b.line)} cannot be compared: {error}.")
    if not comparisons:
        raise ConfigError("\n".join(problems))
    for problem in problems:
        print(problem, file=sys.stderr)
    return comparisons


def _first_and_last(choice: EvalChoice) -> list[tuple[EvalLine, EvalLine]]:
    pairs = [(lines[min(lines)], lines[max(lines)]) for lines in choice.scored.values() if len(lines) > 1]
    if not pairs:
        raise ConfigError(f"{choice.text} has no env with scores at two versions. Name a second eval.")
    return pairs


def _newest_of_each(a: EvalChoice, b: EvalChoice) -> list[tuple[EvalLine, EvalLine]]:
    names = [(env, env) for env in a.scored if env in b.scored]
    if not names and len(a.scored) == len(b.scored) == 1:
        names = list(zip(a.scored, b.scored, strict=True))
    if not names:
        raise ConfigError(
            f"{a.text} has {', '.join(a.scored)}, and {b.text} has {', '.join(b.scored)}. "
            "Name one of each, as RUN_DIR:ENV."
        )
    pairs = [(a.newest(first), b.newest(second)) for first, second in names]
    if a.folder.path.samefile(b.folder.path):
        pairs = [(first, second) for first, second in pairs if first != second]
    if not pairs:
        raise ConfigError(f"{a.text} and {b.text} are the same eval")
    return pairs


def _describe(comparisons: list[Comparison], title: _Title) -> list[str]:
    rows = [["A -> B", "A", "B", "B - A", "95% interval", "", "tasks", "better", "worse"]]
    notes = []
    for each in comparisons:
        name = title(each.a, each.b)
        scores = [f"{each.a.score:.3f}", f"{each.b.score:.3f}", f"{each.difference:+z.3f}"]
        counts = map(str, (each.tasks, each.better, each.worse))
        rows.append([name, *scores, span(each.ci95, "+"), "*" if each.is_clear else "", *counts])
        if each.differs_in:
            notes.append(f"{name}: they differ in {', '.join(each.differs_in)}.")
        notes += [line for text in each.warnings for line in warning(name, text)]
    return [*aligned(rows), "", "* marks an interval without 0. Any other difference may be chance.", *notes]


def _title(base_of_a: int, base_of_b: int, a: Side | EvalLine, b: Side | EvalLine) -> str:
    return f"{a.env}@{base_of_a + a.version} -> {'' if b.env == a.env else b.env}@{base_of_b + b.version}"
