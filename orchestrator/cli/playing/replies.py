"""Replies from a file, in place of a worker's. They become token ids, so all else is as in a run."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.client.router import GroupAffinity, Router, Sampled
from orchestrator.runner.client.session import ModelFailed, TurnOptions
from paceline._core.config.limits import PastLimit, read_limited
from paceline._core.config.tree import ConfigError
from renderer import Renderer


class Replies:
    """The texts of a replies file, handed out in order."""

    def __init__(self, path: Path) -> None:
        self.path, self._used = path, 0
        self._too_long: list[str] = []
        try:
            self._texts = msgspec.json.decode(read_limited(path), type=list[str])
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ConfigError(f"{path}: this is not UTF-8; save the file as UTF-8") from None
        except PastLimit as error:
            raise ConfigError(f"{path}: {error}") from None
        except msgspec.DecodeError as error:
            expected = 'a JSON list of the replies as text, such as ["Let me see.", "4"]'
            raise ConfigError(f"{path}: expected {expected}: {error}") from None

    def next_ids(self, renderer: Renderer, max_tokens: int | None) -> list[int]:
        """The next reply through its stop token, which is added if the text has none."""
        if self._used == len(self._texts):
            raise ModelFailed(f"ran out of replies: {self.path} has {self._used}, and another was asked for")
        ids = renderer._writer.vocabulary.encode_continuation(self._texts[self._used])
        self._used += 1
        ids.append(renderer.stop_ids[0])
        end = next(index for index, token in enumerate(ids, 1) if token in renderer.stop_ids)
        if max_tokens and end > max_tokens:
            self._too_long.append(f"reply {self._used} has {end} tokens; a run would cut it at {max_tokens}")
        return ids[:end]

    def notes(self) -> Iterator[str]:
        yield from self._too_long
        if unused := len(self._texts) - self._used:
            yield f"{unused} of the {len(self._texts)} replies in {self.path} went unused"


class ScriptedRouter(Router):
    """Answers every request for tokens with the next reply, and reaches no worker."""

    def __init__(self, client: RendererClient, replies: Replies) -> None:
        super().__init__(client.http, "", [], lambda url: None)
        self._renderer, self._replies = client.renderer, replies

    async def generate(
        self,
        prompt: list[int],
        options: TurnOptions,
        affinity: GroupAffinity,
        routing_start: int | None = None,
    ) -> Sampled:
        ids = self._replies.next_ids(self._renderer, options.sampling.max_tokens)
        return Sampled(ids, [0.0] * len(ids), [0] * len(ids))
