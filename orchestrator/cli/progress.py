"""What `paceline run` shows: a line per step and eval, and on a terminal a live bar beneath them."""

import contextlib
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)

from orchestrator.ledger.journal import Follower
from orchestrator.ledger.lines import EvalLine, StepLine
from orchestrator.status import State, Status, recorded_status
from paceline.config.schema import Config
from paceline.runfolder.layout import RunFolder
from paceline.runfolder.versions import newest_version


class Messages:
    """For a single role, whose own log is the output."""

    def refresh(self) -> None:
        pass

    def say(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)


class ProgressView:
    def __init__(self, config: Config, bar: Progress) -> None:
        self._config, self._bar = config, bar
        self._folder = folder = RunFolder(config.run.dir)
        self._steps, self._evals = Follower(folder.metrics, StepLine), Follower(folder.evals, EvalLine)
        self._scores: defaultdict[str, list[EvalLine]] = defaultdict(list)
        self._status = Status()
        for line in self._evals.new_lines():
            self._scores[line.env].append(line)
        done = max((line.step for line in self._steps.new_lines()), default=0)
        self._task = bar.add_task(
            "starting", total=config.run.steps if config.train.envs else None, completed=done
        )
        verb = "Training" if config.train.envs else "Evaluating"
        self.say(f"{verb} {config.model.name} in {folder.path}" + (f", from step {done}" if done else ""))

    def refresh(self) -> None:
        lines: list[StepLine | EvalLine] = [*self._steps.new_lines(), *self._evals.new_lines()]
        for line in sorted(lines, key=lambda line: line.elapsed_s):
            if isinstance(line, StepLine):
                self._bar.update(self._task, completed=line.step)
                self.say(_describe_step(line, self._config.run.steps))
            else:
                self._scores[line.env].append(line)
                self.say(_describe_eval(line))
        status = recorded_status(self._folder)
        waiting = f", waiting for {status.waiting_for}" if status.waiting_for else ""
        if status.state == "stalled" and status != self._status:
            self.say(f"Stalled{waiting}")
        if status.url and status.url != self._status.url:
            self.say(f"Metrics at {status.url}/metrics, logs in {self._folder.logs}")
        self._status = status
        self._bar.update(self._task, description=status.state + waiting)

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not cost the run its save
            if self._bar.live.is_started:
                self._bar.console.print(text, markup=False, highlight=False, soft_wrap=True)
            else:
                print(text, flush=True)

    def conclude(self, ending: State) -> None:
        version = newest_version(self._folder)
        if ending == "stopped":
            self.say(f"Stopped after step {version}. Run the same command to resume.")
        else:
            self.say(f"Done after step {version}." if self._config.train.envs else "Done.")
        for env, lines in self._scores.items():
            ends = lines[:1] + lines[1:][-1:]
            self.say(f"{env}: " + " -> ".join(f"{line.score:.3f} at step {line.version}" for line in ends))
        if version:
            self.say(f"Weights: {self._folder.version(version)}")
            self.say(f"To keep a copy: paceline export {shlex.quote(str(self._folder.path))} OUT_DIR")


@contextlib.contextmanager
def progress_view(config: Config) -> Iterator[ProgressView]:
    columns = [SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)]
    if config.train.envs:
        columns[1:1] = [BarColumn(), MofNCompleteColumn()]
    bar = Progress(*columns, console=Console(), transient=True, refresh_per_second=4)
    with bar if sys.stdout.isatty() else contextlib.nullcontext():
        yield ProgressView(config, bar)


def _describe_step(line: StepLine, steps: int) -> str:
    return (
        f"step {line.step:>{len(str(steps))}}/{steps}  "
        f"reward {_number(line.reward)}  loss {_number(line.loss):>6}  "
        f"groups trained {line.groups.get('trained', 0)}/{sum(line.groups.values())}  {line.elapsed_s:.0f} s"
        + ("  skipped: the gradient was not finite" if line.non_finite else "")
        + _describe_faults(line)
    )


def _describe_eval(line: EvalLine) -> str:
    low, high = line.ci95
    return (
        f"eval {line.env} at step {line.version}: {line.score:.3f} (95%: {low:.3f} to {high:.3f}; "
        f"{line.episodes} episodes, {line.truncated} truncated){_describe_faults(line)}"
    )


def _describe_faults(line: StepLine | EvalLine) -> str:
    first_error = (line.first_error or "dropped").splitlines()[0][:200]
    return f"\n  {line.errors} of {line.episodes} episodes failed: {first_error}" if line.errors else ""


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
