"""Builds the provider that the env's `sandbox` argument names."""

import inspect
from pathlib import Path
from typing import Any

from paceline import FatalError
from paceline.envs._shared.arguments import load_function
from paceline.envs._shared.core import hint
from paceline.envs.terminal.sandboxes.bubblewrap import Bubblewrap
from paceline.envs.terminal.sandboxes.containers import Containers
from paceline.envs.terminal.sandboxes.provider import SandboxProvider

_ENGINES = ("docker", "podman")
_BUILT_IN = (*_ENGINES, "bubblewrap")


def load_provider(
    name: str, arguments: dict[str, Any], container_flags: list[str], tasks_folder: Path
) -> SandboxProvider:
    if ":" not in name and name not in _BUILT_IN:
        ending = hint(name, _BUILT_IN, "the built-in sandboxes are")
        raise FatalError(f'args.sandbox: {name!r} is not built in, nor "file.py:Class"{ending}')
    if container_flags and name not in _ENGINES:
        raise FatalError("args.container_flags: is for docker and podman")
    if name not in _BUILT_IN:
        return _users_provider(name, arguments)
    if arguments:
        raise FatalError(f"args.sandbox_args: is for a sandbox of your own, and {name} takes none")
    return Containers(name, container_flags) if name in _ENGINES else Bubblewrap(tasks_folder)


def _users_provider(name: str, arguments: dict[str, Any]) -> SandboxProvider:
    kind = load_function("sandbox", name)
    if not (isinstance(kind, type) and issubclass(kind, SandboxProvider)):
        raise FatalError(f"args.sandbox: {name} is not a subclass of paceline.envs.terminal.SandboxProvider")
    if inspect.isabstract(kind):
        raise FatalError(f"args.sandbox: {name} must define {', '.join(sorted(kind.__abstractmethods__))}")
    for hook in ("start", "prepare", "close"):
        if not inspect.iscoroutinefunction(getattr(kind, hook)):
            raise FatalError(f"args.sandbox: {hook} of {name} must be `async def`")
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise FatalError(f"args.sandbox_args: {name} cannot take these: {error}") from None
    return kind(**arguments)
