"""Loads the renderer that a config describes."""

import datetime

from orchestrator.user_code import load_named
from paceline.config.schema import Config
from paceline.hub import model_folder
from paceline.role import Fatal
from renderer import Renderer, RenderError, register_dialect


def load_renderer(config: Config, today: datetime.date) -> Renderer:
    settings = config.renderer
    try:
        return Renderer.load(
            model_folder(config.model.name, weights=False),
            dialect=dialect_name(settings.dialect) if settings.dialect else None,
            template_args=settings.template_args,
            reasoning=settings.reasoning,
            date=today,
        )
    except RenderError as error:
        raise Fatal(f"cannot render chats for {config.model.name}: {error}") from error


def dialect_name(reference: str) -> str:
    """Registers the dialect first, if it is the user's own."""
    if ":" not in reference:
        return reference
    register_dialect(load_named(reference))
    return reference
