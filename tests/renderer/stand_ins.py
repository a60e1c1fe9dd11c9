"""Model folders with a tiny tokenizer, for our own templates and for the real ones beside the checkout."""

import functools
import json
import tempfile
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from renderer import Renderer
from tests.renderer.templates import OWN_FAMILIES, Family

SHARED = Path(__file__).parents[3] / "shared" / "renderer"
CORPUS = ["the tide at the port is high\n\nuser assistant system tool name arguments  12 <| |> </ />"] * 2
_SCRATCH = tempfile.TemporaryDirectory(prefix="renderer-tests-")


def _real_families():
    if not SHARED.is_dir():
        return {}
    return {
        name: Family(
            f"real-{name}",
            (SHARED / "templates" / entry["file"]).read_text(encoding="utf-8"),
            tuple(entry["control_tokens"]),
            entry["eos_token"],
            entry["dialect"],
            entry["bos_token"],
            tuple(entry["stop_tokens"]),
        )
        for name, entry in json.loads((SHARED / "templates" / "index.json").read_bytes()).items()
    }


REAL_FAMILIES = _real_families()
FAMILIES = [*OWN_FAMILIES, *REAL_FAMILIES.values()]


def for_families(families):
    return pytest.mark.parametrize("family", families, ids=lambda family: family.name)


@functools.cache
def _byte_level_bpe():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer.to_str()


def save(family, tokenizer=None, **config):
    """Only the first control tokens are flagged special, as in real tokenizers."""
    tokenizer = tokenizer or Tokenizer.from_str(_byte_level_bpe())
    tokenizer.add_special_tokens(list(family.control_tokens[:2]))
    tokenizer.add_tokens([AddedToken(text) for text in family.control_tokens[2:]])
    path = Path(tempfile.mkdtemp(dir=_SCRATCH.name))
    tokenizer.save(str(path / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": family.eos_token}
    (path / "tokenizer_config.json").write_text(
        json.dumps(defaults | {"bos_token": family.bos_token} | config)
    )
    (path / "chat_template.jinja").write_text(family.template, encoding="utf-8")
    return path


folder = functools.cache(save)


@functools.cache
def load(family, **options):
    return Renderer.load(folder(family), **options)


@functools.cache
def _tokenizer(family):
    return Tokenizer.from_file(str(folder(family) / "tokenizer.json"))


def encode(family, text):
    """A plain encode, as a model would sample the text."""
    return _tokenizer(family).encode(text, add_special_tokens=False).ids
