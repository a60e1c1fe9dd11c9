"""Turns the sample stream into commands for the ranks. In a round, all run a micro-batch."""

from collections.abc import Callable, Iterator

import msgspec

from paceline._core.arrays import count
from paceline._core.errors import FatalError
from paceline._core.wire import EndOfBatch, Sample
from trainer.balancing import Balancer, MicroBatches
from trainer.sample_receiver import SampleReceiver

_STOP_CHECK_S = 0.1


class Round(msgspec.Struct, tag=True):
    micro_batches: list[list[Sample]]
    """One for each context group, perhaps empty."""


class EndOfStep(msgspec.Struct, tag=True):
    lr: float | None = None
    """From the stream for a replayed step. Else the first rank fills it in from the live settings."""
    held_out: dict[str, list[MicroBatches]] = {}
    """By env, the rounds whose loss is to be measured after the step."""


class Save(msgspec.Struct, tag=True):
    """Save the last finished step and go on."""


class PublishWhole(msgspec.Struct, tag=True):
    """Write the last finished step's version whole, for a worker that cannot get to it by patches."""


class SaveAndExit(msgspec.Struct, tag=True):
    """Save the last finished step and exit."""


class Wait(msgspec.Struct, tag=True):
    """Do nothing. A rank that waits for a command handles no signal, so it is woken now and then."""


Interruption = Save | PublishWhole | SaveAndExit | Wait
Command = Round | EndOfStep | Interruption


def commands(
    receiver: SampleReceiver,
    balancer: Callable[[], Balancer],
    max_length: int,
    interruption: Callable[[], Interruption | None],
    replay_until: int = 0,
) -> Iterator[Command]:
    """A round starts once it is full and even, so training overlaps the wait for a step's last groups."""
    pending: list[Sample] = []
    while True:
        if command := interruption():
            yield command
        item = receiver.take(_STOP_CHECK_S)
        if isinstance(item, EndOfBatch):
            yield from map(Round, balancer().last_rounds(pending))
            held_out = item.held_out if item.position.step > replay_until else {}
            yield EndOfStep(item.lr, {env: balancer().last_rounds(each) for env, each in held_out.items()})
            pending = []
        elif item:
            longest = max((count(each.token_ids) for each in item.samples), default=0)
            if longest > max_length and item.position.step > replay_until:
                raise FatalError(
                    f"step {item.position.step} has a sample of {longest} tokens, but model.max_length is "
                    f"now {max_length}. Raise it again: a sample is never cut."
                )
            ready, pending = balancer().ready_rounds(pending + item.samples)
            yield from map(Round, ready)
