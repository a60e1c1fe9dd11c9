"""Plain-text tables, which look the same in a terminal and in a log, and are never cut to fit."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

_WIDTH = 100
# All controls but the tab and the line feed, the marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with escapes in place of the characters that would act on a terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def in_one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The table's lines, with the first column aligned left and the others right."""
    rows = [[in_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for first, *others in rows:
        cells = [first + " " * (widths[0] - cell_len(first))]
        cells += [" " * (wide - cell_len(cell)) + cell for cell, wide in zip(others, widths[1:], strict=True)]
        lines.append("  ".join(cells).rstrip())
    return lines


def aligned_in_blocks(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Like `aligned`, but columns that do not fit go on in a table below, with the first column again."""
    first, *others = zip(*rows, strict=True)
    blocks = [[first]]
    for column in others:
        wider = aligned(list(zip(*blocks[-1], column, strict=True)))
        if len(blocks[-1]) > 1 and max(map(cell_len, wider)) > _WIDTH:
            blocks.append([first])
        blocks[-1].append(column)
    for index, block in enumerate(blocks):
        if index:
            yield ""
        yield from aligned(list(zip(*block, strict=True)))


def figure(value: float | None) -> str:
    """A number of any size in a few digits, or "-" for none."""
    if value is None:
        return "-"
    return f"{value:z.3f}" if value == 0 or 1e-3 <= abs(value) < 1e9 else f"{value:.3e}"


def warning(subject: str, text: str) -> list[str]:
    line = printable(f"Warning: {subject}: {text}")
    return textwrap.wrap(line, _WIDTH, subsequent_indent="  ", break_long_words=False)


def span(ci95: tuple[float, float] | None, sign: str = "") -> str:
    return f"{ci95[0]:{sign}z.3f} to {ci95[1]:{sign}z.3f}" if ci95 else "-"
