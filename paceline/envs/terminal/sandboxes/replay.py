"""Replays a task's Dockerfile inside a bubblewrap sandbox, with this machine's programs for a base image."""

import asyncio
import posixpath
import re
import shlex
from contextlib import AsyncExitStack, nullcontext

from paceline.envs.terminal.sandboxes.dockerignore import not_ignored
from paceline.envs.terminal.sandboxes.namespaces import BASE_ENV, READ_ONLY, STAGE_MOUNT, NamespaceSandbox
from paceline.envs.terminal.sandboxes.provider import SandboxSpec
from paceline.envs.terminal.sandboxes.sandbox import Sandbox, SandboxError
from paceline.envs.terminal.tasks.dockerfile import Action, Copy, CopyFromStage, Recipe, Run, read_dockerfile
from paceline.envs.terminal.tasks.files import Files, check_copy, files_in
from paceline.envs.terminal.tasks.text import BadTask

_INSTALLERS = ("apt-get", "apt", "apk", "dnf", "yum", "pip", "pip3")
_INSTALLS = re.compile(rf"\b(?:{'|'.join(_INSTALLERS)})\s[^&|;]{{0,500}}\b(?:install|add)\b")
_SKIP_INSTALLERS = "".join(f"{name}() {{ :; }}; " for name in _INSTALLERS)
_ETC = re.compile(r"/etc\b")
_ADVICE = (
    "Under bubblewrap, /usr and some of /etc are this machine's and read-only, and there is one user. "
    'If the task needs more, set args.sandbox to "docker" or "podman".'
)


def read_recipe(spec: SandboxSpec) -> Recipe:
    if spec.dockerfile:
        recipe = read_dockerfile(spec.dockerfile, BASE_ENV)
    else:
        recipe = Recipe(BASE_ENV)
        if spec.context.is_dir():
            recipe.actions.append(Copy(str(spec.context), spec.context, f"{workdir_of(spec, recipe)}/"))
    for action in _all_actions(recipe):
        if not isinstance(action, Run):
            _refuse_if_within(READ_ONLY, action.target, action.place)
    _refuse_if_within(
        (*READ_ONLY, "/etc"), workdir_of(spec, recipe), f"{spec.context.parent}, its working directory"
    )
    for copy in _all_actions(recipe):
        if isinstance(copy, CopyFromStage) and _is_within(READ_ONLY, f"/{copy.pattern}"):
            raise BadTask(f"{copy.place}: /{copy.pattern} cannot be copied. {_ADVICE}")
    return recipe


def workdir_of(spec: SandboxSpec, recipe: Recipe) -> str:
    return posixpath.join("/", spec.workdir or recipe.workdir or "/app")


def check_replay(spec: SandboxSpec) -> list[str]:
    """Raises `BadTask` if the build cannot be replayed, or else returns how it differs from a container's."""
    actions = _all_actions(read_recipe(spec))
    for action in actions:
        if isinstance(action, Copy):
            check_copy(_files_of(action, spec), action.place)
    installs = any(isinstance(each, Run) and _INSTALLS.search(each.command) for each in actions)
    has_only_image = spec.image and not spec.dockerfile
    differences = {
        "skips the Dockerfile's package installs, so this machine must have those packages": installs,
        "cannot use docker_image, and there is no Dockerfile to stand in for it": has_only_image,
        "has one user, and ignores `user`": any(user not in ("0", "root") for user in spec.users),
    }
    return [f"bubblewrap {what}" for what, applies in differences.items() if applies]


async def replay(recipe: Recipe, sandbox: NamespaceSandbox, spec: SandboxSpec) -> None:
    seconds, place = spec.build_timeout_s, ""
    sandboxes = {recipe: sandbox}
    try:
        async with asyncio.timeout(seconds), AsyncExitStack() as stack:
            for stage in (*recipe.earlier_stages, recipe):
                if stage is not recipe:
                    sandboxes[stage] = await stack.enter_async_context(sandbox.new_stage())
                for action in stage.actions:
                    place = action.place
                    await _apply(action, sandboxes[stage], sandboxes, spec)
    except TimeoutError:
        raise SandboxError(f"{place}: the build took longer than {seconds:g} s") from None
    except SandboxError as error:
        raise SandboxError(f"{place}: {error}\n{_ADVICE}") from None


def _all_actions(recipe: Recipe) -> list[Action]:
    return [action for stage in (*recipe.earlier_stages, recipe) for action in stage.actions]


def _is_within(folders: tuple[str, ...], path: str) -> bool:
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in folders))


def _refuse_if_within(folders: tuple[str, ...], path: str, place: str) -> None:
    if _is_within(folders, path):
        raise BadTask(f"{place}: {path} cannot be written. {_ADVICE}")


async def _apply(
    action: Action, sandbox: NamespaceSandbox, stages: dict[Recipe, NamespaceSandbox], spec: SandboxSpec
) -> None:
    if isinstance(action, CopyFromStage):
        async with sandbox.for_building(stages[action.stage]) as builder:
            await _copy_from_stage(action, builder)
        return
    # Other actions stay in the agent's sandbox, where what they start in the background lives on.
    text = f"{action.workdir} {action.command}" if isinstance(action, Run) else action.target
    async with sandbox.for_building() if _ETC.search(text) else nullcontext(sandbox) as builder:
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
        if not folder.endswith("/") and (await sandbox.run(f"test -d {shlex.quote(folder)}")).exit_code:
            folder, name = posixpath.split(folder)
            files = {name: copy.source.resolve()}
    await sandbox.put(files, folder, mode=copy.mode)


def _files_of(copy: Copy, spec: SandboxSpec) -> Files:
    if copy.source.is_dir():
        return not_ignored(files_in(copy.source), spec.context)
    return dict.fromkeys(not_ignored({copy.source.name: copy.source}, spec.context), copy.source.resolve())


async def _copy_from_stage(copy: CopyFromStage, sandbox: Sandbox) -> None:
    target, parent = shlex.quote(copy.target), shlex.quote(posixpath.dirname(copy.target))
    mode = "" if copy.mode is None else f"--mode={copy.mode:o}"
    file_mode = mode or '--mode="$(stat -Lc %a "$source")"'
    script = f"""set -o pipefail; IFS=; pattern={shlex.quote(f"{STAGE_MOUNT}/{copy.pattern}")}
        for source in $pattern; do
            if [ -d "$source" ]; then
                mkdir -p {target} &&
                tar -cf - {mode} -C "$source" . | tar -xpof - --no-overwrite-dir -C {target}
            else
                mkdir -p {parent} && install -p {file_mode} "$source" {target}
            fi || exit
        done"""
    if (result := await sandbox.run(script)).exit_code != 0:
        raise SandboxError(f"/{copy.pattern} could not be copied: {result.tail.replace(STAGE_MOUNT, '')}")
