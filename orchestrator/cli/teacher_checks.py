"""Checks, from their files, that the teachers which a run starts can score its tokens."""

from collections.abc import Iterator
from pathlib import Path

from paceline._core.config.rules import Problem, model_context
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.hub import cached_folder, model_folder
from paceline._core.model_description import BadCheckpoint, read_object, text_config
from paceline._core.tokenizer_files import read_tokenizer


def teacher_problems(config: Config, may_download: bool) -> Iterator[Problem]:
    for name, env in config.train.envs.items():
        if env.teacher and env.teacher.model:
            try:
                problem = _problem(config, env.teacher.model, may_download)
            except (FatalError, BadCheckpoint, OSError) as error:
                problem = str(error)
            if problem:
                yield ("train", "envs", name, "teacher", "model"), problem


def _problem(config: Config, model: str, may_download: bool) -> str | None:
    teacher = model_folder(model) if may_download else cached_folder(model)
    if not (teacher and (student := cached_folder(config.model.name))):
        return None
    ours, theirs = (read_tokenizer(folder).get_vocab() for folder in (student, teacher))
    differing = [(number, token) for token, number in ours.items() if theirs.get(token) != number]
    if differing:
        number, token = min(differing)
        return (
            f"has another vocabulary than {config.model.name}: {len(differing)} tokens differ, "
            f"such as {token!r}, whose id must be {number}"
        )
    # The student can sample the ids that only pad its embedding, and a smaller teacher would refuse them.
    if _rows(teacher) < _rows(student):
        return f"has another vocabulary: {_rows(teacher)} ids, and {config.model.name} has {_rows(student)}"
    if (context := model_context(model)) and context < config.model.max_length:
        return f"takes {context} tokens, and model.max_length is {config.model.max_length}"
    return None


def _rows(folder: Path) -> int:
    return text_config(read_object(folder / "config.json")).get("vocab_size", 0)
