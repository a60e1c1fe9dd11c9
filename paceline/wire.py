"""Messages between orchestrator and trainer.

The batches form one stream: each step's groups, then its seal. The trainer states its position in that
stream and takes only the item that comes next, so a message that is lost or sent twice does no harm.
"""

from typing import Any

import msgspec
import zmq

WINDOW = 16
"""How many items may be sent and not yet acknowledged."""

_HEARTBEAT_MS = 2_000
_SILENCE_MS = 20_000


class Sample(msgspec.Struct, frozen=True, kw_only=True):
    """One token sequence. Arrays are packed by `paceline.arrays`."""

    token_ids: bytes
    loss_positions: bytes
    """Where in `token_ids` the sampled tokens are. The next two have one entry for each."""
    logprobs: bytes
    temperatures: bytes
    advantage: float
    episode_tokens: int = 0
    """The loss tokens of all its episode's branches; 0 if it is the whole episode."""


class Position(msgspec.Struct, frozen=True, order=True):
    step: int
    index: int = 0


class GroupSamples(msgspec.Struct, tag=True):
    position: Position
    samples: list[Sample]

    @property
    def following(self) -> Position:
        return Position(self.position.step, self.position.index + 1)


class Seal(msgspec.Struct, tag=True):
    """The step has no more groups."""

    position: Position

    @property
    def following(self) -> Position:
        return Position(self.position.step + 1)


class Progress(msgspec.Struct):
    """All that the trainer ever sends: an acknowledgement, a version notice and a heartbeat in one."""

    run_id: str
    wanted: Position
    published: int
    """The newest version. Its manifest holds the step's result."""


StreamItem = GroupSamples | Seal


def configure(socket: "zmq.Socket[Any]") -> None:
    """Makes ZMQ drop a link that has gone silent, which leads to a reconnect."""
    socket.setsockopt(zmq.HEARTBEAT_IVL, _HEARTBEAT_MS)
    socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, _SILENCE_MS)
    socket.setsockopt(zmq.LINGER, 0)
