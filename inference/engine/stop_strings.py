"""Stop strings, the one thing for which the engine reads text."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_CONTEXT_TOKENS = 4  # some tokenizers drop a space at the start of what they decode


class StopStrings:
    """The strings that end one request."""

    def __init__(self, strings: Sequence[str], tokenizer: Tokenizer) -> None:
        self._strings, self._tokenizer = strings, tokenizer
        self._window = max(len(string.encode()) for string in strings) + _CONTEXT_TOKENS

    def match(self, tokens: list[int], prompt_length: int) -> str | None:
        """Return the string that the last token has completed, if any."""
        tail = tokens[max(prompt_length, len(tokens) - self._window) :]
        text = self._tokenizer.decode(tail, skip_special_tokens=False)
        return next((string for string in self._strings if string in text), None)
