"""Text to ids and back, with a way to keep control-token text from becoming control ids.

`shield` puts a marker inside each control token that it finds. The marker passes through the chat
template and hides the token from the tokenizer's matcher. A normalizer, which runs after the matcher,
then removes it, so the text is encoded as if the token did not exist.
"""

import json
import re
import secrets
from collections.abc import Collection, Sequence

from tokenizers import AddedToken, Tokenizer, normalizers

from renderer.errors import FarTooLong
from renderer.model_files import ModelFiles
from renderer.tokenizer import open_tokenizer

# Unicode noncharacters, drawn at random so that no message holds the same run. They never reach the ids.
SHIELD = "\ufdef" + "".join(chr(0xFDD0 + secrets.randbelow(31)) for _ in range(8))
_SURROGATE = re.compile("[\ud800-\udfff]")
_ORDINARY_TEXT = re.compile(r"[\w\s▁]+|</?(?!think>)[a-z0-9]+>")
_CHARACTERS_PER_TOKEN = 6  # more than in usual text, so a prompt that fits is seldom tokenized twice
_PIECE = 1 << 14


class Vocabulary:
    def __init__(self, files: ModelFiles) -> None:
        tokenizer = open_tokenizer(files)
        added = tokenizer.get_added_tokens_decoder()
        self.control_ids: dict[str, int] = {
            token.content: token_id for token_id, token in added.items() if _is_control(token, files)
        }
        if any(added[token_id].normalized for token_id in self.control_ids.values()):
            tokenizer = _match_before_normalizing(tokenizer, self.control_ids)
        unshield = normalizers.Replace(SHIELD, "")
        own = tokenizer.normalizer
        tokenizer.normalizer = unshield if own is None else normalizers.Sequence([unshield, own])
        self._tokenizer = tokenizer
        self.size: int = tokenizer.get_vocab_size()
        self._control_text = {token_id: text for text, token_id in self.control_ids.items()}

        self._by_start: dict[str, list[str]] = {}
        for text in self.control_ids:
            self._by_start.setdefault(text[:2], []).append(text)
        starts = [f"{re.escape(start[0])}(?={re.escape(start[1])})" for start in self._by_start]
        self._starts = re.compile("|".join(starts) or "(?!)")
        self._longest = max(map(len, self.control_ids), default=0)

    def encode(self, text: str) -> list[int]:
        if not text.isascii():
            text = _SURROGATE.sub("\ufffd", text)
        if SHIELD not in text:  # only the batch call can skip the offsets, which cost a fifth of the time
            return self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        ids = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self._control_text and SHIELD in text[start:end]:
                # A Unigram model holds control tokens as ordinary pieces too, and finds them unaided.
                letters = self._control_text[token_id]
                ids += [piece.id for letter in letters for piece in self._tokenizer.model.tokenize(letter)]
            else:
                ids.append(token_id)
        return ids

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes text that is not at the start of a sequence, where some tokenizers add a space."""
        anchor = next(iter(self.control_ids), None)
        return self.encode(anchor + text)[1:] if anchor else self.encode(text)

    def refuse_far_too_long(self, texts: Sequence[str], max_length: int | None) -> None:
        """Raises `FarTooLong` without tokenizing it all. Texts that pass may still be too long."""
        if max_length is None or sum(map(len, texts)) <= max(_PIECE, _CHARACTERS_PER_TOKEN * max_length):
            return
        tokens = 0
        for text in texts:
            for start in range(0, len(text), _PIECE):
                tokens += len(self.encode(text[start : start + _PIECE]))
                if tokens > 2 * max_length:  # a margin for the tokens that the cuts add
                    raise FarTooLong(f"the prompt has more than {max_length} tokens")

    def decode(self, ids: Sequence[int]) -> str:
        """Ids outside the vocabulary, which a model with a padded embedding can sample, give no text."""
        in_range = [token_id for token_id in ids if 0 <= token_id < 2**32]
        return self._tokenizer.decode(in_range, skip_special_tokens=False)

    def shield(self, text: str, except_for: Collection[str] = ()) -> str:
        def mark(match: re.Match[str]) -> str:
            window = text[match.start() : match.start() + self._longest]
            # A token left unfinished at the end of the text could be finished by the template.
            unfinished = window.rstrip()
            spells_a_token = any(
                (window.startswith(token) or token.startswith(unfinished)) and token not in except_for
                for token in self._by_start[window[:2]]
            )
            return match[0] + SHIELD if spells_a_token else match[0]

        return self._starts.sub(mark, text)

    def leading_control(self, text: str) -> str | None:
        """The control token that the text starts with."""
        candidates = [token for token in self._by_start.get(text[:2], ()) if text.startswith(token)]
        return max(candidates, key=len, default=None)


def _is_control(token: AddedToken, files: ModelFiles) -> bool:
    """Not every control token is flagged special, and some added tokens are just spaces, words or HTML."""
    if len(token.content.strip()) < 2:
        return False
    if token.special or not _ORDINARY_TEXT.fullmatch(token.content):
        return True
    return token.content.startswith("<") and any(token.content in text for text in files.templates.values())


def _match_before_normalizing(tokenizer: Tokenizer, tokens: Collection[str]) -> Tokenizer:
    """A token that is matched after normalizing would be seen with its shield already gone."""
    definition = json.loads(tokenizer.to_str())
    for token in definition["added_tokens"]:
        if token["content"] in tokens:
            token["normalized"] = False
    return Tokenizer.from_str(json.dumps(definition))
