"""Old versions are deleted only after a new version's groups have started, or a second has passed."""

import pytest

from orchestrator.daemon.pruning import PruningDelay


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
