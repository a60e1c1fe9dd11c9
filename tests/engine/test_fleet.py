"""The fleet against real engines. Faults are scripted, as middleware in front of them."""

import asyncio
import contextlib

import msgspec
import pytest
import torch
from aiohttp import web

from inference.client import http_session
from orchestrator.daemon.fleet import Fleet
from paceline.config.schema import Config
from paceline.models.loading import checksum, load_model, weight_tensors
from paceline.role import Fatal
from paceline.runfolder.layout import RunFolder
from paceline.runfolder.versions import MANIFEST, Manifest, Probe, StepResult, weights_digest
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
async def fleet_of(folder, model, *clients, max_length=64):
    settings = {
        "run": {"dir": str(folder.path)},
        "model": {"name": str(model), "max_length": max_length},
        "inference": {"urls": [client.url for client in clients]},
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
    assert isinstance(error, Fatal)
    return str(error)


@pytest.fixture
def folder(tmp_path):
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
            fleet.aim(newest, lease)
            await eventually(lambda: sorted(fleet.serving.values()) == held)  # noqa: B023
            assert fleet.admission_version == 2


async def test_a_worker_that_acks_an_update_without_applying_it_is_caught(folder, tiny_model):
    @web.middleware
    async def ignore_loads(request, handler):
        return web.json_response({}) if request.path == "/collective_rpc" else await handler(request)

    async with (
        embedded_worker(tiny_model, middleware=ignore_loads) as (client, _),
        fleet_of(folder, tiny_model, client) as (fleet, task),
    ):
        publish(folder, 1)
        fleet.aim(1, None)
        assert "holds other weights" in await failure(task)
        assert not fleet.serving and await client.is_paused()


async def test_a_worker_that_computes_other_logprobs_is_caught(folder, tiny_model):
    async with (
        embedded_worker(tiny_model) as (client, _),
        fleet_of(folder, tiny_model, client) as (fleet, task),
    ):
        publish(folder, 1, probe_error=0.1)
        fleet.aim(1, None)
        assert "its logprobs are 0.1 from" in await failure(task)


async def test_a_worker_left_in_the_middle_of_an_update_is_loaded_afresh(folder, tiny_model, tmp_path):
    async with embedded_worker(tiny_model) as (client, _), fleet_of(folder, tiny_model, client) as (fleet, _):
        base = await client.checksums()
        await client.pause("keep")
        await client.load_weights(save_tiny_model(tmp_path / "other", seed=5))
        fleet.aim(0, None)
        await eventually(lambda: fleet.serving)
        assert await client.checksums() == base and not await client.is_paused()


@pytest.mark.parametrize(
    ("label", "name", "max_length", "message"),
    [
        ("0123abcd-4", None, 64, "belongs to another run"),
        ("default", "org/other", 64, "model.name is org/other"),
        ("default", None, 4096, "has a context of 2048 tokens"),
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
        fleet.aim(0, None)
        assert message in await failure(task)
        assert await client.label() == label
