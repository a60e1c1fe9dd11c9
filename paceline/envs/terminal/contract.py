"""The contract test for sandboxes: `python -m paceline.envs.terminal.contract SANDBOX --image IMAGE`."""

import asyncio
import hashlib
import json
import os
import random
import tempfile
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import typer

from paceline import FatalError, RetryableError
from paceline.envs.terminal.grading import WIPE
from paceline.envs.terminal.sandboxes.lifecycle import SandboxLifecycle
from paceline.envs.terminal.sandboxes.loading import load_provider
from paceline.envs.terminal.sandboxes.provider import SandboxProvider, SandboxSpec
from paceline.envs.terminal.sandboxes.sandbox import Sandbox
from paceline.envs.terminal.tasks.files import files_in

_PATIENCE_S = 120
_HOST_VARIABLE = "CONTRACT_TEST_SECRET"


class Breach(Exception):
    """A sandbox does not do what the contract says."""


def _expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Breach(f"{what}: expected {wanted!r:.200}, but got {found!r:.200}")


async def _output(sandbox: Sandbox, command: str) -> str:
    return (await sandbox.run(command)).output.strip()


async def _await_sleepers(sandbox: Sandbox, seconds: int, count: int) -> None:
    """Waits until so many `sleep SECONDS` run. Processes take a moment to start and to end."""
    command = f"cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' ' | grep -o 'sleep {seconds}[ ]' | wc -l"
    for _ in range(100):
        if (found := await _output(sandbox, command)) == str(count):
            return
        await asyncio.sleep(0.1)
    _expect(f"processes of `sleep {seconds}`", found, str(count))


async def _results(sandbox: Sandbox) -> None:
    """a command gives its output, its errors and its exit code"""
    result = await sandbox.run("echo out; echo err >&2; exit 3")
    _expect("the output", sorted(result.output.split()), ["err", "out"])
    _expect("exit_code and timed_out", (result.exit_code, result.timed_out), (3, False))
    for code in (0, 124, 137):  # the last two are also what `timeout` gives
        result = await sandbox.run(f"exit {code}", _PATIENCE_S)
        _expect(
            f"exit_code and timed_out of `exit {code}`", (result.exit_code, result.timed_out), (code, False)
        )


async def _text(sandbox: Sandbox) -> None:
    """text arrives unchanged, and output of any size or encoding comes back"""
    text = "'a' \"b\" $HOME `c` \\ é\n;"
    _expect("a variable", (await sandbox.run('printf %s "$TEXT"', env={"TEXT": text})).output, text)
    _expect("bytes that are not UTF-8", (await _output(sandbox, "printf 'a\\377b'"))[::2], "ab")
    _expect("the end of a long output", (await _output(sandbox, "seq 200000"))[-6:], "200000")
    # Linux passes no argument of over 128 KiB, and a model's command may be longer.
    _expect("a long command", await _output(sandbox, f"x={'a' * 200_000}; echo ${{#x}}"), "200000")


async def _state(sandbox: Sandbox) -> None:
    """each command has a new bash with no input, and files stay"""
    _expect("the input", await _output(sandbox, "cat; echo kept > /tmp/file; export LEFT=1; cd /tmp"), "")
    _expect("the next command", await _output(sandbox, 'echo "$(</tmp/file) $LEFT$PWD"'), "kept /app")


async def _background(sandbox: Sandbox) -> None:
    """a background process lives on, and does not hold up its command"""
    result = await sandbox.run("sleep $((7000 + 1)) & echo started", _PATIENCE_S / 4)
    _expect("the output and timed_out", (result.output, result.timed_out), ("started\n", False))
    await _await_sleepers(sandbox, 7001, 1)


async def _timeouts(sandbox: Sandbox) -> None:
    """a command that takes too long is killed with its children, and the sandbox lives on"""
    result = await sandbox.run("sleep $((7000 + 2)) & sleep $((7000 + 2)); :", 1)
    _expect("exit_code and timed_out", (result.exit_code, result.timed_out), (None, True))
    await _await_sleepers(sandbox, 7002, 0)


async def _uploads(sandbox: Sandbox) -> None:
    """an upload keeps contents, modes and links"""
    data = random.Random(0).randbytes(1 << 20)
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "data").write_bytes(data)
        (Path(name) / "link").symlink_to("data")
        (Path(name) / "run.sh").write_text("#!/bin/bash\nreadlink link; sha256sum <data")
        await sandbox.put(files_in(Path(name)), "/app/new 'folder'/$deep", scripts="*.sh")
    found = await _output(sandbox, "cd new*/?deep && ./run.sh")
    _expect("the link and the digest", found.split()[:2], ["data", hashlib.sha256(data).hexdigest()])


async def _privacy(sandbox: Sandbox) -> None:
    """the runner's variables and files are out of reach"""
    _expect("the runner's variable", await _output(sandbox, f"echo ${_HOST_VARIABLE}"), "")
    with tempfile.NamedTemporaryFile() as file:
        _expect("the runner's file", await _output(sandbox, f"[ -e '{file.name}' ] && echo seen"), "")


async def _grading(sandbox: Sandbox) -> None:
    """root can empty and write /tests and /logs/verifier"""
    await sandbox.run_as_root(f"{WIPE} && touch /tests/test /logs/verifier/reward")
    await sandbox.run_as_root(WIPE)


async def _isolation(sandbox: Sandbox) -> None:
    """the grader sees the agent's files, and the agent sees nothing of the grader's"""
    await sandbox.run("echo work > /app/work")
    async with sandbox.isolated(False) as grader:
        await grader.run_as_root(f"{WIPE} && echo secret > /tests/secret")
        await grader.run("sleep $((7000 + 3)) >/dev/null 2>&1 &")
        await _await_sleepers(grader, 7003, 1)
        await _await_sleepers(sandbox, 7003, 0)
        await sandbox.run("echo 1 > /logs/verifier/planted")
        _expect("the agent's file", await _output(grader, "cat /app/work"), "work")
        _expect("what the agent planted", await _output(grader, "ls /logs/verifier"), "")
        _expect("the tests, to the agent", await _output(sandbox, "cat /tests/secret 2>/dev/null"), "")
    _expect("the agent's file after grading", await _output(sandbox, "cat /app/work"), "work")


_CLAUSES = (_results, _text, _state, _background, _timeouts, _uploads, _privacy, _grading)


async def check_contract(provider: SandboxProvider, spec: SandboxSpec) -> int:
    """Prints a line for each clause of the contract, and returns how many failed."""
    sandboxes, failures = SandboxLifecycle(provider), 0

    async def separation(first: Sandbox) -> None:
        """two sandboxes at once share no file or process"""
        await first.run("touch /app/own /tmp/own /logs/agent/own; sleep $((7000 + 4)) >/dev/null 2>&1 &")
        await _await_sleepers(first, 7004, 1)
        async with sandboxes.open(spec, {}) as second:
            _expect("the other's files", await _output(second, "ls /app/own /tmp/own /logs/*/own 2>&-"), "")
            await _await_sleepers(second, 7004, 0)

    clauses: list[Callable[[Sandbox], Awaitable[None]]] = [*_CLAUSES, separation]
    if provider.isolates_grader:
        clauses.append(_isolation)
    provider.check(spec)
    await sandboxes.start()
    try:
        async with sandboxes.open(spec, {}) as sandbox:
            await sandbox.run_as_root("mkdir -p /app && chmod 777 /app")
            for clause in clauses:
                try:
                    async with asyncio.timeout(_PATIENCE_S):
                        await clause(sandbox)
                    print(f"ok      {clause.__doc__}")
                except Exception as error:
                    print(f"FAILED  {clause.__doc__}\n        {type(error).__name__}: {error}")
                    failures += 1
    finally:
        await sandboxes.close()
    return failures


def main(
    sandbox: Annotated[str, typer.Argument(help='As in the config: a built-in name, or "file.py:Class".')],
    image: Annotated[
        str, typer.Option(help="An image with bash, coreutils, grep and tar.")
    ] = "debian:12-slim",
    args: Annotated[str, typer.Option(help="The env's sandbox_args, as a JSON object.")] = "{}",
) -> None:
    """Checks that a kind of sandbox does what the terminal env relies on. Exits with 1 if it does not."""
    try:
        arguments = json.loads(args)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise typer.BadParameter("must be a JSON object", param_hint="--args")
    os.environ[_HOST_VARIABLE] = uuid.uuid4().hex
    with tempfile.TemporaryDirectory() as task:
        spec = SandboxSpec(task_id="contract", context=Path(task, "environment"), image=image, workdir="/app")
        try:
            failures = asyncio.run(check_contract(load_provider(sandbox, arguments, [], Path(task)), spec))
        except (FatalError, RetryableError) as error:
            raise SystemExit(str(error)) from None
    raise SystemExit(1 if failures else 0)


if __name__ == "__main__":
    typer.run(main)
