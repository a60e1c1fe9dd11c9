"""The messages between the daemon and a runner."""

import msgspec

from orchestrator.results.evals.fingerprint import EnvFingerprint
from orchestrator.runner.metrics import GroupMetrics, RunnerVitals
from paceline._core.records import GroupArrays, GroupSummary
from paceline._core.task import Split


class Play(msgspec.Struct, tag=True, kw_only=True):
    group_id: int
    split: Split
    env: str
    task_index: int
    size: int
    version: int
    seed: int


class Workers(msgspec.Struct, tag=True):
    versions: dict[str, int]
    """By URL, the workers that may get traffic."""
    is_paused: bool = False


class EnvInfo(msgspec.Struct):
    split: Split
    env: str
    tasks: int
    is_capped: bool
    fingerprint: EnvFingerprint


class Ready(msgspec.Struct, tag=True):
    envs: list[EnvInfo]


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


class WorkerFailing(msgspec.Struct, tag=True):
    url: str


class Heartbeat(msgspec.Struct, tag=True):
    pass


ToRunner = Play | Workers
Report = Started | Finished | WorkerFailing | RunnerVitals
FromRunner = Ready | RunnerFailed | Heartbeat | Report
