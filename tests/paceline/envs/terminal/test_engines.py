"""Images and proxies, with real Podman, and with Docker's real client against a scripted daemon."""

import asyncio
import json
import tempfile
import uuid
from pathlib import Path

import pytest
from aiohttp import web

from paceline.envs.terminal import SandboxSpec
from paceline.envs.terminal.sandboxes.container_engine import ContainerEngine, EngineFailed
from paceline.envs.terminal.sandboxes.containers import Containers
from paceline.envs.terminal.sandboxes.images import Images
from tests.paceline.envs.terminal.conftest import need
from tests.paceline.envs.terminal.tasks import IMAGE, play_commands, write_task

pytestmark = pytest.mark.system
PROXY = "http://user:secret@127.0.0.1:9"


class ScriptedDaemon:
    """Docker's API, as far as a client gets before its container would start."""

    def __init__(self):
        self.pulls, self.has_image, self.variables = 0, False, None

    async def answer(self, request):
        if request.path.endswith("/images/create"):
            self.pulls += 1
            await asyncio.sleep(0.5)
            self.has_image = True
        elif "/images/localhost/" in request.path:
            facts = {"Id": "sha256:" + "0" * 64, "Config": {"Env": ["no_proxy=of-the-image"]}}
            return web.json_response(facts if self.has_image else {}, status=200 if self.has_image else 404)
        elif request.path.endswith("/containers/create"):
            self.variables = (await request.json())["Env"]
            return web.json_response({"message": "scripted: no container starts"}, status=500)
        return web.json_response(
            [] if request.path.endswith("/json") else {}, headers={"Api-Version": "1.44"}
        )


@pytest.fixture
async def daemon(tmp_path, monkeypatch):
    need("docker")
    daemon, app = ScriptedDaemon(), web.Application()
    app.router.add_route("*", "/{path:.*}", daemon.answer)
    await (runner := web.AppRunner(app)).setup()
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        await web.UnixSite(runner, f"{folder}/socket").start()
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/socket")
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
        yield daemon
        await runner.cleanup()


async def test_dockers_proxies_reach_a_container_only_if_its_flags_ask(tmp_path, daemon, monkeypatch):
    proxies = dict.fromkeys(("httpProxy", "httpsProxy", "ftpProxy", "allProxy", "noProxy"), PROXY)
    (tmp_path / "config.json").write_text(json.dumps({"proxies": {"default": proxies}}))
    monkeypatch.setenv("http_proxy", PROXY)
    monkeypatch.setenv("FTP_PROXY", "asked-for")
    provider, daemon.has_image = Containers("docker", ["--env", "FTP_PROXY"]), True
    spec = SandboxSpec(task_id="t", context=Path("none"), image="localhost/any")
    await provider.start()
    try:
        await provider.prepare(spec)
        with pytest.raises(EngineFailed, match="scripted"):
            async with provider.open(spec):
                pass
    finally:
        await provider.close()
    with_values = sorted(each for each in daemon.variables if "=" in each)
    assert with_values == ["FTP_PROXY=asked-for", "no_proxy=of-the-image"]


async def test_runners_on_one_machine_pull_an_image_once(daemon):
    spec = SandboxSpec(task_id="t", context=Path("none"), image=f"localhost/{uuid.uuid4().hex}")
    images = await asyncio.gather(*(Images(ContainerEngine("docker")).make(spec) for _ in range(3)))
    assert daemon.pulls == 1 and len({image.id for image in images}) == 1


async def test_runners_on_one_machine_build_an_image_once(tmp_path, base_image):
    (dockerfile := tmp_path / "Dockerfile").write_text(
        f"FROM {IMAGE}\nRUN cat /proc/sys/kernel/random/uuid >/id"
    )
    spec = SandboxSpec(task_id="t", context=tmp_path, dockerfile=dockerfile)
    first, second = await asyncio.gather(*(Images(ContainerEngine("podman")).make(spec) for _ in range(2)))
    assert first.id == second.id  # a second RUN would have written another file


async def test_podmans_proxies_do_not_reach_a_container(tmp_path, base_image, monkeypatch):
    (tmp_path / "containers.conf").write_text(f'[containers]\nenv = ["https_proxy={PROXY}", "OTHER=kept"]')
    monkeypatch.setenv("CONTAINERS_CONF", str(tmp_path / "containers.conf"))
    monkeypatch.setenv("HTTP_PROXY", PROXY)
    task = write_task(tmp_path / "task", {"environment/Dockerfile": f"FROM {IMAGE}\nRUN true"})
    _, (result,) = await play_commands(task, "podman", "env; cat /proc/1/environ", isolate_grader=False)
    assert "OTHER=kept" in result.output and "secret" not in result.output
