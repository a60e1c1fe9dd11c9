"""The messages between the daemon and a runner."""

import msgspec

from orchestrator.results.evals.fingerprint import EnvFingerprint
from orchestrator.runner.metrics import GroupMetrics, RunnerVitals
from orchestrator.runner.room import UNLIMITED, Room
from paceline._core.records import GroupArrays, GroupSummary
from paceline._core.runfolder.continuity import TaskDigests
from paceline._core.task import Split
from paceline._core.wire import Sample


class Play(msgspec.Struct, tag=True, kw_only=True):
    group_id: int
    split: Split
    env: str
    task_index: int
    size: int
    version: int
    seed: int
    at_once: int | None = None
    """How many of its episodes there is room for."""
    only_asks_needs: bool = False
    """The answer is then `Needs`, or `Finished` if the task cannot be read."""


class Workers(msgspec.Struct, tag=True):
    versions: dict[str, int]
    """By URL, the workers that may get traffic."""
    is_paused: bool = False
    teachers: dict[str, str] = {}
    """By model, the URL of each teacher that the run has started."""
    arriving: dict[str, int] = {}
    """By URL, the version that a paused worker will answer with. It is yet to pass its checks."""


class EnvInfo(msgspec.Struct):
    split: Split
    env: str
    tasks: int
    is_capped: bool
    fingerprint: EnvFingerprint
    has_needs: bool = False
    """Whether the env defines `resources`."""
    held_out: list[Sample] = []
    """Of an SFT env, the demonstrations that its held-out loss is measured on."""


class Ready(msgspec.Struct, tag=True):
    envs: list[EnvInfo]
    room: Room = UNLIMITED
    differences: list[str] = []
    """How its tasks differ from those in its `Welcome`."""
    new_tasks: dict[str, TaskDigests] = {}
    """Of the training envs that its `Welcome` had none for."""


class Needs(msgspec.Struct, tag=True):
    """What one episode of a group takes of a runner's room."""

    group_id: int
    need: Room


class RunnerFailed(msgspec.Struct, tag=True):
    reason: str


class Started(msgspec.Struct, tag=True):
    group_id: int
    task_id: str


class Finished(msgspec.Struct, tag=True):
    group_id: int
    summary: GroupSummary
    record: bytes
    """An encoded `GroupRecord`, which the daemon stores without reading."""
    metrics: GroupMetrics = msgspec.field(default_factory=GroupMetrics)
    arrays: GroupArrays = []
    """Apart from the record, as they may be a hundred times its size."""


class Waiting(msgspec.Struct, tag=True):
    """A group has been played, and waits for its teacher."""

    group_id: int
    reason: str | None
    """None once the wait is over."""


class WorkerFailing(msgspec.Struct, tag=True):
    url: str


class Heartbeat(msgspec.Struct, tag=True):
    pass


class Welcome(msgspec.Struct, tag=True, kw_only=True):
    """The daemon's first message to a runner that joins: all that it would need the run folder for."""

    release: str
    run_id: str
    created_at: float
    is_training: bool
    definition: dict[str, str]
    tasks: dict[str, TaskDigests]
    workers: list[str] = []
    """The URLs of those that serve now."""


class Refusal(msgspec.Struct, tag=True):
    differences: list[str]


class Farewell(msgspec.Struct, tag=True):
    """The daemon ends. Unless that is final, another may take its place."""

    is_final: bool


class Leaving(msgspec.Struct, tag=True):
    """A runner was told to go, so none of its groups is to blame."""


class Closing(msgspec.Struct, tag=True):
    """The process of a runner that has joined is ending, and takes no more groups."""


class Ended(msgspec.Struct, tag=True):
    """The process of a runner that has joined died, or was killed."""

    reason: str


ToRunner = Play | Workers
News = Started | Waiting | Finished | WorkerFailing | RunnerVitals
Report = News | Needs
FromRunner = Ready | RunnerFailed | Heartbeat | Report
ToJoined = ToRunner | Welcome | Refusal | Farewell
FromJoined = Ready | RunnerFailed | Report | Leaving | Closing | Ended
