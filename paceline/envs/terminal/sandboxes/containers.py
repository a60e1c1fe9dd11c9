"""Sandboxes that are Docker or Podman containers of the task's image. Nothing of the host's is mounted."""

import asyncio
import contextlib
import shutil
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from paceline import FatalError
from paceline.envs.terminal.sandboxes.container_engine import ContainerEngine, EngineFailed
from paceline.envs.terminal.sandboxes.images import Image, Images
from paceline.envs.terminal.sandboxes.janitor import Janitor
from paceline.envs.terminal.sandboxes.local import LocalProvider, ShellSandbox
from paceline.envs.terminal.sandboxes.provider import DEFAULT_MEMORY_MB, SandboxSpec
from paceline.envs.terminal.sandboxes.sandbox import ROOT, Sandbox
from paceline.envs.terminal.sandboxes.shell import SandboxLost, Shell, open_shell
from paceline.envs.terminal.tasks.text import BadTask, read_text

_NO_ENGINE = 'Where there is no container engine, set args.sandbox = "bubblewrap".'


class Containers(LocalProvider):
    """The provider of Docker's or Podman's containers."""

    def __init__(self, engine: str, flags: Sequence[str]) -> None:
        self._engine, self._flags = ContainerEngine(engine), flags
        self._images: dict[str, Image] = {}

    def check(self, spec: SandboxSpec) -> list[str]:
        if not (spec.dockerfile or spec.image):
            task = spec.context.parent
            raise BadTask(f"{task} has neither environment/Dockerfile nor a docker_image in task.toml")
        if spec.dockerfile:
            read_text(spec.dockerfile)  # so that one which cannot be read is reported before a run
        return []

    async def start(self) -> None:
        if not shutil.which(self._engine.name):
            raise FatalError(f"{self._engine.name} is not installed. {_NO_ENGINE}")
        try:
            await self._engine.call("ps", "--quiet", timeout_s=60)
        except EngineFailed as error:
            raise FatalError(f"{error}\n{_NO_ENGINE}") from None
        self._janitor = await asyncio.to_thread(Janitor, self._engine)

    async def prepare(self, spec: SandboxSpec) -> None:
        self._images[spec.task_id] = await Images(self._engine).make(spec)

    async def close(self) -> None:
        await asyncio.to_thread(self._janitor.close)

    @asynccontextmanager
    async def open(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        image = self._images[spec.task_id]
        limits = self._engine.limits(spec.memory_mb or DEFAULT_MEMORY_MB, spec.cpus)
        proxy_flags, engine_env = self._engine.without_proxies(image.env, self._flags)
        launch = _Spec(
            engine=self._engine,
            engine_env=engine_env,
            label=self._janitor.label,
            image=image,
            flags=[*limits, *proxy_flags, *self._flags],
            network=spec.network,
        )
        async with _container(launch, [] if spec.network else ["--network=none"]) as container:
            yield container


@dataclass(frozen=True, kw_only=True)
class _Spec:
    engine: ContainerEngine
    engine_env: dict[str, str]
    label: str
    image: Image
    flags: list[str]
    network: bool


class _Container(ShellSandbox):
    def __init__(self, spec: _Spec, name: str, first_shell: Shell, stack: AsyncExitStack) -> None:
        self.workdir = spec.image.workdir
        self._spec, self._name, self._stack = spec, name, stack
        self._first_shell = first_shell
        self._shells = {self._account(None): first_shell}

    def _account(self, user: str | None) -> str:
        name = self._spec.image.user if user is None else user
        return ROOT if name in ("", "root") else name

    async def shell(self, user: str | None) -> Shell:
        if (account := self._account(user)) not in self._shells:
            engine = self._spec.engine
            launcher = [*engine.command, "exec", "--interactive", f"--user={account}", self._name]
            self._shells[account] = await self._stack.enter_async_context(open_shell(launcher, engine.env))
        return self._shells[account]

    @asynccontextmanager
    async def isolated(self, network: bool) -> AsyncIterator[Sandbox]:
        """A second container, from a snapshot of this one."""
        spec, snapshot = self._spec, f"localhost/{_new_name()}"
        if network == spec.network and not self._first_shell.is_lost:
            flags = [f"--network=container:{self._name}"]
        else:
            flags = [] if network else ["--network=none"]
        commit = ("commit", f"--change=LABEL {spec.label}")
        try:
            await spec.engine.call(*commit, "--pause=true", self._name, snapshot)
        except EngineFailed:  # it has stopped, or the engine cannot pause, as without root on cgroups v1
            await spec.engine.call(*commit, "--pause=false", self._name, snapshot)
        try:
            own = replace(spec, image=replace(spec.image, id=snapshot), network=network)
            flags += [f"--volumes-from={self._name}", "--entrypoint="]
            async with _container(own, flags) as container:
                yield container
        finally:
            with contextlib.suppress(EngineFailed):  # the janitor tries again
                await spec.engine.call("rmi", "--force", "--no-prune", snapshot)


@asynccontextmanager
async def _container(spec: _Spec, flags: list[str]) -> AsyncIterator[_Container]:
    """Runs a container whose first process is our shell, so that it stops when we do."""
    engine, name = spec.engine, _new_name()
    launcher = [
        *(*engine.command, "run", "--interactive", "--pull=never", "--log-driver=none", f"--name={name}"),
        *(f"--label={spec.label}", *spec.flags, *flags, spec.image.id),
    ]
    try:
        async with AsyncExitStack() as stack:
            try:
                shell = await stack.enter_async_context(open_shell(launcher, spec.engine_env))
            except SandboxLost as error:
                raise EngineFailed(f"the container did not start: {error}") from None
            yield _Container(spec, name, shell, stack)
    finally:
        with contextlib.suppress(EngineFailed):  # the janitor tries again
            await engine.call(*engine.remove, name)


def _new_name() -> str:
    return f"paceline-{uuid.uuid4().hex[:16]}"
