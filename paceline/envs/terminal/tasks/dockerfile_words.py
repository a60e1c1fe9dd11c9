"""Splits the arguments of a Dockerfile's instruction into words, and fills in their variables."""

import json
import re
from collections.abc import Mapping

_MAX_CHARACTERS = 128 << 10  # Linux passes no longer variable to a program
_FLAG = re.compile(r"(--[^\s=]+)=?(\S*)\s+")
_WORD = re.compile(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|[^\s\\'"])+|(\S)""")
_VARIABLE = r"\$(?P<bare>\w+)|\$\{(?P<name>\w+)(?:(?P<sign>:?[-+])(?P<other>[^}]*))?\}|(?P<unknown>\$\{)"
_IN_QUOTES = re.compile(rf"""\\(?P<plain>["$\\])|{_VARIABLE}""")
IN_HEREDOC = re.compile(rf"\\(?P<plain>[$\\])|{_VARIABLE}")
_IN_WORD = re.compile(rf"""\\(?P<plain>.)|'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|{_VARIABLE}""")


def split_flags(text: str) -> tuple[list[tuple[str, str]], str]:
    """Returns the name and value of each leading flag, and the rest."""
    flags, start = [], 0
    while flag := _FLAG.match(text, start):
        flags.append((flag[1], flag[2]))
        start = flag.end()
    return flags, text[start:]


def json_list(text: str) -> list[str]:
    """Empty unless the text is in the form `["a", "b"]`."""
    try:
        return [str(each) for each in json.loads(text)] if text.startswith("[") else []
    except (json.JSONDecodeError, RecursionError):
        return []


class Expansion:
    """Fills in one instruction's variables. It counts what they add, as `ENV A=$A$A` doubles each time."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables, self._added = variables, 0

    def of(self, text: str, pieces: re.Pattern[str] = _IN_WORD) -> str:
        return pieces.sub(self._piece, text)

    def words(self, text: str) -> list[str]:
        found = list(_WORD.finditer(text))
        if any(word[1] for word in found):
            raise ValueError("a quote is not closed")
        return [self.of(word[0]) for word in found]

    def _piece(self, match: re.Match[str]) -> str:
        parts = match.groupdict()
        if parts["unknown"]:
            raise ValueError("bubblewrap knows only ${NAME}, ${NAME:-default} and ${NAME:+other}, not nested")
        if parts.get("double") is not None:
            return self.of(parts["double"], _IN_QUOTES)
        if not (name := parts["bare"] or parts["name"]):
            return parts["plain"] or parts["single"]
        value, sign = self._variables.get(name, ""), parts["sign"] or ":-"
        self._added += len(value)
        if self._added > _MAX_CHARACTERS:
            raise ValueError(f"its variables are too long: the limit is {_MAX_CHARACTERS} characters")
        other = self.of(parts["other"] or "")
        is_set = bool(value) if sign.startswith(":") else name in self._variables
        if sign.endswith("+"):
            return other if is_set else ""
        return value if is_set else other
