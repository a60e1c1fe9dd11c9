"""The sandbox interface: its contract test, and the docs' example against a stand-in service."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from paceline import FatalError
from paceline.envs.terminal import Terminal
from tests.paceline.envs.terminal.service import documented_provider, serving
from tests.paceline.envs.terminal.tasks import AGENTS, IMAGE, play, write_task
from tests.support.runs import Run, assert_accounted_for

FLAWED = """
class Flawed(Hosted):
    @asynccontextmanager
    async def open(self, spec):
        async with super().open(spec) as sandbox:
            yield FlawedSandbox(self, sandbox.name)


class FlawedSandbox(HostedSandbox):
    async def exec(self, command, user, timeout_s):
        result = await super().exec(command, user, timeout_s)
        return Result(result.output, 124) if result.timed_out else result

    def isolated(self, network):
        return self.service.create(network=network)


class Unisolated(Hosted):
    isolates_grader = False
"""


@pytest.fixture
def service(tmp_path, bubblewrap):
    (tmp_path / "hosted.py").write_text(documented_provider() + FLAWED)
    with serving(tmp_path) as service:
        yield service


def contract(*arguments, **options):
    command = [sys.executable, "-m", "paceline.envs.terminal.contract", f"--image={IMAGE}", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, **options)
    print(ended.stdout, ended.stderr)
    lines = ended.stdout.splitlines()
    failed = [line for line in lines if line.startswith("FAILED")]
    return ended.returncode, sum(line.startswith("ok") for line in lines), failed


@pytest.mark.system
def test_our_sandboxes_keep_the_contract(sandbox):
    assert contract(sandbox) == (0, 10, [])


@pytest.mark.system
def test_the_contract_passes_the_docs_example_and_names_what_a_flawed_one_breaks(tmp_path, service):
    arguments = f"--args={json.dumps({'url': service.url})}"
    assert contract("hosted.py:Hosted", arguments, cwd=tmp_path) == (0, 10, [])
    code, passed, (timeouts, isolation) = contract("hosted.py:Flawed", arguments, cwd=tmp_path)
    assert (code, passed) == (1, 8) and "takes too long" in timeouts and "the grader sees" in isolation
    assert not service.open


@pytest.mark.system
def test_a_run_trains_in_the_docs_example(tmp_path, tiny_model, service):
    write_task(tmp_path / "task", {"tests/test.sh": "cp reply.txt /logs/verifier/reward.txt"})
    run = Run(tmp_path, tiny_model)
    (tmp_path / "config.toml").write_text(f"""
        run = {{ dir = "run", steps = 1 }}
        model = {{ name = "{tiny_model}", max_length = 512 }}
        [train]
        groups_per_step = 1
        group_size = 4
        max_staleness = 0
        sampling.max_tokens = 8
        [train.envs.shell]
        env = "terminal"
        args.path = "task"
        args.agent = "{AGENTS}:write_reply"
        args.sandbox = "hosted.py:Hosted"
        args.sandbox_args = {{ url = "{service.url}" }}""")
    with run:
        run.finish()
        groups = assert_accounted_for(run, steps=1, groups_per_step=1, max_staleness=0)
    assert all(episode["error"] is None for group in groups for episode in group["episodes"])
    assert run.steps()[0]["grad_norm"] > 0
    assert service.created >= 8 and set(service.images) == {IMAGE}


@pytest.mark.system
async def test_an_outage_is_no_reward_even_if_the_agent_swallows_it(tmp_path, service, monkeypatch):
    monkeypatch.setattr("orchestrator.runner.group._RETRY_DELAYS_S", (0.01,))
    service.outage_word = "touch done"
    task, sandbox = write_task(tmp_path / "task"), f"{tmp_path}/hosted.py:Hosted"
    args = {"sandbox_args": {"url": service.url}, "agent": f"{AGENTS}:swallow_errors"}
    (failed,) = await play(task, sandbox, agent_args={"command": "touch done"}, **args)
    assert failed.reward is None and "503" in failed.error and failed.metrics["retries"] == 1
    (scored,) = await play(task, sandbox, agent_args={"command": ": >done; kill -9 $$"}, **args)
    assert (scored.reward, scored.error) == (1, None) and not service.open


@pytest.mark.system
@pytest.mark.parametrize("prefetch_images", [True, False])
async def test_images_are_prepared_before_any_episode_asks(tmp_path, service, prefetch_images):
    for name in "abc":
        write_task(tmp_path / "tasks" / name, {"task.toml": f"environment.docker_image = '{name}'"})
    args = {"sandbox_args": {"url": service.url}, "prefetch_images": prefetch_images}
    env = Terminal(str(tmp_path / "tasks"), sandbox=f"{tmp_path}/hosted.py:Hosted", **args)
    await env.start()
    async with asyncio.timeout(60):
        await asyncio.sleep(0.2)
        while prefetch_images and len(service.images) < 3:
            await asyncio.sleep(0.02)
    await env.close()
    assert sorted(service.images) == (["a", "b", "c"] if prefetch_images else []) and not service.created


def test_a_provider_is_checked_before_anything_starts(tmp_path):
    (tmp_path / "mine.py").write_text(documented_provider() + FLAWED)
    task = str(write_task(tmp_path / "task"))
    with pytest.raises(FatalError, match=r"args\.sandbox_args: .*missing a required argument: 'url'"):
        Terminal(task, sandbox=f"{tmp_path}/mine.py:Hosted")
    with pytest.raises(FatalError, match=r"args\.isolate_grader: .*cannot isolate"):
        Terminal(task, sandbox=f"{tmp_path}/mine.py:Unisolated", sandbox_args={"url": ""})


def test_only_stated_limits_of_local_sandboxes_take_a_runners_room(tmp_path):
    def needs(toml, **args):
        env = Terminal(str(write_task(tmp_path / "task", toml=toml)), **args)
        return env.resources(env.tasks("eval")[0])

    (tmp_path / "remote.py").write_text(documented_provider())
    stated = "cpus = 0.5\nmemory = '4G'"
    assert needs("") == needs("", sandbox="bubblewrap") == {}
    assert needs(stated) == needs(stated, sandbox="bubblewrap") == {"cpus": 0.5, "memory_gib": 4}
    assert needs("cpus = 100000", memory_mb=512) == {"cpus": os.cpu_count(), "memory_gib": 0.5}
    assert needs(stated, sandbox=f"{tmp_path}/remote.py:Hosted", sandbox_args={"url": ""}) == {}
