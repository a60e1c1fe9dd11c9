"""The commands. Exit codes: 0 when done or stopped, 1 when a run fails, 2 for bad input."""

import gc
import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import control, evaluating
from orchestrator.cli.arguments import AsJson, Assignments, Files, FilesOrFolder, On, RunDir
from orchestrator.cli.compare import compare_evals
from orchestrator.cli.config_checks import checked_config
from orchestrator.cli.control import existing_run
from orchestrator.cli.export import export_weights
from orchestrator.cli.live_settings import change_setting
from orchestrator.cli.plan import print_plan
from orchestrator.cli.play import play
from orchestrator.cli.rollouts import rollouts
from orchestrator.cli.run import run_all, run_one
from orchestrator.cli.serve import serve_model
from orchestrator.cli.status import print_status
from orchestrator.cli.training import prepare_training
from orchestrator.cli.view import view
from orchestrator.cluster.slurm.script import batch_script
from orchestrator.cluster.slurm.submitting import require_slurm, submit
from orchestrator.results.kept import read_reference, split_reference
from paceline._core.config.loading import NO_MODEL
from paceline._core.config.resolved import to_toml
from paceline._core.config.tree import ConfigError
from paceline._core.errors import FatalError

app = typer.Typer(
    help="Asynchronous reinforcement learning for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_ONE_ROLE = "One role, for a cluster's own supervisor"


@app.command()
def run(
    files: FilesOrFolder = None,
    assignments: Assignments = None,
    parent: Annotated[
        str | None,
        typer.Option("--from", metavar="RUN_DIR@N", help="Branch from this step, or @best, into run.dir."),
    ] = None,
) -> None:
    """Start every process and train. On an existing run folder, resume."""
    config, lines = prepare_training(files or (), assignments or (), parent)
    for line in lines:
        print(line, flush=True)
    run_all(config)
    gc.freeze()  # spares a slow collection at exit; no user's code has run in this process


@app.command("eval")
def evaluate(files: FilesOrFolder = None, assignments: Assignments = None, on: On = None) -> None:
    """Run the evals only: on the weights that --on names, or the run folder's newest, or the model."""
    evaluating.evaluate(files or (), assignments or (), on)


app.command()(play)


app.command("compare")(compare_evals)


@app.command()
def serve(files: FilesOrFolder = None, assignments: Assignments = None, on: On = None) -> None:
    """Serve a model, an export or a run's step as an OpenAI-compatible endpoint."""
    serve_model(files or (), assignments or (), on)


@app.command()
def check(files: Files, assignments: Assignments = None) -> None:
    """Validate a config, and print it resolved."""
    config = checked_config(
        files, assignments, fetch_model=False, needs_model=False, for_slurm=True, tries_tasks=True
    )
    _print_file(to_toml(config))
    if config.model.name == NO_MODEL:
        print("note: this suite names no model, so `paceline eval` needs model.name", file=sys.stderr)
    if not config.envs():
        print("note: this config has no envs, so only `paceline serve` can use it", file=sys.stderr)


@app.command()
def plan(
    files: Files,
    assignments: Assignments = None,
    gpu: Annotated[str, typer.Option(help="The kind of GPU, or CPU.")] = "H100",
    episode_tokens: Annotated[
        int | None, typer.Option(min=1, help="A usual episode's length. By default, a third of the longest.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a run fits, from the model's config.json alone. Exits with 1 if it does not."""
    raise typer.Exit(print_plan(files, assignments or (), gpu, episode_tokens, as_json))


@app.command()
def slurm(
    files: Files,
    assignments: Assignments = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the batch script instead.")] = False,
) -> None:
    """Submit the run as a Slurm job, which is requeued and resumes until the run is done."""
    if not dry_run:
        require_slurm()
    with_table = ["slurm={}", *(assignments or ())]
    config = checked_config(files, with_table, purpose="train", fetch_model=not dry_run, for_slurm=True)
    if dry_run:
        _print_file(batch_script(config).rstrip() + "\n")
    else:
        print(submit(config))


@app.command()
def status(run_dir: RunDir, as_json: AsJson = False) -> None:
    """Show a run's state, kept steps and processes."""
    print_status(existing_run(run_dir), as_json)


@app.command()
def pause(run_dir: RunDir) -> None:
    """Hold a live run after the steps that are under way. It stays paused across restarts."""
    print(control.pause(existing_run(run_dir)))


@app.command()
def resume(run_dir: RunDir) -> None:
    """Let a paused run go on."""
    print(control.resume(existing_run(run_dir)))


@app.command()
def checkpoint(run_dir: RunDir) -> None:
    """Save the last finished step of a live run."""
    print(control.checkpoint(existing_run(run_dir)))


@app.command()
def stop(run_dir: RunDir) -> None:
    """Save a live run and end all its processes."""
    print(control.stop(existing_run(run_dir)))


@app.command("set")
def set_live(run_dir: RunDir, assignment: Annotated[str, typer.Argument(metavar="KEY=VALUE")]) -> None:
    """Change a live run's learning rate, env weights, concurrency, eval interval or workers."""
    change_setting(existing_run(run_dir), assignment)


app.command()(rollouts)


app.command()(view)


@app.command()
def export(
    weights: Annotated[
        str, typer.Argument(metavar="RUN_DIR[@N]", help="A run's newest weights, step N's, or @best.")
    ],
    out_dir: Annotated[Path, typer.Argument(metavar="OUT_DIR")],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write the LoRA adapter, for peft, in place of the weights.")
    ] = False,
) -> None:
    """Write a step's weights as a Hugging Face folder."""
    folder, step = read_reference(weights)
    is_newest = split_reference(weights)[1] is None  # of a live run, it may be a later one by now
    version = export_weights(folder, out_dir, adapter, step=None if is_newest else step)
    print(f"Exported version {version} to {out_dir}")


@app.command(rich_help_panel=_ONE_ROLE)
def orchestrator(files: Files, assignments: Assignments = None) -> None:
    """Run the orchestrator and its runners."""
    run_one(checked_config(files, assignments), "orchestrator")


@app.command(rich_help_panel=_ONE_ROLE)
def trainer(
    files: Files,
    assignments: Assignments = None,
    node: Annotated[int, typer.Option(min=0, help="Which of trainer.nodes this is.")] = 0,
) -> None:
    """Run the trainer's ranks on this machine."""
    config = checked_config(files, assignments, purpose="train", load_envs=False, starts=["trainer"])
    if node >= config.trainer.nodes:
        raise ConfigError(f"--node {node}: nodes count from 0, and trainer.nodes is {config.trainer.nodes}")
    run_one(config, "trainer", node)


@app.command(rich_help_panel=_ONE_ROLE)
def worker(
    files: Files,
    assignments: Assignments = None,
    index: Annotated[
        int, typer.Option(min=0, help="Its number on this machine: picks its port and GPU.")
    ] = 0,
) -> None:
    """Run one inference worker."""
    run_one(checked_config(files, assignments, load_envs=False, starts=["worker"]), "worker", index)


@app.command(rich_help_panel=_ONE_ROLE)
def runner(
    files: Files,
    assignments: Assignments = None,
    url: Annotated[
        str | None, typer.Option(help="The orchestrator's, on a machine that lacks the run folder.")
    ] = None,
    index: Annotated[
        int, typer.Option(min=0, help="Its number on this machine: picks its gateway's port.")
    ] = 0,
) -> None:
    """Join a run from this machine, and play its episodes here."""
    from orchestrator.cli.runner import join_run  # here, so that no other command pays for an HTTP client

    join_run(checked_config(files, assignments, starts=["runner"]), url, index)


def _print_file(text: str) -> None:
    """In UTF-8 whatever the locale, since it is meant to be saved."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # names and errors may hold what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="paceline")
    except ConfigError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # as in `paceline rollouts | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (FatalError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
