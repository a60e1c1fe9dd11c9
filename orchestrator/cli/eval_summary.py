"""The end of `paceline eval`: its tables and warnings, and the same as JSON in the run folder."""

import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from orchestrator.cli.columns import aligned, span, warning
from orchestrator.cli.figures import failure_lines, figure_tables
from orchestrator.cli.ignored_keys import unread_template_args
from orchestrator.results.evals.report import Label, Part, Report, report_on
from orchestrator.results.evals.results import Result, read_results, scored_evals
from orchestrator.results.ledger.lines import EvalLine
from orchestrator.results.timing import timing_line
from orchestrator.runner.envs import env_class
from paceline._core.config.schema import Config, EvalEnvConfig
from paceline._core.errors import one_line
from paceline._core.runfolder.files import write_atomically
from paceline._core.runfolder.layout import RunFolder
from paceline.envs import BUILT_IN

_MOST_COLUMNS = 8
_MOST_ROWS = 40
_LEADING_NUMBER = re.compile(r"(\d+(?:\.\d+)?)(k\b)?")


def newest_lines(config: Config) -> list[EvalLine]:
    scored = scored_evals(RunFolder(config.run.dir))
    return [scored[env][max(scored[env])] for env in config.eval.envs if env in scored]


def summarize(config: Config) -> str:
    """Writes eval-report.json, and returns the text to print."""
    folder = RunFolder(config.run.dir)
    reports, entries, breakdowns, timings = [], [], [], []
    for result in read_results(folder, newest_lines(config)):
        report, env = report_on(folder, result), config.eval.envs[result.line.env]
        report.warnings += _unused_template_args(config, env)
        entry = msgspec.to_builtins(report)
        tables = list(_breakdown(report)) or [[]]
        tables[-1] += _lines_from_env(env, result, entry)
        breakdowns += tables
        if report.timing:
            timings += [f"A mean episode of {report.env}:", f"  {timing_line(report.timing)}"]
        reports.append(report)
        entries.append(entry)
    write_atomically(folder.path / "eval-report.json", msgspec.json.format(msgspec.json.encode(entries)))
    sections = [
        _scores(reports),
        *breakdowns,
        timings,
        *_figures(reports),
        *(
            [f"Failed episodes of {each.env}:", *failure_lines(each.failures)]
            for each in reports
            if each.failures
        ),
        [line for report in reports for text in report.warnings for line in warning(report.env, text)],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _lines_from_env(env: EvalEnvConfig, result: Result, entry: dict[str, Any]) -> list[str]:
    """Calls `Env.paceline_report`. A user's code is imported only if it defines that hook."""
    if not (env.env in BUILT_IN or (result.definition and result.definition.fingerprint.has_own_report)):
        return []
    try:
        return list(env_class(env.env).paceline_report(entry) or ())
    except Exception as error:  # the scores are worth more than the env's addition to them
        return list(warning(result.line.env, f"paceline_report failed: {one_line(error)}"))


def _scores(reports: list[Report]) -> list[str]:
    rows = [
        ["env", "score", "95% interval", "pass@k", "tasks", "episodes", "errors", "truncated", "malformed"]
    ]
    for each in reports:
        k = max(each.pass_at_k, default=None)
        counts = (each.tasks, each.episodes, each.errors, each.truncated, each.malformed_tool_calls)
        passed = f"{each.pass_at_k[k]:.3f} @{k}" if k else "-"
        rows.append([each.env, each.score_text, span(each.ci95), passed, *map(str, counts)])
    return aligned(rows)


def _figures(reports: list[Report]) -> Iterator[list[str]]:
    """A table for each env, since each has metrics of its own."""
    for report in reports:
        yield from figure_tables("env", [(report.env, report)])


def _breakdown(report: Report) -> Iterator[list[str]]:
    """A grid if two keys cross fully, and else a table for each key."""
    by_key: dict[str, list[Part]] = {}
    for part in report.parts:
        if len(part.info) == 1:
            by_key.setdefault(next(iter(part.info)), []).append(part)
    for parts in by_key.values():
        if all(_magnitude(part) < math.inf for part in parts if _label(part) is not None):
            parts.sort(key=_magnitude)
    cells = {tuple(part.info.values()): part for part in report.parts if len(part.info) == 2}
    sizes = [len(parts) for parts in by_key.values()]
    if cells and len(cells) == sizes[0] * sizes[1] and sizes[0] <= _MOST_ROWS and sizes[1] <= _MOST_COLUMNS:
        yield _grid(report, by_key, cells)
    else:
        yield from (_by_one_key(report.env, key, parts) for key, parts in by_key.items())


def _grid(report: Report, by_key: dict[str, list[Part]], cells: dict[tuple[Label, ...], Part]) -> list[str]:
    (row_key, rows), (column_key, columns) = by_key.items()
    table = [[f"{row_key} \\ {column_key}", *map(_name, columns), "all"]]
    for row in rows:
        scores = [*(cells[_label(row), _label(column)] for column in columns), row]
        table.append([_name(row), *(f"{part.score:.3f}" for part in scores)])
    table.append(["all", *(f"{part.score:.3f}" for part in columns), report.score_text])
    return [f"{report.env} by {row_key} and {column_key}:", *aligned(table)]


def _by_one_key(env: str, key: str, parts: list[Part]) -> list[str]:
    table = [[key, "score", "95% interval", "tasks", "errors", "truncated"]]
    for part in parts[:_MOST_ROWS]:
        counts = (part.tasks, part.errors, part.truncated)
        table.append([_name(part), f"{part.score:.3f}", span(part.ci95), *map(str, counts)])
    lines = [f"{env} by {key}:", *aligned(table)]
    if len(parts) > _MOST_ROWS:
        lines.append(f"and {len(parts) - _MOST_ROWS} more, in eval-report.json")
    return lines


def _label(part: Part) -> Label:
    return next(iter(part.info.values()))


def _magnitude(part: Part) -> float:
    """The number that a label is or begins with, as in "80k-100k". Infinite for any other label."""
    if isinstance(label := _label(part), int | float):
        return label
    number = _LEADING_NUMBER.match(label or "")
    return float(number[1]) * (1000 if number[2] else 1) if number else math.inf


def _name(part: Part) -> str:
    return "(none)" if _label(part) is None else " ".join(str(_label(part)).split())[:40]


def _unused_template_args(config: Config, env: EvalEnvConfig) -> list[str]:
    return [
        f"template_args.{name} has no effect: this model's chat template never reads it."
        for name in unread_template_args(config, {} if env.endpoint else env.template_args)
    ]
