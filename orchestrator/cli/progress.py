"""What `paceline run` shows: a line per step and eval, and on a terminal a live bar beneath them."""

import contextlib
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator

from rich import progress
from rich.console import Console, RenderableType
from rich.text import Text

from orchestrator.cli.columns import warning
from orchestrator.cli.eval_summary import summarize
from orchestrator.cli.figures import failure_lines
from orchestrator.cli.progress_lines import (
    describe_eval,
    describe_losses,
    describe_score,
    describe_step,
    describe_too_long,
)
from orchestrator.results.evals.report import warnings_about
from orchestrator.results.evals.reuse import Notice, notices_file
from orchestrator.results.kept import best_step, steps_on_disk
from orchestrator.results.ledger.journal import JournalReader
from orchestrator.results.ledger.lines import EvalLine, StepLine
from orchestrator.results.ledger.reading import all_groups
from orchestrator.results.status import State, Status, recorded_status
from orchestrator.results.timing import timing_line
from paceline._core.config.schema import Config
from paceline._core.config.tree import ConfigError
from paceline._core.errors import FatalError
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.parent import base_step, evaluated_in
from paceline._core.runfolder.versions import newest_version, newest_whole_folder

_IDLE_STEPS_TO_WARN = 5


class StderrView:
    """The supervisor's output for a single role: its own messages only, beside the role's log."""

    def refresh(self) -> None:
        pass

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the output may be on a full disk
            print(text, file=sys.stderr, flush=True)


class _Bar(progress.Progress):
    footer = ""

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        if self.footer:
            yield Text(self.footer, style="dim")


class ProgressView:
    """The supervisor's output for a whole run, read from the run folder as it grows."""

    def __init__(self, config: Config, bar: _Bar) -> None:
        self._config, self._bar = config, bar
        self._folder = folder = RunFolder(config.run.dir)
        self._steps = JournalReader(folder.metrics, StepLine)
        self._evals = JournalReader(folder.evals, EvalLine)
        self._scores: defaultdict[str, list[EvalLine]] = defaultdict(list)
        self._notices = JournalReader(notices_file(folder), Notice)
        self._status = Status()
        self._pace = ""
        for line in self._evals.new_lines():
            self._scores[line.env].append(line)
        earlier = self._steps.new_lines()
        done = max((line.step for line in earlier), default=0)
        self._has_learnt = any(line.changed_weights for line in earlier)
        self._idle_steps = 0
        self._branching_envs: set[str] = set()
        total = config.run.steps if config.train.envs else None
        self._task = bar.add_task("starting", total=total, completed=done)
        self._has_steps_to_take = newest_version(folder) < config.run.steps
        verb = "Training" if config.train.envs else "Evaluating"
        if self._has_steps_to_take or not config.train.envs:
            weights = evaluated_in(folder) or config.model.name
            self.say(f"{verb} {weights} in {folder.path}" + (f", from step {done}" if done else ""))

    def refresh(self) -> None:
        for notice in self._notices.new_lines():
            self.say(notice.text)
        lines: list[StepLine | EvalLine] = [*self._steps.new_lines(), *self._evals.new_lines()]
        for line in sorted(lines, key=lambda line: line.elapsed_s):
            if isinstance(line, StepLine):
                self._bar.update(self._task, completed=line.step)
                self.say(describe_step(line, self._config.run.steps))
                self._show_pace(line)
                self._warn_if_nothing_trains(line)
                self._warn_of_branches(line)
            else:
                self._scores[line.env].append(line)
                self.say(describe_eval(line, base_step(self._folder)))
        status = recorded_status(self._folder)
        waiting = f", waiting for {status.waiting_for}" if status.waiting_for else ""
        if status.state == "stalled" and status.waiting_for != self._status.waiting_for:
            self.say(f"Stalled{waiting}")
        for url in status.worker_faults.keys() - self._status.worker_faults.keys():
            self.say(f"A worker is out of service: {status.worker_faults[url]}")
        if status.url and status.url != self._status.url:
            self.say(f"Metrics at {status.url}/metrics, logs in {self._folder.logs}")
        self._status = status
        self._bar.update(self._task, description=status.state + (waiting or self._pace))

    def _show_pace(self, line: StepLine) -> None:
        """Shows a step's timing: beneath the bar on a terminal, and else as a line of its own."""
        bottleneck = (line.bottleneck or "").replace("_", " ")
        self._pace = f", bottleneck: {bottleneck}" if bottleneck else ""
        if not (line.timing and self._config.train.samples):  # a demonstration takes no time to play
            return
        if self._bar.live.is_started:
            self._pace += "; a mean episode:"
            self._bar.footer = f"  {timing_line(line.timing)}"
        else:
            self.say(f"  a mean episode: {timing_line(line.timing)}{self._pace}")

    def _warn_of_branches(self, line: StepLine) -> None:
        for env in line.branch_reasons.keys() - self._branching_envs:
            self._branching_envs.add(env)
            text = (
                f"the history is rewritten at every turn: {line.branch_reasons[env]}. "
                "So each turn is trained as a sample of its own, which costs more."
            )
            self.say("\n".join(warning(env, text)))

    def _warn_if_nothing_trains(self, line: StepLine) -> None:
        self._has_learnt |= line.changed_weights
        self._idle_steps = 0 if line.changed_weights else self._idle_steps + 1
        if self._idle_steps == _IDLE_STEPS_TO_WARN:
            self.say(
                f"Warning: the last {self._idle_steps} steps trained nothing. A group teaches only if its "
                "rewards differ: see `paceline rollouts`, and check that prompts fit in model.max_length."
            )

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not cost the run its save
            if self._bar.live.is_started:
                self._bar.console.print(text, markup=False, highlight=False, soft_wrap=True)
            else:
                print(text, flush=True)

    def show_ending(self, ending: State) -> None:
        version = newest_version(self._folder)
        if ending == "stopped":
            after = f" after step {version}" if self._config.train.envs else ""
            self.say(f"Stopped{after}. Run the same command to resume.")
        elif self._config.train.envs and not self._has_steps_to_take:
            self.say(f"Done after step {version}. This command trained nothing: the weights are from before.")
        else:
            self.say(f"Done after step {version}." if self._config.train.envs else "Done.")
        if self._config.train.envs:
            self._show_losses()
            self._show_curves()
        elif ending == "done":
            self.say(f"\n{summarize(self._config)}")
        if version and not self._has_learnt:
            self.say("No step changed the weights.")
        if version:
            if newest_whole_folder(self._folder) == self._folder.version(version):
                self.say(f"Weights: {self._folder.version(version)}")
            self.say(f"To keep a copy: paceline export {shlex.quote(str(self._folder.path))} OUT_DIR")
            self._show_best()

    def _show_best(self) -> None:
        if not (criterion := self._config.trainer.keep.best):
            return
        try:
            step = best_step(self._folder)
        except ConfigError:  # no eval has given a score, or the run has warned of a missing part
            return
        if step == 0:
            self.say(f"By {criterion}, no step is better than the model before training.")
        elif step in steps_on_disk(self._folder):
            best = shlex.quote(f"{self._folder.path}@best")
            self.say(f"The best by {criterion} is step {step}: paceline export {best} OUT_DIR")

    def _show_losses(self) -> None:
        """For SFT and distillation, which may have no reward to show."""
        if not any(env.objective == "sft" or env.teacher for env in self._config.train.envs.values()):
            return
        steps = JournalReader(self._folder.metrics, StepLine).new_lines()
        for text in describe_losses(steps):
            self.say(text)
        if any("too_long" in line.groups for line in steps):
            with contextlib.suppress(FatalError):  # the run has ended well, whatever the ledger says now
                too_long = [group for group in all_groups(self._folder) if group.reason == "too_long"]
                self.say(describe_too_long(too_long, self._config.model.max_length))

    def _show_curves(self) -> None:
        for env, lines in self._scores.items():
            ends = [lines[0], lines[-1]] if len(lines) > 1 else lines
            self.say(f"{env}: " + " -> ".join(map(describe_score, ends)))
            if timing := lines[-1].timing:
                self.say(f"  {timing_line(timing)}")
            for text in warnings_about(lines[-1]):
                self.say("\n".join(warning(env, text)))
            for text in failure_lines(lines[-1].failures):
                self.say(text)


@contextlib.contextmanager
def progress_view(config: Config) -> Iterator[ProgressView]:
    steps = [progress.BarColumn(), progress.MofNCompleteColumn()] if config.train.envs else []
    description = progress.TextColumn("{task.description}", markup=False)
    columns = [progress.SpinnerColumn(), *steps, progress.TimeElapsedColumn(), description]
    bar = _Bar(*columns, console=Console(), transient=True, refresh_per_second=4)
    with bar if sys.stdout.isatty() else contextlib.nullcontext():
        yield ProgressView(config, bar)
