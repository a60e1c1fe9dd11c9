"""Rewrites an export's configs to match training: its stop tokens, its tool format, and its origin."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.runner.client.rendering import dialect_name, template_args_of
from paceline._core.arrays import ints
from paceline._core.config.resolved import from_toml
from paceline._core.config.schema import Config
from paceline._core.hub import cached_folder
from paceline._core.model_description import (
    EXPORT_RECORD,
    NAMED_TEMPLATES,
    copy_named_files,
    read_object,
    remove_stale_metadata,
    rope_tables,
    text_config,
    write_object,
)
from paceline._core.process.user_code import NotFound
from paceline._core.records import decode_record
from paceline._core.runfolder.continuity import warn_of_misread_model
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.lookup import is_there, read_if_there
from renderer import Renderer, RenderError
from renderer.chat_template import fallback, probe
from renderer.chat_template.prologue import with_prologue
from renderer.chat_template.writer import PromptWriter
from renderer.model_files import PROCESSOR_FILES, ModelFiles
from renderer.tokenizer import names_disregarded_class

log = logging.getLogger(__name__)


def describe_export(folder: RunFolder, step: int, export: Path) -> None:
    """Rewrites the configs in `export`, which holds a copy of that step's version."""
    resolved = read_if_there(folder.resolved_config)
    config = from_toml(resolved) if resolved else None
    if config and (base := cached_folder(config.model.name)):
        copy_named_files(base, export)  # a version of an earlier release lacks them
    if step:  # step 0 is the base model as it came, which may be quantized
        warn_of_misread_model(export)
        remove_stale_metadata(export)
    write_object(export / EXPORT_RECORD, _record(folder, step, config))
    try:
        renderers = _renderers(export, config)
        _write_stops(export, [stop for renderer in renderers for stop in renderer.stop_ids])
        if _needs_prologue(folder, renderers[0]):
            _write_templates(export, renderers[0]._writer)
    except (RenderError, NotFound) as error:
        log.warning("The export may not stop, or render tools, as training did: %s", error)


def describe_adapter(export: Path) -> None:
    """Takes config.json away, since with it loaders would look for a whole model here."""
    for rope in rope_tables(text_config(read_object(export / "config.json"))):
        if "long_factor" in rope and rope["short_factor"] == rope["long_factor"]:
            log.warning(
                "Training used LongRoPE's long factors at every length, which an adapter cannot record. "
                "Set the base model's short_factor to its long_factor, or export without --adapter."
            )
    with contextlib.suppress(RenderError):  # `describe_export` has warned of it
        if names_disregarded_class(ModelFiles.read(str(export))):
            path = export / "tokenizer_config.json"
            write_object(path, read_object(path) | {"tokenizer_class": "PreTrainedTokenizerFast"})
    (export / "config.json").unlink()


def _record(folder: RunFolder, step: int, config: Config | None) -> dict[str, Any]:
    record: dict[str, Any] = {"step": step}
    if is_there(folder.identity_file):
        identity = folder.identity()
        record |= {"run": identity.id, "run_name": folder.path.resolve().name, "base_model": identity.model}
    if config:
        record |= msgspec.structs.asdict(config.renderer)
        record["dialect"] = config.renderer.dialect and Path(config.renderer.dialect).name
        envs = config.train.envs
        record["env_template_args"] = {name: template_args_of(config, env) for name, env in envs.items()}
    return record


def _renderers(export: Path, config: Config | None) -> list[Renderer]:
    """A renderer for each set of template arguments that training used."""
    if not config:
        return [Renderer.load(export)]
    dialect = dialect_name(config.renderer.dialect) if config.renderer.dialect else None
    of_each_env = [template_args_of(config, env) for env in config.train.envs.values() or [None]]
    distinct = {repr(arguments): arguments for arguments in of_each_env}
    return [Renderer.load(export, dialect=dialect, template_args=each) for each in distinct.values()]


def _write_stops(export: Path, stop_ids: list[int]) -> None:
    path = export / "generation_config.json"
    if not (settings := read_object(path)):
        described = text_config(read_object(export / "config.json"))
        settings = {key: described.get(key) for key in ("bos_token_id", "pad_token_id")}
    settings.pop("_from_model_config", None)  # it lets transformers put config.json's end token back
    stops = list(dict.fromkeys(stop_ids))
    write_object(path, settings | {"eos_token_id": stops[0] if len(stops) == 1 else stops})


def _needs_prologue(folder: RunFolder, renderer: Renderer) -> bool:
    """Whether the exported template needs our tool format: if it lacks one, or training replaced its own."""
    writer = renderer._writer
    if not writer.lists_tools and probe.prints_tool_list(writer):
        return _saw_our_tool_list(folder, renderer)
    return not (writer.lists_tools and writer.prints_calls and writer.takes_system)


def _saw_our_tool_list(folder: RunFolder, renderer: Renderer) -> bool:
    for path in folder.groups.glob("*/*.msgpack"):
        for episode in decode_record(path.read_bytes()).episodes[:1]:
            prompts = (renderer.decode(ints(turn.new_prompt_ids).tolist()) for turn in episode.turns)
            if any(f"{fallback.TOOLS_HEADING}\n{{" in prompt for prompt in prompts):
                return True
    return False


def _write_templates(export: Path, writer: PromptWriter) -> None:
    """Writes each chat template to its own file, and removes older copies that a loader might find."""
    templates = ModelFiles.read(str(export)).templates
    for name, text in (templates | with_prologue(writer, templates)).items():
        named = export / NAMED_TEMPLATES / f"{Path(name).name}.jinja"
        path = export / "chat_template.jinja" if name == "default" else named
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    (export / "chat_template.json").unlink(missing_ok=True)
    for path in (export / name for name in ("tokenizer_config.json", *PROCESSOR_FILES)):
        settings = read_object(path)
        if settings.pop("chat_template", None):
            write_object(path, settings)
