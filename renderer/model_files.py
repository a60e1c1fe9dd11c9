"""Reads what the renderer needs from a model's folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.hub import ModelNotFound, model_folder
from renderer.errors import RenderError


@dataclass(frozen=True)
class ModelFiles:
    tokenizer_path: Path
    tokenizer_config: dict[str, Any]
    templates: dict[str, str]
    """Jinja source by name: `default`, and perhaps `tool_use`."""
    named_tokens: dict[str, str]
    """`bos_token`, `eos_token` and so on, which templates read as variables."""
    eos_ids: list[int]

    @classmethod
    def read(cls, name_or_folder: str) -> "ModelFiles":
        try:
            folder = model_folder(name_or_folder, weights=False)
        except ModelNotFound as error:
            raise RenderError(str(error)) from error
        if not (folder / "tokenizer.json").exists():
            raise RenderError(f"{name_or_folder} has no tokenizer.json")
        config = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
        templates = _read_templates(folder, config)
        if "default" not in templates:
            raise RenderError(
                f"{name_or_folder} has no chat template: use an instruct model, "
                "or put a chat_template.jinja in its folder"
            )
        return cls(folder / "tokenizer.json", config, templates, _named_tokens(config), _eos_ids(folder))


def _read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise RenderError(f"{path} is not a JSON object: {error}") from error


def _read_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    if (folder / "chat_template.jinja").exists():
        paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
        paths["default"] = folder / "chat_template.jinja"
        return {name: path.read_text(encoding="utf-8") for name, path in paths.items()}
    inline = config.get("chat_template") or _read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(inline, list):
        return {entry["name"]: entry["template"] for entry in inline}
    if isinstance(inline, str):
        return {"default": inline}
    return inline or {}


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    entries = config | extra if isinstance(extra, dict) else config
    tokens = {}
    for name, value in entries.items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            tokens[name] = text
    return tokens


def _eos_ids(folder: Path) -> list[int]:
    eos = _read_json(folder / "generation_config.json").get("eos_token_id")
    if eos is None:
        return []
    return [eos] if isinstance(eos, int) else list(eos)
