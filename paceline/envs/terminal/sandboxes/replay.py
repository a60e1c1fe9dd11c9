"""Replays a task's Dockerfile inside a bubblewrap sandbox, with this machine's programs for a base image."""

import asyncio
import os
import posixpath
import re
import shlex
import uuid
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass

from paceline.envs.terminal.sandboxes.dockerignore import not_ignored
from paceline.envs.terminal.sandboxes.file_tree import STAGE_MOUNT
from paceline.envs.terminal.sandboxes.namespaces import BASE_ENV, NamespaceSandbox
from paceline.envs.terminal.sandboxes.provider import SandboxSpec
from paceline.envs.terminal.sandboxes.sandbox import Sandbox, SandboxError
from paceline.envs.terminal.sandboxes.system_folders import (
    SYSTEM,
    SystemChanges,
    is_within,
    system_changes,
    system_paths,
)
from paceline.envs.terminal.tasks.dockerfile import Action, Copy, CopyFromStage, Recipe, Run, read_dockerfile
from paceline.envs.terminal.tasks.files import Files, check_copy, files_in
from paceline.envs.terminal.tasks.text import BadTask

_INSTALLERS = ("apt-get", "apt", "apk", "dnf", "yum", "pip", "pip3")
_INSTALLS = re.compile(rf"\b(?:{'|'.join(_INSTALLERS)})\s[^&|;]{{0,500}}\b(?:install|add)\b")
_SKIP_INSTALLERS = "".join(f"{name}() {{ :; }}; " for name in _INSTALLERS)
_ADVICE = (
    "Under bubblewrap, the programs are this machine's, an instruction can write only those system folders "
    'that it names, and there is one user. If the task needs more, set args.sandbox to "docker" or "podman".'
)


@dataclass(frozen=True)
class Build:
    """A task's Dockerfile, with what its replay needs of the sandbox."""

    recipe: Recipe
    workdir: str
    changes: SystemChanges
    system_places: set[str]
    """The places of the instructions that may write to system folders."""


def plan_build(spec: SandboxSpec) -> Build:
    recipe = read_dockerfile(spec.dockerfile, BASE_ENV) if spec.dockerfile else Recipe(BASE_ENV)
    workdir = posixpath.normpath(posixpath.join("/", spec.workdir or recipe.workdir or "/app"))
    if not spec.dockerfile and spec.context.is_dir():
        recipe.actions.append(Copy(str(spec.context), spec.context, f"{workdir}/"))
    # There, an agent could change the programs and settings that its grader relies on.
    if is_within(["/etc"], workdir) or (is_within(SYSTEM, workdir) and _is_in_use(workdir)):
        raise BadTask(f"{spec.context.parent}, its working directory: {workdir} cannot be written. {_ADVICE}")
    actions = _all_actions(recipe)
    for action in actions:
        if not isinstance(action, Run) and action.target == "/etc/resolv.conf":
            raise BadTask(f"{action.place}: {action.target} cannot be written. {_ADVICE}")
    named = system_paths(actions)
    places = {action.place for action, paths in zip(actions, named, strict=True) if paths}
    return Build(recipe, workdir, system_changes(set().union(*named), workdir), places)


def _is_in_use(folder: str) -> bool:
    """Even an empty folder of PATH is: a program there would stand in for the one that reads the reward."""
    real, searched = os.path.realpath(folder), map(os.path.realpath, BASE_ENV["PATH"].split(":"))
    if any(is_within([real], each) for each in searched):
        return True
    return any(folders or files for _, folders, files in os.walk(folder))


def check_replay(spec: SandboxSpec) -> list[str]:
    """Raises `BadTask` if the build cannot be replayed, or else returns how it differs from a container's."""
    recipe = plan_build(spec).recipe
    actions = _all_actions(recipe)
    for action in actions:
        if isinstance(action, Copy):
            check_copy(_files_of(action, spec), action.place)
    skips_programs = any(stage.copies_programs for stage in (*recipe.earlier_stages, recipe))
    installs = any(isinstance(each, Run) and _INSTALLS.search(each.command) for each in actions)
    has_only_image = spec.image and not spec.dockerfile
    differences = {
        "skips the Dockerfile's package installs, so this machine must have those packages": installs,
        "skips programs copied from other images, so this machine must have them": skips_programs,
        "cannot use docker_image, and there is no Dockerfile to stand in for it": has_only_image,
        "has one user, and ignores `user`": any(user not in ("0", "root") for user in spec.users),
    }
    return [f"bubblewrap {what}" for what, applies in differences.items() if applies]


async def replay(build: Build, sandbox: NamespaceSandbox, spec: SandboxSpec) -> None:
    recipe, seconds = build.recipe, spec.build_timeout_s
    place = ""
    sandboxes = {recipe: sandbox}
    try:
        async with asyncio.timeout(seconds), AsyncExitStack() as stack:
            for stage in (*recipe.earlier_stages, recipe):
                if stage is not recipe:
                    sandboxes[stage] = await stack.enter_async_context(sandbox.new_stage())
                for action in stage.actions:
                    place = action.place
                    await _apply(action, place in build.system_places, sandboxes[stage], sandboxes, spec)
    except TimeoutError:
        raise SandboxError(f"{place}: the build took longer than {seconds:g} s") from None
    except SandboxError as error:
        raise SandboxError(f"{place}: {error}\n{_ADVICE}") from None


def _all_actions(recipe: Recipe) -> list[Action]:
    return [action for stage in (*recipe.earlier_stages, recipe) for action in stage.actions]


async def _apply(
    action: Action,
    writes_system: bool,
    sandbox: NamespaceSandbox,
    stages: dict[Recipe, NamespaceSandbox],
    spec: SandboxSpec,
) -> None:
    if isinstance(action, CopyFromStage):
        async with sandbox.for_building(stages[action.stage]) as builder:
            await _copy_from_stage(action, builder)
        return
    # Other actions stay in the agent's sandbox, where what they start in the background lives on.
    async with sandbox.for_building() if writes_system else nullcontext(sandbox) as builder:
        if isinstance(action, Run):
            await _run(action, builder)
        else:
            await _copy(action, builder, spec)


async def _run(run: Run, sandbox: Sandbox) -> None:
    command = f"{_SKIP_INSTALLERS}cd {shlex.quote(run.workdir)} 2>/dev/null; eval {shlex.quote(run.command)}"
    if (result := await sandbox.run(command, env=run.env)).exit_code != 0:
        raise SandboxError(f"failed with exit code {result.exit_code}: {result.tail}")


async def _copy(copy: Copy, sandbox: Sandbox, spec: SandboxSpec) -> None:
    folder, files = copy.target, await asyncio.to_thread(_files_of, copy, spec)
    if not copy.source.is_dir():
        if not files:
            return
        if copy.is_archive:
            await _unpack(copy, sandbox)
            return
        if not folder.endswith("/") and (await sandbox.run(f"test -d {shlex.quote(folder)}")).exit_code:
            folder, name = posixpath.split(folder)
            files = {name: copy.source.resolve()}
    await sandbox.put(files, folder, mode=copy.mode)


async def _unpack(copy: Copy, sandbox: Sandbox) -> None:
    name, target = f"archive-{uuid.uuid4().hex}", shlex.quote(copy.target)
    await sandbox.put({name: copy.source.resolve()}, "/tmp")
    await sandbox.run_as_root(f"mkdir -p {target} && tar -xpof /tmp/{name} -C {target} && rm /tmp/{name}")


def _files_of(copy: Copy, spec: SandboxSpec) -> Files:
    if copy.source.is_dir():
        return not_ignored(files_in(copy.source), spec.context)
    return dict.fromkeys(not_ignored({copy.source.name: copy.source}, spec.context), copy.source.resolve())


async def _copy_from_stage(copy: CopyFromStage, sandbox: Sandbox) -> None:
    target, parent = shlex.quote(copy.target), shlex.quote(posixpath.dirname(copy.target))
    mode = "" if copy.mode is None else f"--mode={copy.mode:o}"
    file_mode = mode or '--mode="$(stat -Lc %a "$source")"'
    # What the stage did not write to a system folder came from its image or packages, as this machine's do.
    fallback = f'compgen -G "$pattern" >/dev/null || pattern=${{pattern#{STAGE_MOUNT}}}'
    # An overlay marks a removed file with a character device, so those are left out.
    script = f"""set -o pipefail; IFS=; pattern={shlex.quote(f"{STAGE_MOUNT}/{copy.pattern}")}
        {fallback if is_within(SYSTEM, f"/{copy.pattern}") else ""}
        for source in $pattern; do
            if [ -c "$source" ] || [ "$source" -ef {target} ] ||
                [[ -f $source && $source -ef {target}/${{source##*/}} ]]; then
                continue
            elif [ -d "$source" ]; then
                mkdir -p {target} &&
                (cd "$source" && find . ! -type c -print0 | tar -cf - {mode} --no-recursion --null -T -) |
                tar -xpof - --no-overwrite-dir -C {target}
            else
                mkdir -p {parent} && install -p {file_mode} "$source" {target}
            fi || exit
        done"""
    if (result := await sandbox.run(script)).exit_code != 0:
        raise SandboxError(f"/{copy.pattern} could not be copied: {result.tail.replace(STAGE_MOUNT, '')}")
