"""Loads the renderer that a config describes."""

import datetime

from paceline.config.schema import Config
from paceline.hub import model_folder
from paceline.process.role import Fatal
from paceline.process.user_code import NotFound, load_named
from renderer import Renderer, RenderError
from renderer.dialects.registry import dialect_named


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
    """A user's file registers its dialect as it loads, and keeps the name that this returns."""
    return load_named(reference) if ":" in reference else reference


def check_dialect(reference: str) -> None:
    try:
        dialect_named(dialect_name(reference))
    except RenderError as error:
        raise NotFound(str(error)) from None
