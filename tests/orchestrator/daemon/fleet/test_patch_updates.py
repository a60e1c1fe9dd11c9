"""Updates by patches, from a real learner to real engines. The faults are planted in files and engines."""

import asyncio
import errno
import shutil
import tempfile

import pytest
import torch
from aiohttp import ClientSession, web

from inference.client import WorkerFailed
from inference.engine.weights import LiveWeights
from inference.sender import Sender
from inference.transfer import patching
from inference.transfer.receiver import Receiver
from orchestrator.daemon.fleet.chains import OutOfReach
from orchestrator.daemon.fleet.handshake import IncompatibleWorker, handshake
from orchestrator.daemon.fleet.version_checks import WrongWeights
from orchestrator.daemon.fleet.worker import Worker
from paceline._core.model_description import MANIFEST
from paceline._core.models.checkpoint.files import mapped_tensors
from paceline._core.models.loading import weight_tensors
from paceline._core.runfolder.registry import register, registered
from paceline._core.runfolder.versions import StoredVersions, read_manifest
from tests.orchestrator.daemon.fleet.test_fleet import fleet_of
from tests.orchestrator.daemon.fleet.test_version_checks import EXPERTS, TRANSPORTS, step, versions_of
from tests.support.families import save_family
from tests.support.models import save_tiny_model
from tests.support.requests import ask
from tests.support.samples import random_samples
from tests.support.updates import Updater, updating
from tests.support.workers import embedded_worker, eventually, serving
from tests.trainer.test_wrappers import CHECKPOINTS

LR = 1e-4
"""About a tenth of a tiny model's bfloat16 values change."""


def patched_versions(model, run_dir, **settings):
    return versions_of(model, run_dir, "bfloat16", deltas=True, **settings)


def assert_holds_the_trainers_bits(engine, versions):
    trained = weight_tensors(versions.learner.policy.model)
    for name, live in engine.weights.tensors.items():
        expected = trained[name].full_tensor() if hasattr(trained[name], "full_tensor") else trained[name]
        assert torch.equal(live, expected.bfloat16().to(live.dtype)), name


@pytest.fixture
def whole_loads(monkeypatch):
    """Has one entry for each whole version that the embedded engine has loaded."""
    loads, verify = [], Receiver._verify
    monkeypatch.setattr(Receiver, "_verify", lambda *arguments: loads.append(verify(*arguments)))
    return loads


@TRANSPORTS
@pytest.mark.parametrize("kind", ["experts", "qwen3_vl_moe", "fused projections", "qwen3_5"])
async def test_patches_give_the_trainers_bits(tmp_path, transport, kind, whole_loads, monkeypatch):
    model = tmp_path / "model"
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if kind == "experts":
        save_tiny_model(model, kind="qwen3_moe", num_experts=4, **EXPERTS)
    else:
        CHECKPOINTS.get(kind, lambda folder: save_family(folder, kind))(model)
    versions = patched_versions(model, tmp_path / "run")
    async with (
        embedded_worker(model, dtype=torch.bfloat16) as (client, engine),
        updating(versions, client.url, transport) as updater,
    ):
        for lr in (LR, LR, 0.0, LR):
            await step(updater, lr)
        for name, tensor in weight_tensors(versions.learner.policy.model).items():
            if hasattr(tensor, "full_tensor"):
                assert torch.equal(engine.weights.tensors[name].bfloat16(), tensor.full_tensor().bfloat16())
        assert await client.received() == [read_manifest(versions.folder, 4).digest]
    assert len(whole_loads) == 1
    assert StoredVersions(versions.folder).patches == {2, 3, 4}
    sizes = [read_manifest(versions.folder, version).result.published_bytes for version in (1, 3, 4)]
    assert sizes[1] == 0 < sizes[2] < sizes[0] / 3
    assert not list(tmp_path.glob("paceline-patch-*"))


@TRANSPORTS
async def test_a_worker_joins_late_falls_behind_and_goes_back(tmp_path, tiny_model, transport, whole_loads):
    versions = patched_versions(tiny_model, tmp_path)
    for seed in range(7):
        await versions.train(random_samples(seed), LR / 20)
    async with (
        embedded_worker(tiny_model, dtype=torch.bfloat16) as (client, engine),
        updating(versions, client.url, transport) as updater,
    ):
        assert_holds_the_trainers_bits(engine, versions)
        for seed in range(3):
            await versions.train(random_samples(seed), LR / 20)
        await updater.update()
        assert_holds_the_trainers_bits(engine, versions)
        assert len(whole_loads) == 1
        for version in (3, 0, 10):
            updater.worker.version = None
            await updater.worker.register(await handshake(client, versions.config, versions.run_id), version)
            assert not version or await client.received() == [read_manifest(versions.folder, version).digest]
        assert_holds_the_trainers_bits(engine, versions)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "corrupt": lambda patch: flip_a_bit(next(patch.glob("rank-*"))),
    "torn": lambda patch: (path := next(patch.glob("rank-*"))).write_bytes(path.read_bytes()[:-100]),
    "empty": lambda patch: next(patch.glob("rank-*")).write_bytes(b""),
    "without a file": lambda patch: next(patch.glob("rank-*")).unlink(),
    "without a manifest": lambda patch: (patch / MANIFEST).write_bytes(b"{"),
    "missing": shutil.rmtree,
}


@TRANSPORTS
async def test_a_damaged_patch_is_noticed_before_the_pause_and_repaired(tmp_path, tiny_model, transport):
    versions = patched_versions(tiny_model, tmp_path)
    async with (
        embedded_worker(tiny_model, dtype=torch.bfloat16) as (client, engine),
        updating(versions, client.url, transport) as updater,
    ):
        worker = updater.worker
        await step(updater, LR)
        for damage in DAMAGE.values():
            version = await versions.train(random_samples(0), LR)
            damage(versions.folder.patch(version))
            while worker._chains.wanted_whole < version:
                with pytest.raises(OutOfReach):
                    await worker.move_to(version)
            assert worker.version == version - 1 and not await client.is_paused()
            versions.add_whole()
            await updater.update()
            await step(updater, LR)
            assert_holds_the_trainers_bits(engine, versions)


async def test_a_patch_that_is_intact_but_wrong_never_reaches_the_model(tmp_path, tiny_model, monkeypatch):
    versions = patched_versions(tiny_model, tmp_path)
    async with (
        embedded_worker(tiny_model, dtype=torch.bfloat16) as (client, _),
        updating(versions, client.url, "files") as updater,
    ):
        await step(updater, LR)
        before = await client.checksums()
        next(iter(versions._publisher._patches._published.values()))[0] ^= 5
        await versions.train(random_samples(1), LR)
        with pytest.raises(WorkerFailed, match="do not give the weights of version 2"):
            await updater.worker.move_to(2)
        assert await client.checksums() == before


@pytest.mark.parametrize("fault", ["a write is lost", "another value changes"])
async def test_memory_that_is_not_the_versions_is_caught(tmp_path, tiny_model, monkeypatch, fault):
    versions = patched_versions(tiny_model, tmp_path)
    async with (
        embedded_worker(tiny_model, dtype=torch.bfloat16) as (client, engine),
        updating(versions, client.url, "files") as updater,
    ):
        await step(updater, LR)
        await step(updater, LR)
        victim, sound = engine.weights.tensors["model.layers.1.mlp.up_proj.weight"], patching.add_differences

        def faulty(tensor, *changes):
            if tensor.data_ptr() != victim.data_ptr() or fault == "another value changes":
                sound(tensor, *changes)
            if tensor.data_ptr() == victim.data_ptr() and fault == "another value changes":
                victim.view(torch.int16)[3, 3] ^= 1

        with (
            monkeypatch.context() as patch,
            pytest.raises(WrongWeights, match=r"layers.1.mlp.up_proj.weight$"),
        ):
            patch.setattr(patching, "add_differences", faulty)
            await step(updater, LR)
        assert await client.is_paused()
        await updater.update()
        assert_holds_the_trainers_bits(engine, versions)


@TRANSPORTS
async def test_a_tensor_that_the_engine_lays_out_anew_is_patched_in_a_copy(
    tmp_path, tiny_model, transport, whole_loads, monkeypatch
):
    """As vLLM does for some kernels. It swaps two halves here, and for the test's sake computes nothing."""
    name = "model.layers.0.mlp.down_proj.weight"

    def then_swapping(update):
        def call(weights, *arguments):
            update(weights, *arguments)
            weights.tensors[name].copy_(weights.tensors[name].roll(16, 0))

        return call

    for method in ("load", "receive", "apply_patches"):
        monkeypatch.setattr(LiveWeights, method, then_swapping(getattr(LiveWeights, method)))
    monkeypatch.setattr("orchestrator.daemon.fleet.version_checks.probe_gap", lambda *_: 0)
    versions = patched_versions(tiny_model, tmp_path)
    async with (
        embedded_worker(tiny_model, dtype=torch.bfloat16) as (client, engine),
        updating(versions, client.url, transport) as updater,
    ):
        for _ in range(4):
            await step(updater, LR)
        engine.weights.tensors[name].copy_(engine.weights.tensors[name].roll(16, 0))
        assert_holds_the_trainers_bits(engine, versions)
    assert len(whole_loads) == 2


async def test_a_worker_in_a_wider_type_is_patched_in_copies(tmp_path, tiny_model, whole_loads):
    versions = patched_versions(tiny_model, tmp_path)
    async with (
        embedded_worker(tiny_model) as (client, engine),
        updating(versions, client.url, "files") as updater,
    ):
        for _ in range(3):
            await step(updater, LR)
        assert_holds_the_trainers_bits(engine, versions)
    assert len(whole_loads) == 1


@TRANSPORTS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_lora_publishes_only_its_adapter(tmp_path, transport, dtype, whole_loads):
    model = save_tiny_model(tmp_path / "model", kind="qwen3_moe", num_experts=4, **EXPERTS)
    versions = versions_of(model, tmp_path / "run", dtype, deltas=True, lora={"rank": 2})
    async with (
        embedded_worker(model, dtype=getattr(torch, dtype)) as (client, _),
        updating(versions, client.url, transport) as updater,
    ):
        for _ in range(3):
            await step(updater, lr=1e-2)
        adapter_bytes = (versions.folder.patch(3) / "adapter.weights").stat().st_size
        assert read_manifest(versions.folder, 3).result.published_bytes < 1.25 * adapter_bytes
        assert len(whole_loads) == 1
        patched = await client.checksums()
        versions.add_whole()
        await client.load_weights(versions.folder.version(3))
        assert await client.checksums() == patched
    name = "model.layers.0.mlp.experts.1.down_proj.weight"
    before, after = (mapped_tensors(folder)[name] for folder in (model, versions.folder.version(3)))
    assert not torch.equal(before.to(after.dtype), after)


async def test_requests_in_flight_go_on_through_patches(tmp_path, tiny_model):
    versions = patched_versions(tiny_model, tmp_path)
    async with (
        embedded_worker(tiny_model, dtype=torch.bfloat16) as (client, engine),
        updating(versions, client.url, "files") as updater,
    ):
        await step(updater, LR)
        await versions.train(random_samples(1), LR)
        before = engine.generated_tokens
        reply = ask(updater.worker.client, max_tokens=1900)
        await eventually(lambda: engine.generated_tokens > before)
        await updater.update()
        await client.pause("abort")
        (choice,) = (await reply).choices
    assert [span.version.rpartition("-")[2] for span in choice.weight_versions] == ["1", "2"]


async def test_the_sender_serves_only_the_patches_that_it_has_offered(tmp_path, tiny_model):
    versions = patched_versions(tiny_model, tmp_path)
    for seed in range(3):
        await versions.train(random_samples(seed), LR)
    async with (
        embedded_worker(tiny_model, dtype=torch.bfloat16) as (client, _),
        updating(versions, client.url, "broadcast"),
        ClientSession(registered(versions.folder, "sender")[0].url) as http,
    ):
        ticket = (await (await http.post("/offer", json={"versions": [2]})).json())["ticket"]
        asked = {"ticket": ticket, "version": 2, "file": MANIFEST}
        changes = [{}, {"ticket": "0"}, {"version": 3}, {"file": "../../run.json"}]
        statuses = [(await http.get("/patch", params=asked | change)).status for change in changes]
    assert statuses == [200, 403, 403, 404]


async def test_a_worker_that_cannot_take_patches_is_refused_for_training(tmp_path, tiny_model, monkeypatch):
    facts = Receiver.facts
    monkeypatch.setattr(Receiver, "facts", lambda *given, **_: facts(*given, False))
    config = patched_versions(tiny_model, tmp_path).config
    config.train.envs["rows"] = None
    async with embedded_worker(tiny_model) as (client, _):
        with pytest.raises(IncompatibleWorker, match=r"cannot take patches.*inference.deltas = false"):
            await handshake(client, config, "run")


@pytest.mark.parametrize("route", ["/update_weights", "/collective_rpc"], ids=["whole", "patch"])
async def test_a_worker_that_hangs_in_a_broadcast_delays_no_other(tmp_path, tiny_model, route):
    versions, is_hanging = patched_versions(tiny_model, tmp_path), asyncio.Event()
    may_go_on = asyncio.Event()

    @web.middleware
    async def hanging(request, handler):
        if request.path == route and versions.newest == (1 if route == "/update_weights" else 2):
            is_hanging.set()
            await may_go_on.wait()
        return await handler(request)

    async with (
        embedded_worker(tiny_model, dtype=torch.bfloat16, middleware=hanging) as (slow, _),
        embedded_worker(tiny_model, dtype=torch.bfloat16) as (quick, _),
        updating(versions, slow.url, "broadcast") as first,
    ):
        transport, chains = first.worker._transport, first.worker._chains
        second = Updater(versions, Worker(quick, transport, chains, versions.run_id))
        if route == "/collective_rpc":
            await step(first, LR)
        await second.update()
        await versions.train(random_samples(0), LR)
        waiting = asyncio.create_task(first.update())
        await is_hanging.wait()
        await second.update()
        assert second.worker.version == versions.newest != first.worker.version
        may_go_on.set()
        await waiting


async def test_a_worker_that_cannot_download_patches_leaves_service(tmp_path, tiny_model, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("orchestrator.daemon.fleet.fleet._WAIT_FOR_REPAIR_S", 0.001)
    versions = patched_versions(tiny_model, tmp_path)
    await versions.train(random_samples(0), LR)
    async with (
        embedded_worker(tiny_model, dtype=torch.bfloat16) as (client, _),
        serving(Sender(versions.config).app) as sender_url,
        fleet_of(versions.folder, tiny_model, client, weights="broadcast", deltas=True) as (fleet, _),
    ):
        register(versions.folder, "sender", url=sender_url)
        fleet.set_target(1, None)
        await eventually(lambda: fleet.serving)
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "copyfileobj", full_disk)
            fleet.set_target(await versions.train(random_samples(1), LR), None)
            await eventually(lambda: "No space left" in (fleet.fault or ""))
            assert not fleet.serving
        await eventually(lambda: fleet.serving == {client.url: 2})
