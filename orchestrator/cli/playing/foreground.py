"""Makes this process a runner for one episode, which a person watches and may step through."""

import asyncio
import datetime
import logging
import multiprocessing
import os
import signal
import sys
from contextlib import AsyncExitStack, aclosing

import typer
from msgspec.structs import replace

from orchestrator.cli.playing.choices import Choice
from orchestrator.cli.playing.player import Player
from orchestrator.cli.playing.replies import Replies
from orchestrator.cli.playing.tasks import TaskFinder
from orchestrator.cli.playing.tracebacks import TracebackPrinter
from orchestrator.runner.client.deadline import EpisodeDeadline
from orchestrator.runner.client.renderer_client import RendererClient
from orchestrator.runner.event_loop import run_despite_exits
from orchestrator.supervisor.reaper import reaped
from paceline._core.config.loading import ParsedConfig
from paceline._core.config.schema import Config
from paceline._core.config.secrets import learn_secrets
from paceline._core.hub import ModelNotFound, model_folder
from paceline._core.process.children import marked_environment
from paceline._core.process.user_code import NotFound

_INTERRUPTED = 130


def play_in_foreground(
    parsed: ParsedConfig, choices: list[Choice], task_id: str | None, replies: Replies | None
) -> None:
    """Raises `FatalError` if the episode fails."""
    learn_secrets(parsed.whole)
    if not all(choice.endpoint for choice in choices):
        try:
            model_folder(parsed.whole.model.name, weights=False)
        except ModelNotFound as error:
            parsed.refuse([(("model", "name"), str(error))])
    logging.basicConfig(handlers=[TracebackPrinter()], level=logging.WARNING)
    sys.addaudithook(_lift_deadlines_for_a_debugger)
    with reaped([]) as mark:
        os.environ.update(marked_environment(mark))  # so that what the env starts ends with us too
        try:
            run_despite_exits(_play(parsed, choices, task_id, replies, mark))
        except (KeyboardInterrupt, asyncio.CancelledError):
            raise typer.Exit(_INTERRUPTED) from None
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            for fork in multiprocessing.active_children():  # these hold the reaper's pipe open
                fork.kill()


async def _play(
    parsed: ParsedConfig, choices: list[Choice], task_id: str | None, replies: Replies | None, mark: str
) -> None:
    _cancel_on_signals()
    config = parsed.checked()  # the model's context is known by now
    try:
        client = RendererClient(_for_client(config, choices), "", datetime.date.today())
    except NotFound as error:
        parsed.refuse([(("renderer", "dialect"), str(error))])
    async with aclosing(client), AsyncExitStack() as stack:
        choice, live, index = await TaskFinder(parsed, config, client.models, stack).find(choices, task_id)
        player = Player(client, choice, live, index)
        if choice.is_sft:
            player.show_demonstration()
        elif replies:
            await player.play_replies(replies)
        elif choice.endpoint:
            await player.play_at_endpoint()
        else:
            await player.play_with_worker(parsed, mark)


def _for_client(config: Config, choices: list[Choice]) -> Config:
    """Nothing is trained, and the gateway takes a free port, since a run of this config may be under way."""
    envs = {str(choice): choice.for_client for choice in choices}
    return replace(
        config,
        train=replace(config.train, envs={}),
        eval=replace(config.eval, envs=envs),
        trainer=replace(config.trainer, router_replay=False),
        gateway=replace(config.gateway, port=0),
    )


def _lift_deadlines_for_a_debugger(event: str, arguments: tuple[object, ...]) -> None:
    """An audit hook sees `breakpoint()` in any thread, and leaves the choice of the debugger to Python."""
    if event == "pdb.Pdb" or (event == "builtins.breakpoint" and os.environ.get("PYTHONBREAKPOINT") != "0"):
        EpisodeDeadline.are_lifted = True


def _cancel_on_signals() -> None:
    """The first signal lets the env and the scratch folder be cleaned up. A second one ends us at once."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task

    def cancel(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(task.cancel)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, cancel)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
