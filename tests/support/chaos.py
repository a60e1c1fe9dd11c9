"""Kills and freezes random roles of a real run at random moments."""

import contextlib
import os
import random
import signal
import time

from orchestrator.daemon.schedule.task_order import task_for
from orchestrator.results.status import current_status
from tests.support.runs import ENVS, assert_accounted_for, wait_until

ROLES = ("orchestrator", "runner", "worker", "trainer")
_TASKS = 100_000
_STEPS_PER_FAULT, _CALM_STEPS = 3, 16
_MOST_IN_A_ROW = 3  # with no step in between; six of one role would rightly end the run


def chaos_settings(faults):
    return [
        f"run.steps={faults * _STEPS_PER_FAULT + _CALM_STEPS}",
        f"train.envs.low.args={{think_s=1.0, train_tasks={_TASKS}}}",
        *("orchestrator.silence_s=8", "trainer.checkpoint_every=5", "eval.every=11", "trainer.lr=1e-3"),
    ]


def recipe_settings(teacher):
    """Adds SFT, a teacher, and roles with a curriculum to `chaos_settings`."""
    return [
        f"train.envs.written={{env='{ENVS}:Written', objective='sft', args.train_tasks=3}}",
        f"train.envs.taught={{copy='train.envs.low', env='{ENVS}:Unscored', teacher.model='{teacher}'}}",
        "train.envs.taught.group_size=1",
        f"train.envs.game={{env='{ENVS}:TwoRoles', curriculum='middling', discount=0.9}}",
        "train.envs.game.args={think_s=1.0, train_tasks=8}",
    ]


def survive_chaos(run, faults, seed, roles=ROLES, report=lambda text: None):
    """A fault may strike while the last is being repaired. Gives the groups of the finished run."""
    rng, process, steps = random.Random(seed), run.start(), faults * _STEPS_PER_FAULT + _CALM_STEPS
    targets, struck_at = [], [-1] * _MOST_IN_A_ROW
    for due in sorted(rng.randrange(faults * _STEPS_PER_FAULT) for _ in range(faults)):
        run.reach_step(max(due, struck_at[-_MOST_IN_A_ROW] + 1), seconds=600)
        time.sleep(rng.uniform(0, 1))
        targets = targets or rng.sample(roles, len(roles))
        role, blow = targets.pop(), rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
        pids = wait_until(lambda role=role: process.poll() is not None or run.pids(role), seconds=600)
        assert process.poll() is None, run.output()
        with contextlib.suppress(ProcessLookupError):
            os.kill(pids[int(rng.random() * len(pids))], blow)
        struck_at.append(current_status(run.folder).step)
        report(f"{blow.name} to the {role}, after step {struck_at[-1]}")
    assert process.wait() == 0, run.output()
    groups = assert_accounted_for(run, steps)
    tasks = [group["task_id"] for group in groups if group["env"] == "low"]
    assert tasks == [f"train{task_for(draw, _TASKS, 0, 'low')}" for draw in range(len(tasks))]
    assert not any(episode["error"] for group in groups for episode in group["episodes"])
    assert [line["version"] for line in run.evals()] == [*range(0, steps, 11), steps]
    return groups
