"""Finds, pulls or builds a task's image. A machine's runners take turns, so only the first does the work."""

import contextlib
import hashlib
import json
import logging
from dataclasses import dataclass

from paceline.envs.terminal.sandboxes.container_engine import ContainerEngine, EngineFailed
from paceline.envs.terminal.sandboxes.machine_lock import machine_lock
from paceline.envs.terminal.sandboxes.provider import SandboxSpec
from paceline.envs.terminal.tasks.text import read_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Image:
    id: str
    workdir: str
    user: str
    env: dict[str, str]


class Images:
    """The images of one container engine."""

    def __init__(self, engine: ContainerEngine) -> None:
        self._engine = engine

    async def make(self, spec: SandboxSpec) -> Image:
        if spec.image:
            try:
                async with machine_lock(f"{self._engine.name} {with_registry(spec.image)}"):
                    return await self._named(spec.image, spec.build_timeout_s)
            except EngineFailed as error:
                if not spec.dockerfile:
                    raise
                log.warning("building task %s from its Dockerfile, since %s", spec.task_id, error)
        tag = f"localhost/paceline-task:{hashlib.sha256(bytes(spec.context)).hexdigest()[:16]}"
        flags = ["--pull=missing", "--layers", *self._engine.ulimits] if self._engine.is_podman else []
        build = ("build", "--force-rm", *flags, f"--tag={tag}", "--file=-", str(spec.context))
        dockerfile = read_text(spec.context / "Dockerfile")
        # Later runners build too, from the engine's cache: only it knows whether the base image has changed.
        async with machine_lock(f"{self._engine.name} {tag}"):
            await self._engine.call(*build, timeout_s=spec.build_timeout_s, text=dockerfile)
            return await self._inspect(tag)

    async def _named(self, name: str, timeout_s: float) -> Image:
        for spelling in dict.fromkeys((name, with_registry(name))):
            with contextlib.suppress(EngineFailed):
                return await self._inspect(spelling)
        await self._engine.call("pull", "--quiet", "--", with_registry(name), timeout_s=timeout_s)
        return await self._inspect(with_registry(name))

    async def _inspect(self, name: str) -> Image:
        facts = json.loads(await self._engine.call("image", "inspect", "--", name))[0]
        config = facts.get("Config") or {}
        env = dict(each.split("=", 1) for each in config.get("Env") or [] if "=" in each)
        return Image(facts["Id"], config.get("WorkingDir") or "/", config.get("User") or "", env)


def with_registry(name: str) -> str:
    """Tasks name images as Docker does, and Podman has no default registry."""
    first, slash, _ = name.partition("/")
    return name if slash and (first == "localhost" or "." in first or ":" in first) else f"docker.io/{name}"
