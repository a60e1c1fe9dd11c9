"""A runner: `python -m orchestrator.runner CONFIG SOCKET_FD INDEX JOINS`. It ends with its socket."""

import asyncio
import gc
import os
import signal
import socket
import sys
from contextlib import AsyncExitStack

from orchestrator.runner import messages
from orchestrator.runner.event_loop import run_despite_exits
from orchestrator.runner.runner import Runner
from paceline._core.config.schema import Config
from paceline._core.config.secrets import scrubbed
from paceline._core.errors import FatalError
from paceline._core.process.framing import Channel
from paceline._core.process.role import run_role

_SIGTERM_DELAY_S = 3


def _collect_garbage_seldom() -> None:
    """A collection walks every token of every prompt in flight, and finds little."""
    gc.freeze()
    gc.set_threshold(20_000)


def _forget_signals() -> None:
    """Or a process that an env forks would outlive its `terminate()`, and pass the signal on to us."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


async def main(config: Config, descriptor: int, index: int, joins: int) -> None:
    os.set_inheritable(descriptor, False)  # or an env's child would keep it open after we die
    streams = await asyncio.open_unix_connection(sock=socket.socket(fileno=descriptor))
    channel = Channel(*streams, messages.ToRunner | messages.Welcome)
    runner, loop = Runner(config, channel, index), asyncio.get_running_loop()
    # A scheduler signals the orchestrator too, which must not take this for a crash of our groups.
    loop.add_signal_handler(signal.SIGTERM, loop.call_later, _SIGTERM_DELAY_S, channel.close)
    os.register_at_fork(after_in_child=_forget_signals)
    async with AsyncExitStack() as stack:
        try:
            await runner.start(stack, await channel.receive() if joins else None)
            _collect_garbage_seldom()
            await runner.serve()
        except* FatalError as errors:
            channel.send(messages.RunnerFailed(scrubbed(str(errors.exceptions[0]))))
            while await channel.receive():
                pass


if __name__ == "__main__":
    run_role(lambda config: run_despite_exits(main(config, *map(int, sys.argv[2:]))))
