"""Messages between orchestrator and trainer.

The batches form one stream: each step's groups, then an `EndOfBatch`. The trainer states its position in
that stream and takes only the item that comes next, so a message that is lost or sent twice does no harm.
An operator's requests travel beside the stream, and need not wait for their turn.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import zmq
from zmq.utils import z85

from paceline._core.arrays import TokenArray
from paceline._core.runfolder.settings import Change

WINDOW = 16
"""How many items may be sent and not yet acknowledged."""

_MAX_SILENCE_S = 20


class Sample(msgspec.Struct, frozen=True, kw_only=True):
    """One token sequence. Arrays are packed by `paceline._core.arrays`."""

    token_ids: bytes
    loss_positions: bytes
    """Where in `token_ids` the sampled tokens are. The next two have one entry for each."""
    logprobs: bytes
    temperatures: bytes
    advantage: float
    episode_tokens: int = 0
    """The loss tokens of all its episode's branches; 0 if it is the whole episode."""
    arrays: dict[str, TokenArray] = {}
    """Each begins at the first token, and may end before the last."""
    loss_arrays: dict[str, bytes] = {}
    """Each has one float for each loss token. `paceline._core.arrays` has their names."""


class Position(msgspec.Struct, frozen=True, order=True):
    """A place in the stream: a step, and an index within its batch."""

    step: int
    index: int = 0


class GroupSamples(msgspec.Struct, tag=True):
    """The samples of one group."""

    position: Position
    samples: list[Sample]

    @property
    def following(self) -> Position:
        return Position(self.position.step, self.position.index + 1)


class EndOfBatch(msgspec.Struct, tag="Seal"):  # the tag that an earlier release's orchestrator sends
    """The marker that a step has no more groups."""

    position: Position
    lr: float | None = None
    """For a step that was taken before, its learning rate then, which a replay must use."""
    held_out: dict[str, list[Sample]] = {}
    """By env, demonstrations whose loss is to be measured after the step."""

    @property
    def following(self) -> Position:
        return Position(self.position.step + 1)


class Steering(msgspec.Struct, tag=True):
    """All that has been asked of the trainer. Sent first on each connection, and after each change."""

    checkpoint: int = 0
    """A step that should be saved."""
    changes: list[Change] = []
    whole: int = 0
    """A version that should be on disk whole, since a worker cannot get to it by patches."""


class Progress(msgspec.Struct):
    """The trainer's only message: an acknowledgement, a version notice and a heartbeat in one."""

    run_id: str
    wanted: Position
    published: int
    """The newest version. Its manifest holds the step's result."""
    process: tuple[str, int]
    """Its host and id, so that a broken link is not taken for a new trainer."""


StreamItem = GroupSamples | EndOfBatch


@dataclass(frozen=True)
class KeyPair:
    """Keys for ZMQ's CURVE. Both ends derive both pairs from the run's token, so none is handed out."""

    public: bytes
    secret: bytes

    @classmethod
    def of(cls, role: Literal["orchestrator", "trainer"], token: str) -> "KeyPair":
        secret = z85.encode(hashlib.scrypt(token.encode(), salt=role.encode(), n=2**12, r=8, p=1, dklen=32))
        return cls(zmq.curve_public(secret), secret)


def configure(socket: "zmq.Socket[Any]", keys: KeyPair, silence_s: float) -> None:
    """Makes ZMQ drop a link that has gone silent, which leads to a reconnect."""
    silence_ms = int(1000 * min(silence_s, _MAX_SILENCE_S))
    socket.setsockopt(zmq.HEARTBEAT_IVL, max(1, silence_ms // 10))
    for option in (zmq.HEARTBEAT_TIMEOUT, zmq.HANDSHAKE_IVL, zmq.CONNECT_TIMEOUT):
        socket.setsockopt(option, silence_ms)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.CURVE_PUBLICKEY, keys.public)
    socket.setsockopt(zmq.CURVE_SECRETKEY, keys.secret)
