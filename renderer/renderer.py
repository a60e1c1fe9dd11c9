"""The renderer's public class."""

import datetime
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from paceline._core.reply import Message, Reply, ToolCall, ToolSchema
from renderer.bridge import Bridge
from renderer.chat_template import probe
from renderer.chat_template.jinja import JinjaTemplate
from renderer.chat_template.turn_ends import TurnEnds
from renderer.chat_template.writer import PromptWriter, short_call_id
from renderer.dialects.parser import ParsedReply
from renderer.dialects.registry import dialect_named
from renderer.errors import RenderError
from renderer.messages import check_history, read_message, read_tools
from renderer.model_files import ModelFiles
from renderer.stop_strings import first_stop
from renderer.vocabulary import Vocabulary

_PROMPT_TAIL = 32  # enough tokens to hold a reasoning tag that is spelled out letter by letter


class Renderer:
    """One model's way from messages to token ids, and from ids to a reply. After `load` it does no I/O."""

    def __init__(self, writer: PromptWriter, ends: TurnEnds, keep_reasoning: bool) -> None:
        self._writer = writer  # underscored members are shared with Paceline's own code, and are not public
        self._ends = ends
        self._bridge = Bridge.fit(writer, ends)
        self._roles_that_drop_reasoning = {
            role for role in ("user", "tool") if not keep_reasoning and probe.drops_reasoning(writer, role)
        }
        self._usually_opens_reasoning = self._opens_reasoning(writer.write([probe.QUESTION], []))

    @classmethod
    def load(
        cls,
        name_or_folder: str | Path,
        *,
        dialect: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        reasoning: Literal["keep", "template"] = "keep",
        date: datetime.date | None = None,
    ) -> "Renderer":
        """Loads a model's tokenizer and chat template.

        `dialect` overrides the one found in the template. `template_args` are variables for the template.
        Where the template would drop earlier reasoning, `reasoning="keep"` goes on from the sampled ids and
        `"template"` renders afresh. `date` is the template's "today": by default, the day of loading.
        """
        if reasoning not in ("keep", "template"):
            raise RenderError(f'reasoning must be "keep" or "template", not {reasoning!r}')
        named = None if dialect is None else dialect_named(dialect)
        files = ModelFiles.read(str(name_or_folder))
        template = JinjaTemplate(files, template_args or {}, date or datetime.date.today())
        writer = probe.fit_writer(template, Vocabulary(files), named)
        return cls(writer, TurnEnds.find(writer, files), keep_reasoning=reasoning == "keep")

    @property
    def dialect(self) -> str:
        return self._writer.dialect.name

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end a turn."""
        return self._ends.stop_ids

    def render(self, messages: Sequence[Message], tools: Sequence[ToolSchema] | None = None) -> list[int]:
        """The ids that prompt the next reply."""
        check_history(messages)
        history = [read_message(message, index) for index, message in enumerate(messages)]
        return self._writer.vocabulary.encode(self._writer.write(history, read_tools(tools)))

    def parse(
        self,
        ids: Sequence[int],
        tools: Sequence[ToolSchema] | None = None,
        prompt_ids: Sequence[int] | None = None,
        *,
        stop: Sequence[str] = (),
    ) -> Reply:
        """Parses sampled ids into text, reasoning and tool calls. Never raises, whatever the ids.

        `stop` has the stop strings that the ids were sampled with.
        """
        parsed = self._parse(ids, read_tools(tools), prompt_ids, stop)
        seed = f"{0 if prompt_ids is None else len(prompt_ids)} {parsed.calls}"
        return self._reply(ids, parsed, seed, taken_ids=set())

    def encode(self, text: str) -> list[int]:
        """The ids of plain text that follows other ids. What spells a control token stays text."""
        vocabulary = self._writer.vocabulary
        return vocabulary.encode_continuation(vocabulary.shield(text))

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, control tokens included."""
        return self._writer.vocabulary.decode(ids)

    def _parse(
        self,
        ids: Sequence[int],
        tools: Sequence[ToolSchema],
        prompt_ids: Sequence[int] | None,
        stop: Sequence[str] = (),
        forced_ids: Sequence[int] = (),
    ) -> ParsedReply:
        """`forced_ids` start the reply, and stand between `prompt_ids` and `ids`."""
        dialect, stopped = self._writer.dialect, self._stopped(ids)
        sampled = ids[:-1] if stopped else ids
        text = self.decode([*forced_ids, *sampled])
        if prompt_ids is not None:
            in_reasoning = self._opens_reasoning(self._tail(prompt_ids))
        else:
            has_closing_tag = dialect.reasoning_tags[1] in text
            in_reasoning = self._usually_opens_reasoning and (has_closing_tag or not stopped)
        whole = dialect.parse(text, tools, in_reasoning)
        written = self.decode(sampled) if stop else ""
        if (string := first_stop(written, stop)) is None:
            return whole
        before = dialect.parse(text.removesuffix(written[written.index(string) :]), tools, in_reasoning)
        parsed = whole if len(whole.calls) > len(before.calls) else before  # the string may close a call
        parsed.stop_string, parsed.reasoning_is_open = string, whole.reasoning_is_open
        return parsed

    def _reply(self, ids: Sequence[int], parsed: ParsedReply, id_seed: str, taken_ids: set[str]) -> Reply:
        """A call keeps the id that the model wrote, unless that is taken. Its id is added to `taken_ids`."""
        calls: list[ToolCall] = []
        id_seed = short_call_id(id_seed)
        for call in parsed.calls:
            call_id = call.id
            while not call_id or call_id in taken_ids:
                id_seed = short_call_id(f"{id_seed} {len(calls)}")
                call_id = id_seed
            taken_ids.add(call_id)
            calls.append(ToolCall(call_id, call.name, call.arguments))
        return Reply(
            content="".join(parsed.content).strip(),
            reasoning=parsed.reasoning.strip(),
            tool_calls=calls,
            malformed=parsed.malformed,
            finish="stop" if self._stopped(ids) or parsed.stop_string else "length",
            stop_string=parsed.stop_string,
        )

    def _full_text(self, ids: Sequence[int], prompt_ids: Sequence[int]) -> str:
        """A turn's text, less its stop token. If the prompt opened the reasoning, that tag comes first."""
        text = self.decode(ids[:-1] if self._stopped(ids) else ids)
        tail = self._tail(prompt_ids)
        if not self._opens_reasoning(tail):
            return text
        return tail[tail.rindex(self._writer.dialect.reasoning_tags[0]) :] + text

    def _tail(self, prompt_ids: Sequence[int]) -> str:
        return self.decode(prompt_ids[-_PROMPT_TAIL:])

    def _stopped(self, ids: Sequence[int]) -> bool:
        return len(ids) > 0 and ids[-1] in self.stop_ids

    def _opens_reasoning(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self._writer.dialect.reasoning_tags[0])
