"""The top of the page: the run's state, its curves, and what the filters can choose from."""

from typing import Any

from orchestrator.results.ledger.ledger import SET_ASIDE
from orchestrator.results.status import current_status
from orchestrator.viewer.curves import eval_curves, metric_curves, reward_curves, spans_of
from orchestrator.viewer.failures import counted_failures
from orchestrator.viewer.figures import figure_names
from orchestrator.viewer.watcher import Snapshot
from paceline._core.runfolder.layout import RunFolder


def overview(folder: RunFolder, snapshot: Snapshot, known_revision: str | None) -> dict[str, Any]:
    """The page's header and curves. Only the run's state, if the page already has this revision."""
    status = current_status(folder)
    state = {
        "id": snapshot.run_id,
        "model": snapshot.model,
        "state": status.state,
        "waiting_for": status.waiting_for,
        "error": status.error,
        "problem": snapshot.problem,
        "revision": snapshot.revision,
    }
    if known_revision == snapshot.revision:
        return state
    rows, steps = snapshot.rows.values(), snapshot.steps
    counted = [row for row in rows if row.group.reason not in SET_ASIDE]
    summaries = [row.group.summary for row in counted if row.group.summary]
    spans = spans_of(steps)
    times = [line.elapsed_s for line in steps[-1:]] + [line.elapsed_s for line in snapshot.evals[-1:]]
    origin = next((event.step for event in snapshot.events if event.kind == "branch"), 0)
    return state | {
        "origin": origin,
        "step": steps[-1].step if steps else origin,
        "elapsed_s": max(times, default=None),
        "bottleneck": steps[-1].bottleneck if steps else None,
        "episodes": sum(each.episodes for each in summaries),
        "failed": sum(each.rewards.count(None) for each in summaries),
        "failures": counted_failures(counted),
        "envs": sorted({row.env for row in rows}),
        "fates": sorted({row.group.reason or row.group.status for row in rows}),
        "events": snapshot.events,
        "rewards": reward_curves(spans, rows),
        "evals": eval_curves(snapshot.evals),
        "unscored": [f"{line.env} at step {line.version}" for line in snapshot.evals if line.score is None],
        "metrics": metric_curves(spans),
        "figures": figure_names(snapshot),
    }
