"""SFT: a task's conversation becomes a group of one episode, in which nothing is sampled."""

import logging
import time
from collections.abc import Sequence

from orchestrator.results.evals.duplicates import overlap_warnings
from orchestrator.runner.attempt import log_failure
from orchestrator.runner.client.renderer_client import turn_of
from orchestrator.runner.envs import LiveEnv
from orchestrator.runner.outputs import read_info, read_prompt
from orchestrator.runner.samples import samples_of
from paceline._core.errors import place_of
from paceline._core.hooks import call_hook
from paceline._core.records import EpisodeRecord, GroupRecord
from paceline._core.reply import Message, ToolSchema, as_messages
from paceline._core.task import Task
from paceline._core.tool_schema import tool_schemas
from paceline._core.wire import Sample
from paceline.env import Env
from renderer import Renderer
from renderer.demonstration import written_turns
from renderer.errors import FarTooLong

log = logging.getLogger(__name__)


def demonstration(task: Task, env: Env, renderer: Renderer, max_length: int) -> GroupRecord:
    """Never raises. A conversation that cannot be trained on as it is gives a dropped group."""
    episode = EpisodeRecord(advantage=1.0, started_at=time.time())
    record = GroupRecord(episodes=[episode], objective="sft")
    try:
        record.metadata = read_info(task.info or {})
        _add_turns(episode, *_conversation(task, env), renderer, max_length)
        return record
    except FarTooLong:
        record.drop_reason = "too_long"
        episode.fail(f"too long: task {task.id} has more than model.max_length = {max_length} tokens")
        log.warning("left out a conversation that is %s", episode.error)
    except (Exception, SystemExit) as error:
        record.drop_reason = "errors"
        episode.fail(f"{log_failure(error, f'task {task.id}')} (task {task.id})", place_of(error))
    episode.turns, episode.advantage = [], None
    record.prompt = None if task.prompt is None else read_prompt(task.prompt)
    return record


async def held_out_samples(
    name: str, live: LiveEnv, most: int, renderer: Renderer, max_length: int
) -> list[Sample]:
    """The conversations of the env's eval split, if it has one that it does not train on."""
    try:
        tasks: Sequence[Task] = await call_hook(live.env.tasks, "eval") if most else []
        reason = (
            next(overlap_warnings(tasks, {name: live.tasks}), None) and "its eval split is trained on too"
        )
        chosen = [] if reason else [tasks[index] for index in range(min(most, len(tasks)))]
    except Exception as error:
        reason, chosen = f"it has no eval split: {error}", []
    if reason:
        log.warning("train.envs.%s has no held-out loss, since %s", name, reason)
    records = (demonstration(task, live.env, renderer, max_length) for task in chosen)
    return [sample for record in records for sample in samples_of(record)]


def _conversation(task: Task, env: Env) -> tuple[list[Message], list[ToolSchema]]:
    messages, tools = task.paceline_conversation() or (as_messages(task.prompt or []), [])
    is_answered = bool(messages) and messages[-1].get("role") == "assistant"
    if not is_answered and isinstance(task.answer, str | int | float):
        messages = [*messages, {"role": "assistant", "content": str(task.answer)}]
    return messages, tools or tool_schemas(env.tools)


def _add_turns(
    episode: EpisodeRecord,
    messages: list[Message],
    tools: list[ToolSchema],
    renderer: Renderer,
    max_length: int,
) -> None:
    for written in written_turns(renderer, messages, tools, max_length):
        if len(written.prompt.ids) + len(written.token_ids) > max_length:
            raise FarTooLong
        turn = turn_of(written.prompt, written.token_ids, written.reply, temperature=1.0)
        turn.trained = messages[written.place].get("weight") != 0
        episode.turns.append(turn)
        if written.lost_text:
            episode.metrics["text_left_out"] = 1.0
            episode.note = "The chat template has no place for text beside a tool call, so that is left out."
    if not any(turn.trained for turn in episode.turns):
        raise ValueError("SFT needs an assistant message in the task's prompt, or an answer that is text")
