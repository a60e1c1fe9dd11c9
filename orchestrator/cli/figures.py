"""What episodes were like, as text: their lengths, their env's own metrics, and why they failed."""

from collections.abc import Iterator, Sequence

from orchestrator.cli.columns import aligned_in_blocks, figure, in_one_line
from orchestrator.results.ledger.lines import EpisodeFigures
from paceline._core.records import Failure

_MOST_FIGURES = 24
_LONGEST_NAME = 40
_LONGEST_ERROR = 200


def figure_tables(corner: str, rows: Sequence[tuple[str, EpisodeFigures]]) -> Iterator[list[str]]:
    """A table with a row for each label, or none for lines of an earlier release, which lack the figures."""
    cells = [_cells(figures) for _, figures in rows]
    names = list(dict.fromkeys(name for row in cells for name in row))
    if not names:
        return
    shown = names[:_MOST_FIGURES]
    table = [[corner, *(name[:_LONGEST_NAME] for _, name in shown)]]
    for (label, _), row in zip(rows, cells, strict=True):
        table.append([label, *(row.get(name, "-") for name in shown)])
    lines = list(aligned_in_blocks(table))
    if len(names) > len(shown):
        lines.append(f"and {len(names) - len(shown)} more figures, in evals.jsonl")
    yield lines


def failure_lines(failures: list[Failure]) -> Iterator[str]:
    for each in failures:
        place = f" ({in_one_line(each.place)})" if each.place else ""
        yield f"  {each.count} x {first_line(each.example)}{place}"


def first_line(error: str) -> str:
    return in_one_line(error.partition("\n")[0][:_LONGEST_ERROR])


def _cells(figures: EpisodeFigures) -> dict[tuple[str, str], str]:
    """By kind and name, since an env may well call a metric of its own "turns"."""
    lengths = {"reply tokens": figures.reply_tokens, "turns": figures.turns}
    return {
        **{("length", name): f"{value:.1f}" for name, value in lengths.items() if value is not None},
        **{("stop", f"stop {name}"): str(count) for name, count in figures.stops.items() if name != "done"},
        **{("role", f"role {name}"): figure(value) for name, value in figures.roles.items()},
        **{("metric", name): figure(value) for name, value in figures.metrics.items()},
    }
