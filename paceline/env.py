"""The base class of every environment."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from paceline._core.reply import Message, ToolSchema, as_messages
from paceline._core.rewards import Score
from paceline._core.task import Task
from paceline._core.tool_schema import Tool
from paceline.episode import Episode
from paceline.tools import call_tools


class Model(Protocol):
    """The policy's length limit and tokenizer, which is that of `model.name` even with an endpoint."""

    @property
    def max_length(self) -> int:
        """How many tokens a prompt and its reply may have together."""

    def count_tokens(
        self, prompt: str | Sequence[Message], tools: Sequence[Tool | ToolSchema] | None = None
    ) -> int:
        """Counts text alone, or messages with the chat template, as the worker would get them.

        It blocks for about a second per million tokens, so count long prompts in a plain `def` hook.
        """


class Env:
    """An environment: a source of tasks, with the way to play and score them.

    It is built once per runner, with the config's `args` as keyword arguments. `tasks` and every async hook
    but `play` may be either `async def` or plain `def`, which runs in a thread.
    """

    tools: Sequence[Tool] = ()
    """Typed functions that the default `play` offers to the model."""
    max_turns: int | None = None
    """How many chats an episode may make, unless the config says."""
    max_concurrency: int | None = None
    """How many episodes of this env may run at once."""
    report_by: Sequence[str] = ()
    """Keys of `task.info` by which `paceline eval` breaks the score down."""

    if TYPE_CHECKING:  # an env that is also a pydantic model would take this for a field
        model: Model
        """Set before `start`, unless the env has an attribute of that name already."""

    def tasks(self, split: str) -> Sequence[Task]:
        """The tasks of "train" or "eval": anything with `__len__` and `__getitem__`, in a fixed order."""
        raise NotImplementedError(f"{type(self).__name__} must define tasks()")

    def resources(self, task: Task) -> dict[str, float]:
        """What one episode of the task needs of its runner's machine: "cpus" and "memory_gib", or neither."""
        return {}

    async def start(self) -> None:
        """Runs once per runner, before `tasks`."""

    async def close(self) -> None:
        """Runs once per runner, at the end."""

    async def setup(self, episode: Episode) -> None:
        """Prepares one episode. Put what must be closed on `episode.stack`."""

    async def play(self, episode: Episode) -> None:
        """Answers the task's prompt, calling `self.tools` until the model replies without a call."""
        if episode.task.prompt is None:
            raise ValueError(f"task {episode.task.id} has no prompt, so its env must define play()")
        messages = list(as_messages(episode.task.prompt))
        while True:
            reply = await episode.chat(messages, self.tools)
            answers = await call_tools(self.tools, reply, episode) if self.tools else []
            if not answers:
                return
            messages += [reply.message, *answers]

    async def score(self, episode: Episode) -> float | Score:
        """The episode's reward."""
        if type(self).score_group is Env.score_group:
            raise NotImplementedError(f"{type(self).__name__} must define score() or score_group()")
        return 0.0

    async def score_group(self, episodes: list[Episode]) -> Sequence[float | Score] | None:
        """New rewards for a group's episodes that did not fail, in order; or None to keep theirs."""
        return None

    # Optional hooks for the commands. The prefix keeps them apart from the names that a subclass has.

    @classmethod
    def paceline_default_args(
        cls, args: dict[str, Any], train_args: list[dict[str, Any]], eval_args: list[dict[str, Any]]
    ) -> dict[str, Any]:
        """JSON values for arguments that `args` leaves out, given those of every use of this env."""
        return {}

    @classmethod
    def paceline_check_args(cls, args: dict[str, Any], max_length: int) -> "Env | None":
        """Raises `FatalError` for a mistake, with a line "args.NAME: ..." for each, before a run starts.

        It may return an instance whose plain `tasks` is quick and needs no `start`, to have that checked too.
        """
        return None

    @classmethod
    def paceline_check_machine(cls) -> None:
        """Raises `FatalError` if this machine cannot play the env. `paceline check` does not ask."""

    @classmethod
    def paceline_report(cls, report: dict[str, Any]) -> list[str]:
        """Lines for `paceline eval` to print. It may add keys to `report`, its entry in eval-report.json."""
        return []

    def paceline_revision(self) -> int:
        """Raise it when rewards change and neither code nor args show it, so that no old result is reused."""
        return 1

    def paceline_tasks_are_random(self) -> bool:
        """Whether each task is an independent draw, so that two equal ones are no repeats."""
        return False
