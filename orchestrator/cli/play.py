"""`paceline play`: one episode in the foreground, printed as it happens."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.arguments import Assignments, Files
from paceline._core.addresses import endpoint_url_problem
from paceline._core.config.schema import EndpointConfig
from paceline._core.config.tree import ConfigError
from paceline._core.task import Split


def play(
    files: Files,
    assignments: Assignments = None,
    task: Annotated[str | None, typer.Option(metavar="ID", help="By default, the env's first.")] = None,
    env: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the config's first.")] = None,
    split: Annotated[Split | None, typer.Option(help="Whose tasks to play.")] = None,
    replies: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON list of replies as text. Loads no model.")
    ] = None,
    on: Annotated[str | None, typer.Option(metavar="RUN_DIR@N", help="Play with a run's weights.")] = None,
    url: Annotated[str | None, typer.Option(help="Play with this OpenAI-compatible endpoint.")] = None,
    api_key_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable that holds the key for --url.")
    ] = None,
) -> None:
    """Play one episode here, and print its turns and its reward. Exits with 1 if it fails."""
    # Here, so that no other command pays for importing the runner.
    from orchestrator.cli.playing.choices import Request, load_choices
    from orchestrator.cli.playing.foreground import play_in_foreground
    from orchestrator.cli.playing.replies import Replies
    from orchestrator.cli.targets import sort_targets
    from orchestrator.cli.weights_of import weights_of

    if sum(each is not None for each in (replies, on, url)) > 1:
        raise ConfigError("--replies, --on and --url each say who answers: give one of them")
    if api_key_env and not url:
        raise ConfigError("--api-key-env goes with --url")
    if url is not None and (problem := endpoint_url_problem(url)):
        raise ConfigError(f"--url: {problem}")
    script = Replies(replies) if replies else None
    endpoint = EndpointConfig(url=url, api_key_env=api_key_env) if url else None
    request = Request(env, split, task, endpoint, ignores_endpoints=bool(replies or on))
    with weights_of(sort_targets((), on)) as (model, defaults):
        parsed, choices = load_choices(files, [*(assignments or ()), *model], request, defaults)
        play_in_foreground(parsed, choices, task, script)
