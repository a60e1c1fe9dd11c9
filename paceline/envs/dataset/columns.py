"""Turns rows into tasks, by the columns that the config names or that data sets commonly have."""

import logging
import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paceline import FatalError, Task
from paceline.envs._shared.core import Message, ToolSchema, as_messages, is_medium, suggestion
from paceline.envs._shared.formats.base import DataError, Row, Rows, folded
from paceline.envs._shared.splits import Pool, as_fingerprints, fingerprint
from paceline.envs.dataset.cells import as_text, cell, filled, is_empty, present
from paceline.envs.dataset.chat import (
    are_tools,
    decoded,
    is_chat,
    medium_in,
    read_messages,
    read_tools,
    with_system_message,
    with_text_at_the_end,
)
from paceline.envs.dataset.conversations import COLUMNS as CONVERSATION_COLUMNS
from paceline.envs.dataset.conversations import COMPLETION, conversation_column, text_of_reply
from paceline.envs.dataset.known_columns import (
    ALWAYS_READ,
    CHOICES,
    LEFT_OUT_OF_A_GUESS,
    PARTS_OF_A_PROMPT,
    known_columns,
)
from paceline.envs.dataset.multiple_choice import MultipleChoice
from paceline.envs.dataset.options import Options, Reading, read_options
from paceline.envs.dataset.row_task import RowTask

log = logging.getLogger(__name__)

_PROMPT_NAMES = ("prompt", "question", "problem", "messages", "input", "query", "instruction")
_ANSWER_NAMES = ("answer", "target", "ground_truth", "expected", "label", "solution", "output")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^\W\d](?:[\w. -]|\[\d+\])*)\}")
_ONE_WORD = re.compile(r"[\w.+/-]*", re.ASCII)


@dataclass(frozen=True)
class Columns:
    """What the config says about the columns."""

    prompt: str | None
    """A column, or a template such as "{context} {question}"."""
    answer: str | None
    """Empty if there is none."""
    completion: str | None
    id: str | None
    system_prompt: str | None
    tools: str | None
    choices: str | list[str] | None
    choice_answer: Reading | None
    needs_choices: bool
    choice_as_answer: Callable[[Any, Options, list[int]], Any]
    """Gives a multiple-choice task's answer, for the cell, the options and the right ones."""
    report_by: Sequence[str]
    needs_answer: bool
    answer_may_be_empty: bool
    read_answer: Callable[[Any], Any]
    """Gives the task's answer for a cell, or raises ValueError."""

    @property
    def template_fields(self) -> list[str]:
        names = _PLACEHOLDER.findall(self.prompt or "")
        return [name.replace("[", ".").replace("]", "") for name in names if name]

    @property
    def expected(self) -> list[str]:
        prompts = self.template_fields or ([self.prompt] if self.prompt else _PROMPT_NAMES)
        answers = [self.answer] if self.answer else [*_ANSWER_NAMES, self.completion or COMPLETION]
        return [*prompts, *answers, *CONVERSATION_COLUMNS]

    def conversation_in(self, first_row: Row) -> str | None:
        """The column of whole conversations, unless the rows make tasks without it."""

        def has(names: Iterable[str]) -> bool:
            return any(cell(first_row, name, ...) is not ... for name in names)

        if self.answer or self.template_fields or self.completion:
            return None
        found = conversation_column(first_row, self.prompt)
        if found not in CONVERSATION_COLUMNS and has([COMPLETION]):
            return None
        prompt = self.prompt or next((name for name in _PROMPT_NAMES if has([name])), found)
        has_own_task = prompt != found and (not self.needs_answer or has([*_ANSWER_NAMES, "answerKey"]))
        return None if has_own_task else found


class TaskMaker:
    """Makes the tasks of one source."""

    def __init__(self, rows: Rows, label: str, columns: Columns) -> None:
        """A task without an id of its own is named by `label` and its row's number."""
        self._rows, self._label, self._columns = rows, label, columns
        self._first = rows[0]
        self._left_out: set[str] = set()
        self._may_hold_media: set[int] = set()
        self._fields = [self._named("prompt", name) for name in columns.template_fields]
        self._inputs = self._fields or [self._required("prompt", columns.prompt, _PROMPT_NAMES)]
        if not columns.prompt:
            self._refuse_partial_prompt(self._inputs[0])
        self._answer = self._usual(_ANSWER_NAMES) if columns.answer is None else None
        self._completion = self._named("completion", columns.completion) if columns.completion else None
        self._completion = self._completion or self._usual([COMPLETION])
        if columns.answer or columns.needs_answer:
            usual = (*_ANSWER_NAMES, "answerKey", self._completion or COMPLETION)
            self._answer = self._required("answer", columns.answer, usual)
        # Any other column of messages reaches a user's scorer as it is.
        is_stand_in = not (columns.answer or self._usual(_ANSWER_NAMES))
        self._answers_by_completion = is_stand_in and self._answer == self._completion
        self._completion = self._completion or conversation_column(self._first, None) or self._answer
        if self._answer in self._inputs:
            raise FatalError(f"args.prompt: shows the model {self._answer!r}, which is the answer's column")
        self._id = self._named("id", columns.id) if columns.id else self._usual(["id"])
        for name in columns.report_by:
            self._named("report_by", name)
        if columns.tools:
            self._named("tools_column", columns.tools)
        may_guess = not columns.prompt or columns.needs_choices
        self._choice = MultipleChoice(columns.choices, self._fields, may_guess, columns.choice_answer)
        for name in self._choice.columns:
            self._named("choices", name)
        known = known_columns(tuple(self._first))
        if columns.needs_choices and not (self._choice.columns or known.choices or known.one_for_each_option):
            raise self._no_column("no column is named like a task's choices; name one in args.choices")

    def pool(self) -> Pool:
        """Reads every row once, so that a bad one stops the start and not an episode hours later."""
        prints, ids = bytearray(), array("q")
        used = [*self._inputs, *filter(None, (self._answer, self._id, self._columns.tools))]
        used += [*self._choice.columns, *ALWAYS_READ, *([] if self._columns.prompt else LEFT_OUT_OF_A_GUESS)]
        # Rows that differ only in a list of options are different tasks.
        has_options = not self._columns.prompt and bool(self._usual(CHOICES))
        names_others = bool(self._choice.columns or self._columns.tools)
        usual_media = known_columns(tuple(self._first)).media  # the scan may leave these columns out
        for index, row in enumerate(self._rows.scan(used)):
            try:
                question, answer = self._question(row), self._answer_of(row)
                options = None
                known = known_columns(tuple(row))
                if self._medium_in(question, known.media or usual_media):
                    self._may_hold_media.add(index)
                if names_others or not known.is_empty:
                    options = self._choice.survey(row, answer)
                    self._check_other_columns(row)
                prints += fingerprint([question, options.texts] if options and has_options else question)
                if self._id:
                    ids.append(hash(self._id_of(row)))
            except ValueError as error:
                raise DataError(f"{self._rows.place(index)}: {error}") from None
        self._check_ids(np.frombuffer(ids, dtype=np.int64))
        self._choice.warn(self._label)
        self._warn_of_left_out()
        return Pool(self._task, as_fingerprints(prints), self._find_medium)

    def _find_medium(self, indices: Iterable[int]) -> str | None:
        """Only these few rows are read whole, since a column of images is large."""
        for index in filter(self._may_hold_media.__contains__, map(int, indices)):
            row = self._rows[index]
            columns = [
                name for name in self._unshown(known_columns(tuple(row)).media) if is_medium(row[name])
            ]
            if medium := self._medium_in(self._question(row), columns):
                return f"{self._rows.place(index)}: the prompt holds {medium}"
        return None

    def _medium_in(self, question: Any, media_columns: list[str]) -> str | None:
        chat = None if self._fields else self._chat_in(question)
        return medium_in(chat or question, media_columns)

    def _task(self, index: int) -> Task:
        row = self._rows[index]
        question, answer = self._question(row), self._answer_of(row)
        taken = {folded(name) for name in (*self._inputs, self._answer or "")}
        options = self._choice.options(row, answer)
        right = options.named_by(answer, self._choice.reading.chosen) if options else []
        if options and self._choice.field and answer is not None and not right:
            options = None  # a list that merely has that name
        prompt = self._prompt(row, question, answer, options)
        plain_prompt = self._with_own_system_prompt(self._filled_in(question))
        earlier = {} if prompt == plain_prompt else {"prompt": plain_prompt}
        if options and right:
            earlier["answer"] = answer
            answer = self._columns.choice_as_answer(answer, options, right)
        return RowTask(
            id=self._id_of(row) if self._id else f"{self._label}-{index + 1}",
            prompt=prompt,
            answer=answer,
            info={name: value for name, value in row.items() if folded(name) not in taken},
            row=row,
            tools=self._tools(row),
            options=options,
            right_options=right,
            _paceline_earlier=earlier,
            completion_column=None if right and self._completion == self._answer else self._completion,
        )

    def _prompt(self, row: Row, question: Any, answer: Any, options: Options | None) -> str | list[Message]:
        prompt = self._filled_in(question, options)
        if not self._fields:
            prompt = self._chat_in(prompt) or prompt
        if options and not self._choice.is_in_prompt(row, answer):
            prompt = with_text_at_the_end(prompt, options.shown)
        if system := self._system_prompt_in(row):
            return with_system_message(prompt, system)
        return self._with_own_system_prompt(prompt)

    def _system_prompt_in(self, row: Row) -> str | None:
        """The row's system prompt. A cell of one word is taken for a system's name, and skipped."""
        names = known_columns(tuple(row)).system if self._columns.system_prompt is None else []
        texts = (row[name] for name in self._unshown(names) if isinstance(row[name], str))
        return next((text for text in texts if not _ONE_WORD.fullmatch(text.strip())), None)

    def _unshown(self, names: list[str]) -> list[str]:
        return [name for name in names if name not in self._inputs and name != self._answer]

    def _filled_in(self, question: Any, options: Options | None = None) -> Any:
        if not self._fields:
            return question
        texts = question if len(self._fields) > 1 else [question]
        values = (
            options.shown if options and name == self._choice.field else text
            for name, text in zip(self._fields, texts, strict=True)
        )
        return _PLACEHOLDER.sub(lambda at: next(values) if at[1] else at[0][0], str(self._columns.prompt))

    def _with_own_system_prompt(self, prompt: str | list[Message]) -> str | list[Message]:
        if not (system := self._columns.system_prompt):
            return prompt
        messages = as_messages(prompt)
        rest = messages[1:] if messages[0]["role"] == "system" else messages
        return [{"role": "system", "content": system}, *rest]

    def _chat_in(self, question: Any) -> list[Message] | None:
        """Messages that a cell holds as JSON text."""
        if isinstance(question, str) and question.startswith("[") and is_chat(found := decoded(question)):
            name = self._inputs[0]
            try:
                return read_messages(name, found)
            except ValueError as error:
                raise ValueError(f'{error}. To show it as text, set args.prompt = "{{{name}}}"') from None
        return None

    def _tools(self, row: Row) -> list[ToolSchema]:
        if name := self._columns.tools:
            return [] if is_empty(value := cell(row, name)) else read_tools(name, value)
        names = self._unshown(known_columns(tuple(row)).tools) if name is None else []
        return [tool for name in names if are_tools(row[name]) for tool in read_tools(name, row[name])]

    def _check_other_columns(self, row: Row) -> None:
        self._tools(row)
        if not self._columns.prompt:
            names = self._unshown(known_columns(tuple(row)).left_out)
            self._left_out.update(name for name in names if not is_empty(row[name]) and row[name] != "auto")

    def _warn_of_left_out(self) -> None:
        if self._left_out:
            log.warning(
                f"{self._label}: the model does not get {', '.join(map(repr, sorted(self._left_out)))}. "
                f'If that is meant, set args.prompt = "{self._inputs[0]}". Text can go into a template there'
            )

    def _question(self, row: Row) -> Any:
        """What a row puts in its prompt: text, messages, or the texts for a template."""
        if len(self._inputs) > 1:
            texts = [self._as_text(name, present(row, name)) for name in self._inputs]
            if not "".join(texts).strip():
                raise ValueError("every column of the prompt is empty")
            return texts
        name = self._inputs[0]
        value = filled(row, name)
        is_messages = isinstance(value, list) and not self._fields
        return read_messages(name, value) if is_messages else self._as_text(name, value)

    def _as_text(self, name: str, value: Any) -> str:
        if name == self._choice.field and not isinstance(value, str):
            options = read_options(value)
            value = options.texts if options and options.own_labels else value
        return as_text(name, value)

    def _answer_of(self, row: Row) -> Any:
        if self._answer is None:
            return None
        read = cell if self._columns.answer_may_be_empty else filled
        value = read(row, self._answer)
        if self._answers_by_completion and is_chat(replies := decoded(value)):
            value = text_of_reply(replies[-1])
        return self._columns.read_answer(value)

    def _id_of(self, row: Row) -> str:
        name = str(self._id)
        value = filled(row, name) if self._columns.id else cell(row, name)
        return "" if value is None else str(value)

    def _check_ids(self, hashes: Any) -> None:
        order = np.argsort(hashes, kind="stable")
        repeats = order[1:][hashes[order[1:]] == hashes[order[:-1]]]
        if len(repeats) and self._columns.id:
            index = int(repeats.min())
            raise DataError(
                f"{self._rows.place(index)}: the id {self._id_of(self._rows[index])} occurs twice"
            )
        if len(repeats) or hash("") in hashes:
            self._id = None  # a column that merely has that name

    def _refuse_partial_prompt(self, guess: str) -> None:
        parts = [self._usual([name]) for name in PARTS_OF_A_PROMPT]
        if other := next((name for name in parts if name and name != guess), None):
            raise FatalError(
                f"args.prompt: is required, as {guess!r} alone would leave out {other!r}. "
                f'Set it to "{guess}", or to a template that has both {{{guess}}} and {{{other}}}'
            )

    def _required(self, argument: str, given: str | None, usual: Iterable[str]) -> str:
        found = self._named(argument, given) if given else self._usual(usual)
        if not found:
            raise self._no_column(f"no column is named like a task's {argument}; name one in args.{argument}")
        return found

    def _named(self, argument: str, name: str) -> str:
        if cell(self._first, name, ...) is ...:
            hint = suggestion(name, self._first)
            if not hint and self._columns.template_fields and argument == "prompt":
                hint = "; write {{ and }} for braces that are text"
            raise self._no_column(f"there is no column {name!r} for args.{argument}{hint}")
        return self._usual([name]) or name

    def _usual(self, names: Iterable[str]) -> str | None:
        spellings = {folded(name): name for name in self._first} | {name: name for name in self._first}
        return next(
            filter(None, (spellings.get(name) or spellings.get(folded(name)) for name in names)), None
        )

    def _no_column(self, problem: str) -> DataError:
        return DataError(f"{self._rows.place(0)}: {problem} (the columns are {', '.join(self._first)})")


def with_columns_in_info(pool: Pool, names: Sequence[str]) -> Pool:
    def make(index: int) -> Task:
        task = pool.make(index)
        assert isinstance(task, RowTask)
        return replace(task, info={**task.info, **{name: cell(task.row, name) for name in names}})

    return replace(pool, make=make)
