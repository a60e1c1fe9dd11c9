"""The task, and the splits that it may come from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from paceline._core.reply import Message, ToolSchema

Split = Literal["train", "eval"]


@dataclass(frozen=True)
class Task:
    """One problem that an env poses."""

    id: str
    prompt: str | list[Message] | None = None
    answer: Any = None
    info: dict[str, Any] = field(default_factory=dict)

    def paceline_conversation(self) -> tuple[list[Message], list[ToolSchema]] | None:
        """The messages and tools that SFT trains on. With None: the prompt, answer and env's tools."""
        return None

    def paceline_identity(self) -> Any:
        """Plain data that is equal just for tasks that repeat each other. With None, the fields decide."""
        return None

    def paceline_extra(self) -> Any:
        """Plain data besides the four fields that affects the score. If it changes, an eval is run again."""
        return None
