"""The fleet against real engines. Faults are scripted, as middleware in front of them."""

import asyncio
import contextlib
import socket

import msgspec
import pytest
import torch
from aiohttp import web

from orchestrator.daemon.fleet.fleet import Fleet
from paceline._core.config.schema import Config
from paceline._core.errors import FatalError
from paceline._core.http_session import http_session
from paceline._core.model_description import MANIFEST
from paceline._core.models.checksums import checksum, weights_digest
from paceline._core.models.loading import load_model, weight_tensors
from paceline._core.runfolder.layout import RunFolder
from paceline._core.runfolder.versions import Manifest, Probe, StepResult
from tests.support.models import plain_logprobs, plain_model, save_tiny_model
from tests.support.workers import embedded_worker, eventually


def publish(folder, version, probe_error=0.0):
    path = save_tiny_model(folder.version(version), seed=version)
    tensors = weight_tensors(load_model(path, torch.float32))
    logprobs = plain_logprobs(plain_model(path), [1], [2, 3]) + probe_error
    digest = weights_digest({name: checksum(tensor) for name, tensor in tensors.items()})
    manifest = Manifest(
        version=version, digest=digest, probe=Probe([1, 2, 3], logprobs.tolist(), 0.01), result=StepResult()
    )
    (path / MANIFEST).write_bytes(msgspec.json.encode(manifest))


@contextlib.asynccontextmanager
async def fleet_of(folder, model, *clients, max_length=64, **inference):
    settings = {
        "run": {"dir": str(folder.path)},
        "model": {"name": str(model), "max_length": max_length},
        "inference": {"urls": [client.url for client in clients], "workers": 0} | inference,
    }
    folder.claim(config := msgspec.convert(settings, Config))
    async with http_session() as http:
        fleet = Fleet(config, folder, http, lambda: None)
        task = asyncio.create_task(fleet.run())
        try:
            yield fleet, task
        finally:
            task.cancel()
            await asyncio.wait([task])


async def failure(task):
    with pytest.raises(ExceptionGroup) as raised:
        await task
    error = raised.value.exceptions[0]
    assert isinstance(error, FatalError)
    return str(error)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.daemon.fleet.fleet._LOOK_EVERY_S", 0.05)
    return RunFolder(tmp_path)


async def test_one_worker_stays_on_the_lease_while_the_other_moves_on(folder, tiny_model):
    async with (
        embedded_worker(tiny_model) as (first, _),
        embedded_worker(tiny_model) as (second, _),
        fleet_of(folder, tiny_model, first, second) as (fleet, _),
    ):
        publish(folder, 1)
        publish(folder, 2)
        for newest, lease, held in ((2, 1, [1, 2]), (2, None, [2, 2]), (2, 0, [0, 2])):
            fleet.set_target(newest, lease)
            await eventually(lambda: sorted(fleet.serving.values()) == held)  # noqa: B023
            assert fleet.admission_version == 2


def faulty(answers):
    """Answers the routes and RPC methods in `answers` itself. The test may change them as it goes."""

    @web.middleware
    async def middleware(request, handler):
        name = (await request.json())["method"] if request.path == "/collective_rpc" else request.path
        if name not in answers:
            return await handler(request)
        return web.json_response({"results": [{"error": None, "is_done": True}]}, status=answers[name])

    return middleware


@pytest.mark.parametrize(
    ("always", "ignored", "message"),
    [
        ({}, "paceline_load", "got other weights"),
        ({"paceline_facts": 500}, "reload_weights", "did not change"),
    ],
    ids=["with our extension", "as plain vLLM"],
)
async def test_a_worker_that_acks_an_update_without_applying_it_is_caught(
    folder, tiny_model, always, ignored, message
):
    answers = dict(always)
    async with (
        embedded_worker(tiny_model, middleware=faulty(answers)) as (client, _),
        fleet_of(folder, tiny_model, client) as (fleet, task),
    ):
        publish(folder, 1)
        publish(folder, 2)
        fleet.set_target(1, None)
        await eventually(lambda: fleet.serving)
        answers[ignored] = 200
        fleet.set_target(2, None)
        assert message in await failure(task)
        assert not fleet.serving and await client.is_paused()


async def test_a_failed_load_takes_out_only_that_worker_and_holds_up_no_lease(folder, tiny_model):
    answers = {"paceline_load": 500}
    async with (
        embedded_worker(tiny_model, middleware=faulty(answers)) as (broken, _),
        embedded_worker(tiny_model) as (sound, _),
        fleet_of(folder, tiny_model, broken, sound) as (fleet, _),
    ):
        for newest, lease in ((1, None), (2, None), (2, 1)):
            publish(folder, newest)
            fleet.set_target(newest, lease)
            await eventually(lambda: fleet.serving == {sound.url: lease or newest})  # noqa: B023
        await eventually(lambda: fleet.fault)
        assert await broken.is_paused()
        answers.clear()
        await eventually(lambda: sorted(fleet.serving.values()) == [1, 2])


def holding_back(method):
    """An event, and middleware in which that RPC method waits for it."""
    may_go_on = asyncio.Event()

    @web.middleware
    async def middleware(request, handler):
        if method in await request.read():
            await may_go_on.wait()
        return await handler(request)

    return may_go_on, middleware


async def test_a_version_is_in_use_while_a_slow_worker_reads_it(folder, tiny_model):
    may_go_on, slow = holding_back(b"paceline_stage")
    async with (
        embedded_worker(tiny_model, middleware=slow) as (client, _),
        fleet_of(folder, tiny_model, client) as (fleet, _),
    ):
        fleet.set_target(0, None)
        await eventually(lambda: fleet.serving)
        for version in (1, 2):
            publish(folder, version)
            fleet.set_target(version, None)
            await eventually(lambda: fleet.versions_in_use)
        assert (fleet.versions_in_use, fleet.serving) == (
            {1},
            {client.url: 0},
        ) and not await client.is_paused()
        may_go_on.set()
        await eventually(lambda: fleet.serving == {client.url: 2} and not fleet.versions_in_use)


async def test_workers_follow_dns_and_one_under_two_names_counts_once(folder, tiny_model, monkeypatch):
    addresses, real = [], socket.getaddrinfo

    def scripted_dns(host, *rest, **options):
        if host != "workers.test":
            return real(host, *rest, **options)
        if not addresses:
            raise socket.gaierror("no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (each, 0)) for each in addresses]

    monkeypatch.setattr(socket, "getaddrinfo", scripted_dns)
    monkeypatch.setattr("orchestrator.daemon.fleet.discovery._RESOLVE_EVERY_S", 0.05)
    async with embedded_worker(tiny_model) as (client, _):
        service, alias = (client.url.replace("127.0.0.1", name) for name in ("workers.test", "localhost"))
        async with fleet_of(folder, tiny_model, dns=[service]) as (fleet, _):
            publish(folder, 1)
            fleet.set_target(1, None)
            await eventually(lambda: "no such name" in (fleet.fault or ""))
            addresses[:] = ["127.0.0.1"]
            await eventually(lambda: fleet.serving == {client.url: 1})
            addresses[:] = ["127.0.0.1", "localhost"]
            await eventually(lambda: "already in use" in (fleet.fault or ""))
            addresses[:] = ["localhost"]
            await eventually(lambda: fleet.serving == {alias: 1})


@pytest.mark.parametrize(
    ("answers", "weights", "remedy"),
    [
        ({"/weight_info": 404}, "files", "VLLM_SERVER_DEV_MODE=1"),
        ({"/inference/v1/generate": 403}, "files", "--enable-scale-out"),
        ({"/v1/models": 401}, "files", "VLLM_API_KEY"),
        ({"paceline_facts": 500}, "broadcast", "--worker-extension-cls inference.vllm.extension.Extension"),
    ],
)
async def test_a_missing_route_is_refused_with_its_flag(folder, tiny_model, answers, weights, remedy):
    async with (
        embedded_worker(tiny_model, middleware=faulty(answers)) as (client, engine),
        fleet_of(folder, tiny_model, client, weights=weights) as (fleet, task),
    ):
        fleet.set_target(0, None)
        assert remedy in await failure(task)
        assert engine.label == "default"


async def test_a_worker_that_computes_other_logprobs_is_caught(folder, tiny_model):
    async with (
        embedded_worker(tiny_model) as (client, _),
        fleet_of(folder, tiny_model, client) as (fleet, task),
    ):
        publish(folder, 1, probe_error=0.1)
        fleet.set_target(1, None)
        assert "its logprobs are 0.1 from" in await failure(task)


async def test_a_worker_left_in_the_middle_of_an_update_is_loaded_afresh(folder, tiny_model, tmp_path):
    async with embedded_worker(tiny_model) as (client, _), fleet_of(folder, tiny_model, client) as (fleet, _):
        base = await client.checksums()
        await client.pause("keep")
        await client.load_weights(save_tiny_model(tmp_path / "other", seed=5))
        fleet.set_target(0, None)
        await eventually(lambda: fleet.serving)
        assert await client.checksums() == base and not await client.is_paused()


@pytest.mark.parametrize(
    ("label", "name", "max_length", "message"),
    [
        ("0123abcd-4", None, 64, "belongs to another run"),
        ("default", "org/other", 64, "model.name is org/other"),
        ("default", None, 4096, "--max-model-len 4096"),
    ],
)
async def test_an_unsuitable_worker_is_refused_untouched(
    folder, tiny_model, label, name, max_length, message
):
    async with (
        embedded_worker(tiny_model) as (client, _),
        fleet_of(folder, name or tiny_model, client, max_length=max_length) as (fleet, task),
    ):
        await client.set_label(label)
        fleet.set_target(0, None)
        assert message in await failure(task)
        assert await client.label() == label


async def test_a_worker_that_fails_every_request_is_taken_out(folder, tiny_model):
    answers = {}
    async with (
        embedded_worker(tiny_model, middleware=faulty(answers)) as (client, _),
        fleet_of(folder, tiny_model, client) as (fleet, task),
    ):
        fleet.set_target(0, None)
        await eventually(lambda: fleet.serving)
        answers["/inference/v1/generate"] = 500
        fleet.mark_suspect(client.url)
        assert "HTTP 500" in await failure(task)


async def test_a_bad_worker_does_not_end_a_run_whose_own_are_still_starting(folder, tiny_model):
    async with (
        embedded_worker(tiny_model, middleware=faulty({"paceline_load": 500})) as (client, _),
        fleet_of(folder, tiny_model, client, workers=1) as (fleet, task),
    ):
        publish(folder, 1)
        fleet.set_target(1, None)
        await eventually(lambda: fleet._given_up)
        await asyncio.sleep(0.1)
        assert not task.done()


@pytest.mark.parametrize("probe_error", [0.0, 0.1], ids=["sound", "unsound"])
async def test_groups_start_in_a_workers_pause_but_it_serves_only_after_its_checks(
    folder, tiny_model, probe_error
):
    may_go_on, slow = holding_back(b"paceline_load")
    async with (
        embedded_worker(tiny_model, middleware=slow) as (client, _),
        fleet_of(folder, tiny_model, client) as (fleet, _),
    ):
        fleet.set_target(0, None)
        await eventually(lambda: fleet.serving)
        publish(folder, 1, probe_error)
        fleet.set_target(1, None)
        await eventually(lambda: fleet.arriving)
        assert await client.is_paused() and fleet.checked_version == 0
        assert (fleet.admission_version, fleet.arriving, fleet.serving) == (
            1,
            {client.url: 1},
            {client.url: 0},
        )
        may_go_on.set()
        await eventually(lambda: not fleet.arriving)
        assert fleet.serving == ({} if probe_error else {client.url: 1})
        assert fleet.admission_version == (None if probe_error else 1)
