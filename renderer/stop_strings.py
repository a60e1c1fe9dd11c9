"""Finds stop strings in a reply. Workers stop at them too, but miss one that spans two of their requests."""

import bisect
from collections.abc import Callable, Sequence


def first_stop(text: str, stop: Sequence[str]) -> str | None:
    """Return the stop string that is complete first in `text`."""
    found = [string for string in stop if string in text]
    return min(found, key=lambda string: text.index(string) + len(string), default=None)


def tokens_through_stop(ids: list[int], stop: Sequence[str], decode: Callable[[list[int]], str]) -> int:
    """Count the ids up to the one that completes a stop string, or all of them."""

    def has_stopped(count: int) -> bool:
        return first_stop(decode(ids[:count]), stop) is not None

    if not stop or not has_stopped(len(ids) - 1):
        return len(ids)
    return bisect.bisect_left(range(len(ids)), True, key=has_stopped)
