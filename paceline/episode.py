"""`Episode`, through which an env talks to the model."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, AsyncExitStack
from typing import Any, Literal, Protocol

from paceline._core.records import Stop
from paceline._core.reply import Message, Reply, ToolSchema
from paceline._core.task import Split, Task
from paceline._core.tool_schema import Tool, tool_schemas


class EpisodeLimit(Exception):
    """Raised by `chat` when context or turns run out. Let it end `play`; the episode is still scored."""

    def __init__(self, stop: Literal["context", "turns"], message: str) -> None:
        super().__init__(message)
        self.stop = stop


class Policy(Protocol):
    """The model behind an episode. A runner provides it."""

    base_url: str
    api_key: str

    @property
    def reply(self) -> Reply: ...

    @property
    def full_reply(self) -> str: ...

    @property
    def messages(self) -> list[Message]: ...

    def scoring(self) -> AbstractContextManager[None]: ...

    def reward_turn(self, reward: float, turn: int | Reply) -> None: ...

    async def chat(
        self,
        messages: Sequence[Message],
        tools: list[ToolSchema] | None,
        sampling: Mapping[str, Any] | None,
        train: bool,
        role: str | None = None,
    ) -> Reply: ...


class Episode:
    """One attempt at one task: what an env's `setup`, `play` and `score` are given."""

    def __init__(self, task: Task, split: Split, policy: Policy) -> None:
        self.task = task
        self.split = split
        self.state: dict[str, Any] = {}
        """The env's own; never recorded."""
        self.metrics: dict[str, float] = {}
        """Numbers to record with the episode."""
        self.stack = AsyncExitStack()
        """Closed after `score`, also when the episode fails."""
        self.reward: float | None = None
        """What `score` gave; set before `score_group`."""
        self._policy = policy
        self._stop: Stop | None = None
        self._notes: list[str] = []
        self._own_messages: list[list[Message]] = []

    @property
    def stop(self) -> Stop:
        """Why `play` ended. During `play`: the limit that the last chat ran into, or else "done"."""
        if self._stop is not None:
            return self._stop
        limit: EpisodeLimit | None = getattr(self._policy, "limit", None)  # a user's own policy may have none
        return limit.stop if limit else "done"

    @stop.setter
    def stop(self, stop: Stop) -> None:
        self._stop = stop

    @property
    def reply(self) -> Reply:
        """The last reply; an empty one at first."""
        return self._policy.reply

    @property
    def full_reply(self) -> str:
        """The last reply as the model wrote it, with its reasoning and the tags around that."""
        return self._policy.full_reply

    @property
    def messages(self) -> list[Message]:
        """The conversation of `play`'s last chat: what the model was given, and then its reply."""
        return self._own_messages[0] if self._own_messages else self._policy.messages

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        self._own_messages = [messages]  # an env may keep its own history under this name

    @property
    def base_url(self) -> str:
        """An OpenAI-compatible endpoint that plays this episode."""
        return self._policy.base_url

    @property
    def api_key(self) -> str:
        return self._policy.api_key

    @property
    def sdk_env(self) -> dict[str, str]:
        """The environment variables that point OpenAI's and Anthropic's SDKs at this episode."""
        return {
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_BASE": self.base_url,
            "OPENAI_API_KEY": self.api_key,
            "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": self.api_key,
        }

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool | ToolSchema] | None = None,
        *,
        sampling: Mapping[str, Any] | None = None,
        train: bool = True,
        role: str | None = None,
    ) -> Reply:
        """Asks the model to answer `messages`, the whole history in OpenAI's form.

        `sampling` overrides keys of the env's sampling table. The reply takes no loss with
        `train=False`, at temperature 0, or outside `play`. The chats of one `role` are compared only with
        each other, and `Score.roles` can give them a reward of their own.
        """
        schemas = None if tools is None else tool_schemas(tools)
        named = {} if role is None else {"role": role}  # a user's own policy may take none
        return await self._policy.chat(messages, schemas or None, sampling, train, **named)

    def reward_turn(self, reward: float, turn: int | Reply = -1) -> None:
        """Adds to the reward of one of `play`'s turns: the last, or by its index, or that of a reply."""
        self._policy.reward_turn(reward, turn)

    def add_note(self, text: object) -> None:
        """Records a line of text with the episode, such as why it got its reward."""
        self._notes.append(str(text))
