"""Old versions are deleted only after a new version's groups have started, or a second has passed."""

import shutil
import time

import pytest

from orchestrator.daemon.pruning import PruningDelay
from paceline._core.runfolder.versions import StoredVersions
from tests.support.runs import paceline, wait_until
from tests.support.scripted_run import ScriptedRun


@pytest.mark.parametrize(
    ("plans", "pruned_at"),
    [
        ([(0, "moved"), (0.1, ""), (0.2, "started"), (0.3, "started"), (5, "")], [0.2]),
        ([(0, "moved started"), (5, "")], [0]),
        ([(0, "moved"), (0.9, ""), (1, ""), (5, "")], [1]),
        ([(0, "moved"), (0.6, "moved"), (1.2, "moved"), (1.8, "moved"), (2.8, "")], [1.2, 2.8]),
        ([(0, "started"), (5, "")], []),
    ],
    ids=["groups start later", "at once", "never", "versions keep coming", "no new version"],
)
def test_each_move_is_followed_by_one_pruning(plans, pruned_at):
    clock, pruned = [0], []
    delay = PruningDelay(lambda: clock[0])
    for clock[0], news in plans:
        if delay.is_over("moved" in news, groups_started="started" in news):
            pruned.append(clock[0])
    assert pruned == pruned_at


def test_a_version_goes_once_a_slow_worker_has_loaded_it_and_a_stop_prunes_at_once(tmp_path):
    """The worker and the trainer are scripted."""
    with ScriptedRun(tmp_path, 100_000) as run:
        supervisor, folder = run.start_all(worker=["--load-s=3"], trainer=["--seconds=0.2"]), run.folder
        run.reach_step(3)
        paceline("pause", folder.path)
        wait_until(lambda: len(StoredVersions(folder).wholes) == 1, seconds=30)
        time.sleep(1.5)  # for any pruning that is still due
        (newest,) = StoredVersions(folder).wholes
        shutil.copytree(folder.version(newest), folder.version(1))
        supervisor.terminate()
        assert supervisor.wait() == 0
        assert StoredVersions(folder).wholes == {newest}
