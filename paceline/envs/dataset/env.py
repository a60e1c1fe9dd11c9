"""One question and one scored reply for each row of a data file or a Hugging Face data set."""

import functools
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from paceline import Episode, FatalError, Score, Task
from paceline.envs._shared.arguments import Seconds, as_list, check_types
from paceline.envs._shared.core import as_messages, require_extra, suggestion, tools_by_name
from paceline.envs._shared.formats.base import Rows, folded
from paceline.envs._shared.patterns import last_match, names_reasoning
from paceline.envs._shared.rows import format_of
from paceline.envs._shared.splits import Pool, SplitEnv
from paceline.envs.dataset.columns import Columns, TaskMaker, with_columns_in_info
from paceline.envs.dataset.conversation_tasks import ConversationTasks
from paceline.envs.dataset.conversations import calls_of_reply
from paceline.envs.dataset.options import Options, Reading
from paceline.envs.dataset.row_task import RowTask
from paceline.envs.dataset.scorers.base import NoScorer, Scorer
from paceline.envs.dataset.scorers.choice import Choice
from paceline.envs.dataset.scorers.function import UserFunction
from paceline.envs.dataset.scorers.math import MathEquality
from paceline.envs.dataset.scorers.text import AnswerAsPattern, Exact, PatternThenExact
from paceline.envs.dataset.sources import HubDataset, file_rows, find_files, is_saved_data_set

log = logging.getLogger(__name__)

_SCORERS = ("exact", "choice", "regex", "math", "judge", "none")
_EVAL_SPLITS = ("validation", "test")
_QUICK_BYTES = 1 << 24
_MATH_TIMEOUT_S = 20.0


@dataclass(kw_only=True, eq=False, repr=False)
class Dataset(SplitEnv):
    """The `dataset` env. Its fields are the arguments that docs/datasets.md describes."""

    path: str | list[str] | None = None
    eval_path: str | list[str] | None = None
    encoding: str | None = None

    dataset: str | None = None
    subset: str | None = None
    revision: str | None = None
    split: str | None = None
    eval_split: str | None = None
    hf_token: str | None = None

    prompt: str | None = None
    answer: str | None = None
    completion: str | None = None
    id: str | None = None
    system_prompt: str | None = None
    tools_column: str | None = None
    choices: str | list[str] | None = None
    choice_answer: Reading | None = None
    report_by: Sequence[str] = field(default_factory=list)

    scorer: str | None = None
    pattern: str | None = None
    answer_pattern: str | None = None
    ignore_case: bool = False
    judge: dict[str, Any] | None = None
    math_timeout_s: Seconds = _MATH_TIMEOUT_S

    _SOURCE_ARGS = ("path", "dataset", "subset", "split")

    def __post_init__(self) -> None:
        if isinstance(self.report_by, str):
            self.report_by = [self.report_by]
        check_types(self)
        self._files = find_files(self.path or [])
        self._eval_files = find_files(self.eval_path or [])
        self._check_sources()
        self._pattern, self._answer_pattern = self._compiled("pattern"), self._compiled("answer_pattern")
        self._scorer = self._new_scorer()
        if self.answer == "" and self._needs_answer:
            raise FatalError(
                "args.answer: is empty, but this way of scoring needs an answer; "
                'to leave all scoring to a group judge, set args.scorer = "none"'
            )
        for name in ("prompt", "system_prompt", "pattern", "answer_pattern"):
            if lost := re.search(r"[\b\f]", getattr(self, name) or ""):
                raise FatalError(
                    f"args.{name}: holds the control character {lost[0]!r}; "
                    "to keep a backslash in TOML, put the text in 'single quotes'"
                )
        for name, reason in self._unused_arguments():
            log.warning("args.%s has no effect: %s", name, reason)

    def _is_quick_to_read(self) -> bool:
        """Small local files are read whole by the check. Other data is first read when the run starts."""
        files = [*self._files, *self._eval_files]
        is_local = not self.dataset and all(file.is_file() for file in files)
        return is_local and sum(file.stat().st_size for file in files) < _QUICK_BYTES

    def paceline_revision(self) -> int:
        return self._scorer.revision + int(self._pattern_sees_reasoning)

    @property
    def _pattern_sees_reasoning(self) -> bool:
        return names_reasoning(self.pattern or "")

    def tasks(self, split: str) -> Sequence[Task]:
        if type(self).play is Dataset.play:  # so that a subclass's bad tool stops the start
            tools_by_name(self.tools)
        shown = self.report_by if split == "eval" else ()  # a new breakdown must not stop a resume
        return self._choose_tasks(
            split,
            lambda: with_columns_in_info(self._main_pool, shown),
            self._eval_pool and with_columns_in_info(self._eval_pool, shown),
            may_overlap=self.allow_overlap or (bool(self._files) and self._files == self._eval_files),
        )

    async def play(self, episode: Episode) -> None:
        """A row's tools are offered but have no code behind them, so the first reply is the one to score."""
        task = episode.task
        if isinstance(task, RowTask) and task.tools and task.prompt and not self.tools:
            await episode.chat(as_messages(task.prompt), task.tools)
        else:
            await super().play(episode)

    async def score(self, episode: Episode) -> float | Score:
        task = episode.task
        expected = task.last_reply if isinstance(task, RowTask) else None
        # The other scorers compare text, and would find every reply without any to be right.
        if expected and not isinstance(self._scorer, UserFunction | NoScorer) and expected.get("tool_calls"):
            return float(calls_of_reply(expected) == calls_of_reply(episode.reply.message))
        candidate: str | None = episode.reply.content.strip()
        if self._pattern:
            text = episode.full_reply if self._pattern_sees_reasoning else episode.reply.content
            candidate = last_match(self._pattern, text)
            episode.metrics["pattern_matched"] = float(candidate is not None)
        return 0.0 if candidate is None else await self._scorer.score(candidate, episode)

    async def close(self) -> None:
        await self._scorer.close()

    @functools.cached_property
    def _main_pool(self) -> Pool:
        if self._hub_name:
            return self._split_pool(self._main_split)
        if not self._files:
            raise FatalError("args.path: is required for training")
        if self._files == self._eval_files and self._eval_pool:
            return self._eval_pool
        return self._file_pool(self._files)

    @functools.cached_property
    def _eval_pool(self) -> Pool | None:
        if self._eval_files:
            return self._file_pool(self._eval_files)
        if self.eval_split:
            return self._split_pool(self.eval_split)
        # A config that only evaluates, and names a split, means that split.
        may_guess_split = self.split in (None, "train") if self.eval_size == "auto" else not self.split
        if self._hub_name and may_guess_split and self.eval_size in (None, "auto"):
            usual = [name for name in _EVAL_SPLITS if name in self._hub.splits and name != self._main_split]
            return self._split_pool(usual[0]) if usual else None
        return None

    @property
    def _hub_name(self) -> str | None:
        return str(self._files[0]) if len(self._files) == 1 and self._files[0].is_dir() else self.dataset

    @functools.cached_property
    def _hub(self) -> HubDataset:
        return HubDataset(str(self._hub_name), self.subset, self.revision, self.hf_token)

    @property
    def _main_split(self) -> str:
        return self.split or (next(iter(self._hub.splits)) if len(self._hub.splits) == 1 else "train")

    def _split_pool(self, split: str) -> Pool:
        return self._pool(self._hub.rows(split), split)

    def _file_pool(self, files: list[Path]) -> Pool:
        rows = file_rows(files, self._columns.expected, self.encoding)
        return self._pool(rows, files[0].name.partition(".")[0])

    def _pool(self, rows: Rows, label: str) -> Pool:
        if column := self._columns.conversation_in(rows[0]):
            self._scorer.check_columns(rows[0])
            return ConversationTasks(rows, label, self._columns, column).pool()
        maker = TaskMaker(rows, label, self._columns)
        self._scorer.check_columns(rows[0])
        # A subclass may turn images into text before the model gets them.
        is_plain = type(self).setup is Dataset.setup and type(self).play is Dataset.play
        return maker.pool() if is_plain else replace(maker.pool(), find_medium=None)

    @property
    def _needs_answer(self) -> bool:
        is_waived = self.answer == "" and self._scorer.can_do_without_answer
        return bool(self._answer_pattern) or (self._scorer.needs_answer and not is_waived)

    @property
    def _columns(self) -> Columns:
        return Columns(
            prompt=self.prompt,
            answer=self.answer,
            completion=self.completion,
            id=self.id,
            system_prompt=self.system_prompt,
            tools=self.tools_column,
            choices=self.choices,
            choice_answer=self.choice_answer,
            needs_choices=self.scorer is not None and isinstance(self._scorer, Choice),
            choice_as_answer=self._choice_as_answer,
            report_by=self.report_by,
            needs_answer=self._needs_answer,
            answer_may_be_empty=isinstance(self._scorer, UserFunction | NoScorer) and not self._needs_answer,
            read_answer=self._read_answer,
        )

    def _read_answer(self, value: Any) -> Any:
        if self._answer_pattern and not (value := last_match(self._answer_pattern, str(value))):
            raise ValueError("args.answer_pattern finds nothing in the answer")
        self._scorer.check_answer(value)
        return value

    def _choice_as_answer(self, answer: Any, options: Options, right: list[int]) -> Any:
        """Scorers that know nothing of options accept the right one's label or text."""
        if isinstance(self._scorer, Choice | AnswerAsPattern | UserFunction | NoScorer):
            return answer
        names = [each[index] for index in right for each in (options.labels, options.texts)]
        if not isinstance(self._scorer, Exact):
            return names
        # A prompt may ask for the option's number.
        return names + [
            each for each in as_list(answer) if str(each) not in (*options.texts, *options.labels)
        ]

    def _unused_arguments(self) -> Iterator[tuple[str, str]]:
        """Each argument that is set and has no effect, and why."""
        compares_text = isinstance(self._scorer, Exact | AnswerAsPattern)
        if self.ignore_case and not (compares_text or self.pattern or self.answer_pattern):
            yield "ignore_case", "it is for patterns and the scorers exact, choice and regex"
        if self.math_timeout_s != _MATH_TIMEOUT_S and not isinstance(self._scorer, MathEquality):
            yield "math_timeout_s", 'it is for scorer = "math"'
        if self.choice_answer and self.choices in ("", []):
            yield "choice_answer", "args.choices is empty"
        files = [file for file in (*self._files, *self._eval_files) if not file.is_dir()]
        if self.encoding and all(format_of(file) == "parquet" for file in files):
            yield "encoding", "it is for text files in args.path and args.eval_path"
        is_folder = self._hub_name is not None and Path(self._hub_name).is_dir()
        if self.revision and is_folder:
            yield "revision", "a folder has only one"
        if self.subset and is_folder and is_saved_data_set(Path(str(self._hub_name))):
            yield "subset", "a folder that save_to_disk wrote has only one"

    def _check_sources(self) -> None:
        if not (self.path or self.dataset or self.eval_path):
            raise FatalError("args.path: is required, or args.dataset for a data set on the Hugging Face hub")
        if self.path and self.dataset:
            raise FatalError("args.dataset: cannot be used together with args.path")
        if self.dataset and format_of(Path(self.dataset)):
            raise FatalError("args.dataset: is for a data set on the hub; name a file in args.path")
        if self.eval_path and self.eval_split:
            raise FatalError("args.eval_split: cannot be used together with args.eval_path")
        if (self.eval_path or self.eval_split) and self.eval_size not in (None, "auto"):
            raise FatalError(
                "args.eval_size: eval has its own data here; to use less of it, set args.eval_tasks"
            )
        if self._hub_name:
            require_extra("datasets", "datasets")
        for name in ("subset", "revision", "split", "eval_split"):
            if getattr(self, name) and not self._hub_name:
                raise FatalError(f"args.{name}: is for a Hugging Face data set, not for a file")

    def _compiled(self, argument: str) -> re.Pattern[str] | None:
        try:
            text = getattr(self, argument)
            return re.compile(text, re.IGNORECASE if self.ignore_case else re.NOFLAG) if text else None
        except re.error as error:
            raise FatalError(f"args.{argument}: is not a regular expression: {error}") from None

    def _new_scorer(self) -> Scorer:
        name = self.scorer or ("judge" if self.judge else "choice")
        if self.judge and name != "judge":
            raise FatalError('args.judge: is only used by scorer = "judge"')
        if ":" in name:
            return UserFunction(name)
        match folded(name):
            case "exact" | "exactmatch":
                return Exact(self.ignore_case)
            case "choice":
                return Choice(self.ignore_case)
            case "regex":
                return (PatternThenExact if self.pattern else AnswerAsPattern)(self.ignore_case)
            case "math" | "mathverify":
                return MathEquality(self.math_timeout_s)
            case "none":
                return NoScorer()
            case "judge":
                from paceline.envs.dataset.scorers.judged import Judged

                return Judged(self.judge or {})
        choices = f'{", ".join(_SCORERS)} or "file.py:function"'
        raise FatalError(f"args.scorer: expected {choices}; got {name!r}{suggestion(name, _SCORERS)}")
