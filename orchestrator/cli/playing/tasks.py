"""Starts the env that `paceline play` means, and finds the task in it."""

import difflib
from contextlib import AsyncExitStack, nullcontext

from orchestrator.cli.columns import in_one_line
from orchestrator.cli.playing.choices import Choice
from orchestrator.cli.playing.tracebacks import own_traceback
from orchestrator.results.evals.fingerprint import EnvFingerprint
from orchestrator.runner.client.rendering import PolicyModels
from orchestrator.runner.envs import LiveEnv, checked_tasks, close_env, env_class, refuse_media, with_model
from orchestrator.runner.inspection import inspect_envs
from paceline._core.config.loading import ParsedConfig
from paceline._core.config.rules import missing_api_keys
from paceline._core.config.schema import Config
from paceline._core.config.tree import ConfigError
from paceline._core.errors import FatalError
from paceline._core.hooks import call_hook

_MOST_IDS_COMPARED = 10_000
_LONGEST_ID_COMPARED = 200


class TaskFinder:
    """Starts one env after another until one has the task. That env stays open until `stack` closes."""

    def __init__(self, parsed: ParsedConfig, config: Config, models: PolicyModels, stack: AsyncExitStack):
        self._parsed, self._config, self._models, self._stack = parsed, config, models, stack
        self._seen_ids: dict[str, None] = {}

    async def find(self, choices: list[Choice], task_id: str | None) -> tuple[Choice, LiveEnv, int]:
        """Returns the env and the task's index. Without an id, that is the first task."""
        searched: list[str] = []
        for choice in choices:
            async with AsyncExitStack() as stack:
                try:
                    live = await self._start(choice, stack)
                    index = 0 if task_id is None else await call_hook(self._index_of, live, task_id)
                except (Exception, SystemExit) as error:
                    if searched and choice.split != choice.table:  # the env need not have that split
                        continue
                    if isinstance(error, ConfigError):
                        raise
                    cause = f" {error}" if isinstance(error, FatalError) else f"\n{own_traceback(error)}"
                    raise FatalError(f"{choice} could not start:{cause}") from None
                if index is not None:
                    self._stack.push_async_exit(stack.pop_all())
                    return choice, live, index
            searched.append(str(choice))
        raise ConfigError(
            in_one_line(f"--task: no task {task_id} in {', '.join(searched)}; {self._near(task_id)}")
        )

    async def _start(self, choice: Choice, stack: AsyncExitStack) -> LiveEnv:
        alone = choice.alone_in(self._config)
        self._parsed.refuse(missing_api_keys(alone))
        # In this process, where a run's command would use another: the env is to be imported here anyway.
        inspection = inspect_envs(alone, self._parsed.whole, will_play=True, tries_tasks=False)
        self._parsed.refuse(inspection.problems)
        (settings,) = inspection.completed(alone).envs().values()
        env = with_model(env_class(settings.env)(**settings.args), self._models.of(settings))
        await call_hook(env.start)
        stack.push_async_callback(close_env, env)
        tasks = await checked_tasks(env, choice.tasks_split)
        refuse_media(tasks, choice.for_client)
        return LiveEnv(env, settings, tasks, nullcontext(), EnvFingerprint(tasks=len(tasks)))

    def _index_of(self, live: LiveEnv, task_id: str) -> int | None:
        for index in range(len(live.tasks)):
            if (found := str(live.tasks[index].id)) == task_id:
                return index
            if len(self._seen_ids) < _MOST_IDS_COMPARED or not index:
                self._seen_ids[found[:_LONGEST_ID_COMPARED]] = None
        return None

    def _near(self, task_id: str | None) -> str:
        ids = list(self._seen_ids)
        if near := difflib.get_close_matches(str(task_id)[:_LONGEST_ID_COMPARED], ids):
            return f"did you mean {' or '.join(near)}?"
        return f"the first ones are {', '.join(ids[:3])}"
