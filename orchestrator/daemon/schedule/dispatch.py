"""Decides which runner plays each group, and when: the oldest first, on the least busy runner with room.

A group that was in flight at several crashes is a suspect. It stays with one runner, which plays fewer
groups at once after each further crash. So a task that kills runners is soon alone, while the others still
play side by side.
"""

import bisect
import math
from dataclasses import dataclass, field

from orchestrator.results.ledger.group import Group
from orchestrator.runner.room import ONE_EPISODE, UNLIMITED, Room


@dataclass(eq=False)
class Job:
    """A group that waits for a runner, or is on one."""

    group: Group
    need: Room | None
    """Of one episode. While it is None, the job is only to have a runner find it out."""
    is_capped: bool
    limit: float = math.inf
    """The most groups that its runner may play at once, itself included."""
    runner: "_Runner | None" = None
    at_once: int = 0
    """How many of its episodes its runner has room for."""

    @property
    def is_suspect(self) -> bool:
        return self.limit < math.inf


@dataclass(eq=False)
class _Runner:
    index: int
    room: Room = UNLIMITED
    is_ready: bool = False
    used: Room = field(default_factory=Room)
    playing: dict[int, Job] = field(default_factory=dict)
    limits: dict[int, float] = field(default_factory=dict)
    """Of each suspect that plays here, by id."""

    def at_once(self, job: Job) -> int:
        """A group that is larger than the whole runner plays a few episodes at a time."""
        return self.room.how_many(job.need or ONE_EPISODE, job.group.size)

    def has_room_for(self, job: Job) -> bool:
        if len(self.playing) >= min([job.limit, *self.limits.values()]):
            return False
        wanted = self.at_once(job)
        return job.need is None or self.room.plus(self.used, -1).how_many(job.need, wanted) == wanted

    def start(self, job: Job) -> None:
        job.runner, job.at_once = self, self.at_once(job)
        self.playing[job.group.id] = job
        self.used = self.used.plus(job.need or Room(), job.at_once)
        if job.is_suspect:
            self.limits[job.group.id] = job.limit

    def end(self, group_id: int) -> Job:
        job = self.playing.pop(group_id)
        self.used = self.used.plus(job.need or Room(), -job.at_once) if self.playing else Room()
        self.limits.pop(group_id, None)
        return job


class Dispatcher:
    """The queue of groups, and what each runner holds. It begins with the orchestrator's own runners."""

    def __init__(self, runners: int) -> None:
        self._runners = {index: _Runner(index) for index in range(runners)}
        self._queue: list[Job] = []
        self._lost: dict[int, tuple[Job, int]] = {}
        """Each job that is yet to come back from a crash, and how many groups its runner lost."""
        self.too_large: Job | None = None
        """A waiting group of which no runner could hold even one episode."""

    @property
    def free_index(self) -> int:
        return min(set(range(len(self._runners) + 1)) - self._runners.keys())

    def add(self, group: Group, is_capped: bool = False, need: Room | None = ONE_EPISODE) -> None:
        job = Job(group, need, is_capped)
        if group.id in self._lost:
            earlier, lost_together = self._lost.pop(group.id)
            job.need, job.runner = earlier.need, earlier.runner
            if group.losses > 1:
                job.limit = math.ceil(lost_together / 2 ** (group.losses - 1))
        self._enqueue(job)

    def assign(self, at_most: float = math.inf) -> list[tuple[int, Job]]:
        """Returns the jobs to start now, each with its runner's index."""
        ready = [runner for runner in self._runners.values() if runner.is_ready]
        available = set(ready)
        started: list[tuple[int, Job]] = []
        passed: list[Job] = []
        for job in self._queue:
            if not available or len(started) >= at_most:
                break
            able = [runner for runner in self._allowed(job, ready) if runner.at_once(job)]
            if fitting := [runner for runner in able if runner in available and runner.has_room_for(job)]:
                runner = min(
                    fitting, key=lambda each: (bool(each.limits), -each.at_once(job), each.used.episodes)
                )
                runner.start(job)
                started.append((runner.index, job))
            else:
                available.difference_update(able)  # or smaller groups would overtake it for ever
                passed.append(job)
        self._queue[: len(started) + len(passed)] = passed
        self.too_large = next((job for job in passed if self._is_too_large(job)), None)
        return started

    def set_need(self, runner: int, group_id: int, need: Room) -> None:
        job = self._runners[runner].end(group_id)
        job.need = need
        self._enqueue(job)

    def finish(self, runner: int, group_id: int) -> None:
        self._runners[runner].end(group_id)

    def mark_ready(self, index: int, room: Room = UNLIMITED) -> None:
        runner = self._runners.setdefault(index, _Runner(index))
        runner.room, runner.is_ready = room, True

    def suspend(self, index: int) -> None:
        self._runners[index].is_ready = False

    def mark_dead(self, index: int) -> list[int]:
        """Returns the ids of the groups that were in flight."""
        runner = self._runners[index]
        runner.is_ready, lost = False, list(runner.playing)
        for group_id in lost:
            self._lost[group_id] = runner.end(group_id), len(lost)
        return lost

    def remove(self, index: int) -> int:
        """Forgets a runner. Its groups wait for another, with no crash to their name. Returns how many."""
        runner = self._runners.pop(index)
        for job in runner.playing.values():
            self._enqueue(job)
        return len(runner.playing)

    def _enqueue(self, job: Job) -> None:
        bisect.insort(self._queue, job, key=lambda job: (not job.is_suspect, job.group.id))

    def _allowed(self, job: Job, ready: list[_Runner]) -> list[_Runner]:
        if job.is_capped:  # an env's cap on concurrency is kept by one process
            oldest = next(iter(self._runners.values()))
            return [oldest] if oldest.is_ready else []
        if not job.is_suspect:
            return ready
        if not (job.runner in self._runners.values() and job.runner and job.runner.at_once(job)):
            job.runner = next((runner for runner in reversed(ready) if runner.at_once(job)), None)
        return [runner for runner in ready if runner is job.runner]

    def _is_too_large(self, job: Job) -> bool:
        runners = list(self._runners.values())
        return not any(runner.at_once(job) for runner in (runners[:1] if job.is_capped else runners))
