"""`paceline compare`: finds the evals that `RUN_DIR[:ENV][@VERSION]` names, and prints their differences."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from orchestrator.cli.arguments import AsJson
from orchestrator.cli.columns import aligned, span, warning
from orchestrator.cli.control import existing_run
from orchestrator.results.evals.pairing import Comparison, Side, Unpaired, compare
from orchestrator.results.evals.results import Result, read_results, scored_evals
from orchestrator.results.ledger.lines import EvalLine
from paceline._core.config.tree import ConfigError, hint
from paceline._core.runfolder.layout import RunFolder


@dataclass(frozen=True)
class _Choice:
    text: str
    folder: RunFolder
    env: str | None
    scored: dict[str, dict[int, EvalLine]]
    """The evals of the chosen env and version only."""


def compare_evals(
    first: Annotated[str, typer.Argument(metavar="A", help="RUN_DIR, with optional :ENV and @VERSION.")],
    second: Annotated[
        str | None, typer.Argument(metavar="[B]", help="Another eval. Without it, A's first and last.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the paired difference between two evals, with its interval."""
    print_comparison(first, second, as_json)


def print_comparison(first: str, second: str | None, as_json: bool) -> None:
    a = _choose(first)
    b = a if second is None else _choose(second)
    pairs = _first_and_last(a) if second is None else _newest_of_each(a, b)
    firsts, seconds = zip(*pairs, strict=True)
    comparisons = _compare_each(read_results(a.folder, firsts), read_results(b.folder, seconds))
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(comparisons)).decode())
        return
    if a.folder.path != b.folder.path:
        print(f"A is {a.folder.path}, and B is {b.folder.path}.\n")
    print(*_describe(comparisons), sep="\n")
    paired = {line.env for pair in pairs for line in pair}
    if not (a.env or b.env) and (left_out := [env for env in a.scored | b.scored if env not in paired]):
        print(f"Left out, with a score on one side only: {', '.join(left_out)}")


def _compare_each(firsts: list[Result], seconds: list[Result]) -> list[Comparison]:
    """Compares each pair. An env that cannot be compared is reported, and does not hide the others."""
    comparisons, problems = [], []
    for a, b in zip(firsts, seconds, strict=True):
        try:
            comparisons.append(compare(a, b))
        except Unpaired as error:
            problems.append(f"{_title(a.line, b.line)} cannot be compared: {error}.")
    if not comparisons:
        raise ConfigError("\n".join(problems))
    for problem in problems:
        print(problem, file=sys.stderr)
    return comparisons


def _choose(text: str) -> _Choice:
    path, env, version = _parse(text)
    folder = existing_run(path)
    if not (scored := scored_evals(folder)):
        raise ConfigError(f"{path} has no finished eval")
    if env is not None:
        if env not in scored:
            raise ConfigError(f"{path} has no score for {env}{hint(env, scored, 'it has')}")
        scored = {env: scored[env]}
    if version is not None:
        known = sorted({each for lines in scored.values() for each in lines})
        if version not in known:
            raise ConfigError(f"{text}: no score at that version, only at {', '.join(map(str, known))}")
        scored = {name: {version: lines[version]} for name, lines in scored.items() if version in lines}
    return _Choice(text, folder, env, scored)


def _parse(text: str) -> tuple[Path, str | None, int | None]:
    """Splits `RUN_DIR[:ENV][@VERSION]`. The longest prefix that is a folder wins: it may hold : or @."""
    ends = [len(text), *reversed([match.start() for match in re.finditer("[:@]", text)])]
    end = next((end for end in ends if Path(text[:end]).is_dir()), ends[-1])
    if not (match := re.fullmatch(r"(?::(.+?))?(?:@(\d+))?", text[end:])):
        raise ConfigError(f"{text}: expected RUN_DIR[:ENV][@VERSION], such as runs/mine:held_out@20")
    return Path(text[:end]), match[1], None if match[2] is None else int(match[2])


def _first_and_last(choice: _Choice) -> list[tuple[EvalLine, EvalLine]]:
    pairs = [(lines[min(lines)], lines[max(lines)]) for lines in choice.scored.values() if len(lines) > 1]
    if not pairs:
        raise ConfigError(f"{choice.text} has no env with scores at two versions. Name a second eval.")
    return pairs


def _newest_of_each(a: _Choice, b: _Choice) -> list[tuple[EvalLine, EvalLine]]:
    names = [(env, env) for env in a.scored if env in b.scored]
    if not names and len(a.scored) == len(b.scored) == 1:
        names = list(zip(a.scored, b.scored, strict=True))
    if not names:
        raise ConfigError(
            f"{a.text} has {', '.join(a.scored)}, and {b.text} has {', '.join(b.scored)}. "
            "Name one of each, as RUN_DIR:ENV."
        )
    pairs = [(_newest(a.scored[first]), _newest(b.scored[second])) for first, second in names]
    if a.folder.path.samefile(b.folder.path):
        pairs = [(first, second) for first, second in pairs if first != second]
    if not pairs:
        raise ConfigError(f"{a.text} and {b.text} are the same eval")
    return pairs


def _newest(lines: dict[int, EvalLine]) -> EvalLine:
    return lines[max(lines)]


def _describe(comparisons: list[Comparison]) -> list[str]:
    rows = [["A -> B", "A", "B", "B - A", "95% interval", "", "tasks", "better", "worse"]]
    notes = []
    for each in comparisons:
        name = _title(each.a, each.b)
        is_clear = each.ci95 is not None and not each.ci95[0] <= 0 <= each.ci95[1]
        scores = [f"{each.a.score:.3f}", f"{each.b.score:.3f}", f"{each.difference:+z.3f}"]
        counts = map(str, (each.tasks, each.better, each.worse))
        rows.append([name, *scores, span(each.ci95, "+"), "*" if is_clear else "", *counts])
        if each.differs_in:
            notes.append(f"{name}: they differ in {', '.join(each.differs_in)}.")
        notes += [line for text in each.warnings for line in warning(name, text)]
    return [*aligned(rows), "", "* marks an interval without 0. Any other difference may be chance.", *notes]


def _title(a: Side | EvalLine, b: Side | EvalLine) -> str:
    return f"{a.env}@{a.version} -> {'' if b.env == a.env else b.env}@{b.version}"
