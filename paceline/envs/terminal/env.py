"""The `terminal` env: each episode plays one task folder in a sandbox of its own."""

import fnmatch
import functools
import inspect
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from paceline import Env, Episode, FatalError, Score, Task
from paceline.envs._shared.arguments import Count, Seconds, check_type, load_function
from paceline.envs._shared.core import call_hook, hint, shortened, suggestion
from paceline.envs.terminal import agents
from paceline.envs.terminal.sandboxes.lifecycle import SandboxLifecycle
from paceline.envs.terminal.sandboxes.loading import load_provider
from paceline.envs.terminal.sandboxes.provider import SandboxSpec
from paceline.envs.terminal.steps import StepConfig, StepRunner
from paceline.envs.terminal.tasks.files import check_copy, digest_of, files_in
from paceline.envs.terminal.tasks.folder import TaskFolder, find_tasks, read_task
from paceline.envs.terminal.tasks.text import BadTask
from paceline.envs.terminal.trial import Trial

log = logging.getLogger(__name__)

_MOST_LISTED = 10


class Terminal(Env):
    """The `terminal` env. Its arguments are those that docs/terminal.md describes."""

    max_turns = 100

    def __init__(
        self,
        path: str,
        *,
        include: list[str] | None = None,
        exclude: list[str] | None = None,
        agent: str = "shell",
        agent_args: dict[str, Any] | None = None,
        sandbox: str = "docker",
        sandbox_args: dict[str, Any] | None = None,
        container_flags: list[str] | None = None,
        prefetch_images: bool = True,
        network: bool | Literal["grader"] = False,
        pass_env: list[str] | None = None,
        memory_mb: Annotated[int, msgspec.Meta(ge=16)] | None = None,
        command_timeout_s: Seconds = 120.0,
        max_output_bytes: Annotated[int, msgspec.Meta(ge=2)] = 10_000,
        max_sandboxes: Count | None = None,
        isolate_grader: bool = True,
        reward_key: str | None = None,
    ) -> None:
        """Reads and checks every task, and starts nothing."""
        path = str(path) if isinstance(path, Path) else path
        given = dict(locals())
        if not isinstance(network, bool) and network != "grader":  # msgspec's message would be unclear
            raise FatalError(f'args.network: must be true, false or "grader", not {network!r}')
        for name, kind in Terminal.__init__.__annotations__.items():
            if name not in ("network", "return"):
                check_type(name, given[name], kind)
        if network == "grader" and not isolate_grader:
            raise FatalError('args.network: "grader" needs args.isolate_grader = true')
        root = Path(path).absolute()
        self._provider = load_provider(sandbox, sandbox_args or {}, container_flags or [], root)
        if isolate_grader and not self._provider.isolates_grader:
            raise FatalError(
                f"args.isolate_grader: {sandbox} cannot isolate the tests from the agent. Give it `isolated` "
                "and `isolates_grader = True`, or set this to false, which lets an agent write its own reward"
            )
        self._sandboxes = SandboxLifecycle(self._provider)
        self._prefetch_images = prefetch_images
        self._step_config = StepConfig(
            agent=_agent(agent, agent_args or {}),
            command_timeout_s=command_timeout_s,
            max_output_bytes=max_output_bytes,
            grader_network=bool(network),
            isolate_grader=isolate_grader,
            reward_key=reward_key,
        )
        self._network = network is True
        self._memory_mb = memory_mb
        self.max_concurrency = max_sandboxes
        self._warnings: defaultdict[str, list[str]] = defaultdict(list)
        found = find_tasks(root)
        for pattern in exclude or []:
            if not fnmatch.filter(found, pattern):
                self._warnings["args.exclude has patterns that match no task"].append(pattern)
        self._tasks = self._read(_chosen(root, found, include, exclude), pass_env or [], agent == "oracle")

    @classmethod
    def paceline_check_args(cls, args: dict[str, Any], max_length: int) -> None:
        try:
            if "path" in args and args.keys() <= inspect.signature(cls).parameters.keys():
                cls(**args)
        except BadTask as error:
            raise FatalError(f"args.path: {error}") from None

    def _read(self, folders: dict[str, Path], pass_env: list[str], is_oracle: bool) -> dict[str, TaskFolder]:
        tasks, problems = {}, []
        for task_id, folder in folders.items():
            try:
                task = tasks[task_id] = read_task(task_id, folder, pass_env)
                if is_oracle and not all(step.solution for step in task.steps):
                    raise BadTask(f"{folder} lacks a solution/solve.sh for the oracle to run")
                ignored = [f"task.toml's {key} has no effect" for key in task.ignored_keys[:_MOST_LISTED]]
                for warning in (*self._check(task), *map(shortened, ignored)):
                    self._warnings[warning].append(task_id)
            except (BadTask, OSError) as error:
                problems.append(shortened(str(error)))
        if problems:
            heading = (
                f"{len(problems)} of {len(folders)} tasks cannot be played (args.exclude leaves tasks out):"
            )
            raise BadTask("\n  ".join([heading, *problems[:_MOST_LISTED]]))
        return tasks

    def _check(self, task: TaskFolder) -> list[str]:
        if task.context.is_dir() and not task.dockerfile and not self._provider._copies_context:
            check_copy(files_in(task.context), task.context)
        try:
            return self._provider.check(self._spec(task)) or []
        except BadTask:
            raise
        except FatalError as error:
            raise BadTask(f"{task.path}: {error}") from None

    def _spec(self, task: TaskFolder) -> SandboxSpec:
        environment = task.settings.environment
        memory_mb = self._memory_mb or environment.memory_mb
        users = [phase.user for step in task.steps for phase in (step.agent, step.verifier)]
        return SandboxSpec(
            task_id=task.id,
            context=task.context,
            image=environment.docker_image,
            dockerfile=task.dockerfile,
            build_timeout_s=environment.build_timeout_sec,
            workdir=environment.workdir,
            users=tuple(dict.fromkeys(str(user) for user in users if user is not None)),
            cpus=environment.cpus,
            memory_mb=int(memory_mb) if memory_mb else None,
            storage_mb=environment.storage_mb,
            network=self._network and all(task.wants_network(step.agent) for step in task.steps),
        )

    def resources(self, task: Task) -> dict[str, float]:
        return self._provider.resources(self._spec(self._tasks[task.id]))

    async def start(self) -> None:
        await self._sandboxes.start(map(self._spec, self._tasks.values()) if self._prefetch_images else ())
        for warning, ids in self._warnings.items():
            more = ", ..." if len(ids) > _MOST_LISTED else ""
            log.warning("%s: %s%s", warning, ", ".join(ids[:_MOST_LISTED]), more)

    async def close(self) -> None:
        await self._sandboxes.close()

    def tasks(self, split: str) -> list[Task]:
        if split == "train" and (marked := sum(task.has_canary for task in self._tasks.values())):
            log.warning("tasks whose canary line asks for them not to be trained on: %d", marked)
        # With the digest, an eval's results are not reused for other tests. Training may resume with them.
        return [
            Task(
                id=task.id,
                prompt=task.steps[0].instruction,
                answer=digest_of(task.path) if split == "eval" else None,
                info=task.settings.metadata,
            )
            for task in self._tasks.values()
        ]

    async def setup(self, episode: Episode) -> None:
        task = self._tasks[episode.task.id]
        opening = self._sandboxes.open(self._spec(task), task.settings.environment.env)
        sandbox = await episode.stack.enter_async_context(opening)
        episode.state["steps"] = steps = StepRunner(episode, task, sandbox, self._step_config)
        await steps.begin()

    async def play(self, episode: Episode) -> None:
        await episode.state["steps"].play()

    async def score(self, episode: Episode) -> Score:
        return await episode.state["steps"].score()


def _chosen(
    root: Path, found: dict[str, Path], include: list[str] | None, exclude: list[str] | None
) -> dict[str, Path]:
    for pattern in include or []:
        if not fnmatch.filter(found, pattern):
            raise FatalError(
                f"args.include: no task in {root} matches {pattern!r}{suggestion(pattern, found)}"
            )
    included = {name for pattern in include or ["*"] for name in fnmatch.filter(found, pattern)}
    excluded = {name for pattern in exclude or [] for name in fnmatch.filter(found, pattern)}
    chosen = {name: folder for name, folder in found.items() if name in included and name not in excluded}
    if not chosen:
        raise FatalError("args.exclude: leaves no task")
    return chosen


def _agent(name: str, arguments: dict[str, Any]) -> Callable[[Trial], Awaitable[None]]:
    if ":" not in name and name not in agents.BUILT_IN:
        ending = hint(name, agents.BUILT_IN, "the built-in agents are")
        raise FatalError(f'args.agent: {name!r} is not built in, nor "file.py:function"{ending}')
    function = agents.BUILT_IN.get(name) or load_function("agent", name)
    try:
        inspect.signature(function).bind(None, **arguments)
    except TypeError as error:
        raise FatalError(
            f"args.agent: {name} must take a trial, and args.agent_args by name: {error}"
        ) from None
    return functools.partial(call_hook, function, **arguments)
