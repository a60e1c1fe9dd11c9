"""The lines that `paceline run` prints for a step, for an eval and at its end."""

from collections import defaultdict
from collections.abc import Iterator

from orchestrator.cli.columns import figure, in_one_line
from orchestrator.cli.figures import failure_lines, first_line
from orchestrator.results.ledger.group import Group
from orchestrator.results.ledger.lines import EvalLine, StepLine
from orchestrator.results.ledger.tallies import merged_failures
from paceline._core.records import Failure

_MOST_TASKS_NAMED = 10


def describe_step(line: StepLine, steps: int) -> str:
    losses = _losses(line)
    parts = [f"step {line.step:>{len(str(steps))}}/{steps}"]
    if line.reward is not None or not losses:
        parts += [f"reward {_number(line.reward)}", f"loss {_number(line.loss):>6}"]
    parts += [f"{name} {figure(value)}" for name, value in losses.items()]
    parts += [f"entropy {figure(line.entropy)}", f"grad norm {figure(line.grad_norm)}"]
    parts.append(f"groups trained {line.groups.get('trained', 0)}/{sum(line.groups.values())}")
    parts.append(f"{line.elapsed_s:.0f} s")
    parts += [f"{reason} {count}" for reason, count in line.groups.items() if reason != "trained"]
    if line.truncated:
        parts.append(f"truncated episodes {line.truncated}")
    failures = merged_failures(failure for env in line.envs.values() for failure in env.failures)
    return "  ".join(parts) + _describe_faults(line, failures)


def describe_score(line: EvalLine) -> str:
    failures = f" ({line.errors} of {line.episodes} episodes failed)" if line.errors else ""
    return f"{line.score_text} at step {line.version}{failures}"


def describe_eval(line: EvalLine, base_step: int = 0) -> str:
    interval = "95%: {:.3f} to {:.3f}; ".format(*line.ci95) if line.ci95 else ""
    malformed = f", {line.malformed_tool_calls} malformed calls" if line.malformed_tool_calls else ""
    return (
        f"eval {line.env} at step {base_step + line.version}: {line.score_text} ({interval}"
        f"{line.episodes} episodes, {line.truncated} truncated{malformed})"
    ) + _describe_faults(line, line.failures)


def describe_losses(steps: list[StepLine]) -> Iterator[str]:
    """The first and the last value of each loss that SFT or a teacher has given."""
    curves = defaultdict(list)
    for line in steps:
        for name, value in _losses(line).items():
            curves[name].append(f"{figure(value)} at step {line.step}")
    for name, points in curves.items():
        yield f"{name}: " + " -> ".join([points[0], points[-1]] if len(points) > 1 else points)


def describe_too_long(groups: list[Group], max_length: int) -> str:
    """A conversation counts once, however many epochs came across it."""
    tasks = list(dict.fromkeys((group.env, group.task_id) for group in groups))
    names = [f"{task} of {env}" for env, task in tasks[:_MOST_TASKS_NAMED]]
    if len(tasks) > len(names):
        names.append(f"and {len(tasks) - len(names)} more, which `paceline rollouts` lists")
    return in_one_line(
        f"Conversations left out as too_long for model.max_length = {max_length}: "
        f"{len(tasks)} ({', '.join(names)})"
    )


def _losses(line: StepLine) -> dict[str, float]:
    losses = {"sft loss": line.sft_loss, "teacher KL": line.teacher_kl}
    for env, loss in line.held_out_loss.items():
        losses["held-out loss" + (f" of {env}" if len(line.held_out_loss) > 1 else "")] = loss
    return {name: value for name, value in losses.items() if value is not None}


def _describe_faults(line: StepLine | EvalLine, failures: list[Failure]) -> str:
    if not line.errors:
        return ""
    lead = f"\n  {line.errors} of {line.episodes} episodes failed:"
    if not failures:  # no runner finished them
        return f"{lead} {first_line(line.first_error or 'dropped')}"
    return "\n  ".join([lead, *failure_lines(failures)])


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if abs(value) < 1e9 else f"{value:.3e}"
