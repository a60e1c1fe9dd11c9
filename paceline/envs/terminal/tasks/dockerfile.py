"""Reads a Dockerfile into actions that can be replayed without an image."""

import posixpath
import re
import shlex
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from paceline.envs.terminal.tasks.dockerfile_words import IN_HEREDOC, Expansion, json_list, split_flags
from paceline.envs.terminal.tasks.text import MAX_DOCKERFILE_BYTES, BadTask, read_text

_MAX_INSTRUCTIONS = 1000
_MAX_STAGES = 32
_MAX_VARIABLES = 1000
_IGNORED = {"CMD", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "SHELL", "STOPSIGNAL", "USER", "VOLUME"}
_COPY_FLAGS = ("--from", "--chmod", "--chown", "--link")
_HEREDOC = re.compile(r"""(?:^|\s)<<-?(['"]?)([A-Za-z_]\w*)\1""")
_OTHER_ESCAPE = re.compile(r"(?:#.*\n)*#[ \t]*escape[ \t]*=[ \t]*`", re.IGNORECASE)
_PROGRAM_FOLDER = re.compile(r"(?:/usr(?:/local)?)?/s?bin(?:/[^/]*)?")


@dataclass(frozen=True)
class Run:
    place: str
    command: str
    workdir: str
    env: dict[str, str]


@dataclass(frozen=True)
class Copy:
    place: str
    source: Path
    target: str
    """Ends in a slash if it is known to be a folder."""
    mode: int | None = None
    is_archive: bool = False
    """Whether it is unpacked, as `ADD` does with a tar archive."""


@dataclass(frozen=True)
class CopyFromStage:
    place: str
    stage: "Recipe"
    pattern: str
    """From the stage's root."""
    target: str
    mode: int | None = None


Action = Run | Copy | CopyFromStage


@dataclass(eq=False)
class Recipe:
    """One stage of a build. One that starts from an earlier stage begins with that one's actions."""

    env: dict[str, str]
    workdir: str | None = None
    actions: list[Action] = field(default_factory=list)
    args: dict[str, str] = field(default_factory=dict)
    earlier_stages: list["Recipe"] = field(default_factory=list)
    """Those that the last stage needs, in the order of the file."""
    copies_programs: bool = False
    """Whether it takes programs from another image. That is skipped, like a package install."""


def read_dockerfile(path: Path, env: dict[str, str]) -> Recipe:
    """Returns the last stage. `env` stands in for the base image's variables."""
    reader, text = _Reader(path.parent, env), read_text(path, MAX_DOCKERFILE_BYTES)
    if _OTHER_ESCAPE.match(text):
        raise BadTask(f"{path}: {_needs_engine('another escape character')}")
    for count, (number, verb, rest) in enumerate(_instructions(text), 1):
        place = f"{path}, line {number}"
        if count > _MAX_INSTRUCTIONS:
            raise BadTask(f"{place}: too many instructions: the limit is {_MAX_INSTRUCTIONS}")
        try:
            reader.take(place, verb.upper(), rest)
        except ValueError as error:
            raise BadTask(f"{place}: {error}") from None
    if not reader.stages:
        raise BadTask(f"{path} has no FROM")
    reader.recipe.earlier_stages = _needed_by_last(reader.stages)
    return reader.recipe


def _needed_by_last(stages: list[Recipe]) -> list[Recipe]:
    needed = {stages[-1]}
    for stage in reversed(stages):
        if stage in needed:
            needed.update(action.stage for action in stage.actions if isinstance(action, CopyFromStage))
    return [stage for stage in stages[:-1] if stage in needed]


def _instructions(text: str) -> Iterator[tuple[int, str, str]]:
    lines = enumerate(text.split("\n"), 1)
    meant = ((number, line.rstrip()) for number, line in lines if line.strip()[:1] not in ("", "#"))
    for number, first in meant:
        pieces = [first]
        while pieces[-1].endswith("\\"):
            pieces[-1] = pieces[-1][:-1]
            pieces.append(next(meant, (0, ""))[1])
        for _, end in _HEREDOC.findall("".join(pieces)):
            for _, more in lines:
                pieces.append(f"\n{more}")
                if more.strip() == end:
                    break
        verb, *rest = "".join(pieces).split(None, 1) or [""]
        yield number, verb, "".join(rest)


class _Reader:
    def __init__(self, context: Path, env: dict[str, str]) -> None:
        self._context = context
        self.recipe = self._base = Recipe(dict(env))
        self.stages: list[Recipe] = []
        self._named: dict[str, Recipe] = {}

    @property
    def _variables(self) -> dict[str, str]:
        return self.recipe.args | self.recipe.env

    def take(self, place: str, verb: str, rest: str) -> None:
        match verb:
            case "FROM":
                self._begin_stage(rest)
            case "ARG":
                self.recipe.args |= dict(word.split("=", 1) for word in self._words(rest) if "=" in word)
            case "ENV":
                self.recipe.env |= self._assignments(rest)
            case "WORKDIR":
                self.recipe.workdir = self._absolute(Expansion(self._variables).of(rest))
                self._run(place, f"mkdir -p {shlex.quote(self.recipe.workdir)}")
            case "RUN":
                self._run(place, _command(rest))
            case "COPY" | "ADD":
                self._copy(place, verb, rest)
            case "ENTRYPOINT" | "ONBUILD":
                raise _needs_engine(verb)
            case _ if verb not in _IGNORED:
                raise ValueError(f"{verb} is not an instruction")
        if len(self._variables) > _MAX_VARIABLES:
            raise ValueError(f"too many variables: the limit is {_MAX_VARIABLES}")

    def _begin_stage(self, text: str) -> None:
        if len(self.stages) >= _MAX_STAGES:
            raise ValueError(f"too many stages: the limit is {_MAX_STAGES}")
        image, *alias = Expansion(self._base.args).words(split_flags(text)[1]) or [""]
        name = alias[1] if len(alias) > 1 else ""  # FROM image AS name
        base = self._named.get(image.lower(), self._base)
        self.recipe = Recipe(dict(base.env), base.workdir, list(base.actions), dict(base.args))
        self.recipe.copies_programs = base.copies_programs
        for each in filter(None, (str(len(self.stages)), name.lower())):
            self._named[each] = self.recipe
        self.stages.append(self.recipe)

    def _run(self, place: str, command: str) -> None:
        self.recipe.actions.append(Run(place, command, self.recipe.workdir or "/", self._variables))

    def _assignments(self, text: str) -> dict[str, str]:
        name, *value = text.split(None, 1) or [""]
        if "=" not in name:
            return {name: Expansion(self._variables).of("".join(value))}
        if odd := [word for word in self._words(text) if "=" not in word]:
            raise ValueError(f"ENV takes NAME=value, not {odd[0]!r}")
        return dict(word.split("=", 1) for word in self._words(text))

    def _copy(self, place: str, verb: str, text: str) -> None:
        given, text = split_flags(text)
        flags = dict(given)
        if unknown := [name for name in flags if name not in _COPY_FLAGS]:
            raise _needs_engine(f"{verb} {unknown[0]}")
        mode = int(flags["--chmod"], 8) if "--chmod" in flags else None
        if _HEREDOC.search(text):
            self._copy_heredoc(place, text, mode)
            return
        listed = list(map(Expansion(self._variables).of, json_list(text)))
        *patterns, target = listed or self._words(text) or [""]
        if not patterns:
            raise ValueError(f"{verb} takes a source and a destination")
        is_folder = target.endswith("/") or len(patterns) > 1
        target = self._absolute(target) + ("/" if is_folder else "")
        stage_name = Expansion(self._base.args).of(flags.get("--from", "")).lower()
        is_image = stage_name and stage_name not in self._named and not stage_name.isdigit()
        if is_image and _PROGRAM_FOLDER.fullmatch(target):
            self.recipe.copies_programs = True
            return
        for pattern in patterns:
            if verb == "ADD" and "://" in pattern:
                raise _needs_engine("ADD of a URL")
            inside = posixpath.normpath(f"/{pattern}").lstrip("/")
            if "--from" in flags:
                stage = self._earlier_stage(stage_name)
                self.recipe.actions.append(CopyFromStage(place, stage, inside, target, mode))
            else:
                for source in self._sources(pattern, inside):
                    is_archive = verb == "ADD" and _is_archive(source)
                    self.recipe.actions.append(Copy(place, source, target, mode, is_archive))

    def _copy_heredoc(self, place: str, text: str, mode: int | None) -> None:
        first, *lines = text.split("\n")
        opening = _HEREDOC.match(first)
        targets = self._words(first[opening.end() :]) if opening else []
        if not opening or len(targets) != 1 or _HEREDOC.search(first, opening.end()):
            raise _needs_engine("COPY of a here-document together with other sources")
        quote, name = opening.groups()
        if not lines or lines[-1].strip() != name:
            raise ValueError(f"the here-document has no line {name} to end it")
        indent = "\t" if opening[0].startswith("<<-") else ""
        content = "".join(f"{line.lstrip(indent)}\n" for line in lines[:-1])
        if not quote:
            content = Expansion(self._variables).of(content, IN_HEREDOC)
        target = self._absolute(targets[0]) + (f"/{name}" if targets[0].endswith("/") else "")
        install = f"install -D --mode={0o644 if mode is None else mode:o} /dev/stdin"
        choose = f'file={shlex.quote(target)}; [ ! -d "$file" ] || file+=/{name}'
        self._run(place, f'{choose}; printf %s {shlex.quote(content)} | {install} "$file"')

    def _earlier_stage(self, name: str) -> Recipe:
        stage = self._named.get(name.lower())
        if stage is None or stage is self.recipe:
            raise _needs_engine(f"COPY from the image {name}")
        return stage

    def _sources(self, pattern: str, inside: str) -> list[Path]:
        sources = sorted(self._context.glob(inside)) if inside else [self._context]
        if not sources:
            raise ValueError(f"there is no {pattern} in {self._context}")
        if not all(source.resolve().is_relative_to(self._context.resolve()) for source in sources):
            raise ValueError(f"{pattern} leads out of {self._context}")
        return sources

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.recipe.workdir or "/", path))

    def _words(self, text: str) -> list[str]:
        return Expansion(self._variables).words(text)


def _is_archive(path: Path) -> bool:
    """Like Docker, it goes by the content and not by the name."""
    if not path.is_file():
        return False
    try:
        with tarfile.open(path) as archive:
            return archive.next() is not None
    except (tarfile.TarError, EOFError):
        return False


def _command(text: str) -> str:
    flags, text = split_flags(text)
    mounts = [value.split(",") for name, value in flags if name == "--mount"]
    if any({"type=cache", "type=tmpfs", "type=secret", "type=ssh"}.isdisjoint(mount) for mount in mounts):
        raise _needs_engine("RUN with a bind mount")
    first, *lines = text.split("\n")
    if not _HEREDOC.fullmatch(first):
        return shlex.join(json_list(text)) or text
    script = "\n".join(lines[:-1])
    if not script.startswith("#!"):
        return script
    return f"printf '%s\\n' {shlex.quote(script)} >/dev/shm/script; chmod +x /dev/shm/script; /dev/shm/script"


def _needs_engine(what: str) -> ValueError:
    return ValueError(f'bubblewrap cannot do {what}; set args.sandbox to "docker" or "podman"')
