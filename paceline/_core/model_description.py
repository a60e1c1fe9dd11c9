"""A model's description: the files that stand beside its weights, and what config.json says of them.

vLLM's extension and the orchestrator both import this, so it needs only the standard library.
"""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

NAMED_TEMPLATES = "additional_chat_templates"
TEXT_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
TOKENIZER_CODE = "tokenization_*.py"
MANIFEST = "manifest.json"
EXPORT_RECORD = "paceline.json"
QUANTIZATION_KEYS = ("quantization_config", "compression_config")

# Those that transformers looks for code in. A user's other files need not even be JSON.
_CONFIGS = (
    *("config.json", "tokenizer_config.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
_MODELOPT_FILE = "hf_quant_config.json"
_QUANTIZATION_FILES = (_MODELOPT_FILE, "quantization_config.json")
_RELATIVE_IMPORT = re.compile(rb"^\s*(?:from \.|from \. import |import \.)(\w+)", re.MULTILINE)


class BadCheckpoint(ValueError):
    """The model's files cannot be read correctly. The message says why."""


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file; empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise BadCheckpoint(f"{path} is not a JSON object: {error}") from error


def write_object(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2, default=str) + "\n")


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The part of config.json that describes the language model, which a vision wrapper nests."""
    nested = config.get("text_config")
    return nested if nested and isinstance(nested, dict) else config


def size_under(table: dict[str, Any], *keys: str) -> int | None:
    """A size from config.json, which model families name in different ways."""
    return next((table[key] for key in keys if isinstance(table.get(key), int)), None)


def end_token_ids(folder: Path) -> list[int]:
    """The ids that end a generation: from generation_config.json, or else from config.json."""
    config = read_object(folder / "generation_config.json") or read_object(folder / "config.json")
    found = config.get("eos_token_id", text_config(config).get("eos_token_id"))
    return [found] if isinstance(found, int) else list(found or ())


def quantization_of(folder: Path) -> dict[str, Any]:
    """How the folder says that its weights are quantized; empty if it does not."""
    config = read_object(folder / "config.json")
    for table in (config, text_config(config)):
        for key in QUANTIZATION_KEYS:
            if table.get(key):
                return dict(table[key])
    if found := read_object(folder / _MODELOPT_FILE).get("quantization"):
        return {"quant_method": "modelopt", **found}
    return {}


def fix_long_rope(config: dict[str, Any], max_length: int) -> bool:
    """Gives LongRoPE one set of factors for all lengths up to `max_length`. True if that changed `config`.

    transformers picks a set by the longest sequence of each pass. Like vLLM, we pick by the context.
    """
    changed = False
    for rope in rope_tables(config):
        key = "original_max_position_embeddings"
        threshold = config.get(key) or rope.get(key) or config.get("max_position_embeddings", 0)
        if "long_factor" in rope and max_length > threshold:
            rope["short_factor"] = rope["long_factor"]
            if "long_mscale" in rope:
                rope["short_mscale"] = rope["long_mscale"]
            changed = True
    return changed


def rope_tables(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The model's RoPE settings, of which some models have one table for each kind of layer."""
    for key in ("rope_parameters", "rope_scaling"):
        if table := config.get(key):
            yield table
            yield from (each for each in table.values() if isinstance(each, dict))


def copy_description(source: Path, target: Path, dtype: str, max_length: int) -> None:
    """Copies the configs and tokenizer of `source` to `target`, which holds its weights in `dtype`."""
    for path in (path for pattern in TEXT_FILES for path in source.glob(pattern)):
        if not (path.name.endswith(".index.json") or path.name == EXPORT_RECORD):
            shutil.copyfile(path, target / path.name)
    copy_named_files(source, target)
    remove_stale_metadata(target)
    config = read_object(target / "config.json")
    for table in (config, text_config(config)):
        # Or transformers would load these weights in the base model's type, and round the training away.
        table["dtype"] = table["torch_dtype"] = dtype
    fix_long_rope(text_config(config), max_length)
    write_object(target / "config.json", config)


def copy_named_files(source: Path, target: Path) -> None:
    """Copies the named chat templates, and the code that the configs name, unless `target` has them."""
    for path in (*source.glob(f"{NAMED_TEMPLATES}/*.jinja"), *_named_code(source)):
        if not (copy := target / path.relative_to(source)).exists():
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def remove_stale_metadata(folder: Path) -> None:
    """Removes, from a folder of unquantized weights, any mention of quantization or of missing code."""
    for name in _QUANTIZATION_FILES:
        (folder / name).unlink(missing_ok=True)
    for path in (folder / name for name in _CONFIGS):
        fields = read_object(path)
        for table in (fields, text_config(fields)):
            for key in QUANTIZATION_KEYS:
                table.pop(key, None)
            if not all(file.exists() for file in _auto_map_files(folder, table)):
                del table["auto_map"]  # transformers has a class of its own, or we could not have loaded it
        if fields != read_object(path):
            write_object(path, fields)


def _named_code(folder: Path) -> set[Path]:
    """The Python files that an `auto_map` names, and those that they import. Nothing here runs them."""
    configs = [read_object(folder / name) for name in _CONFIGS]
    tables = (*configs, *map(text_config, configs))
    waiting = [file for table in tables for file in _auto_map_files(folder, table)]
    waiting += folder.glob(TOKENIZER_CODE)  # it may hold the pattern that splits text
    found: set[Path] = set()
    while waiting:
        file = waiting.pop()
        if file.is_file() and file not in found:
            found.add(file)
            imported = _RELATIVE_IMPORT.findall(file.read_bytes())
            waiting += [folder / f"{name.decode()}.py" for name in imported]
    return found


def _auto_map_files(folder: Path, table: dict[str, Any]) -> list[Path]:
    """The files that `auto_map` names as `module.Class`. `repo--module.Class` is in another repository."""
    modules = re.findall(r'"(\w+)\.\w+"', json.dumps(table.get("auto_map")))
    return [folder / f"{module}.py" for module in modules]
