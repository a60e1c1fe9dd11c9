"""The checks of an update, on versions that a real learner makes. The faults are planted in the engine."""

import asyncio
import functools
import json
import re
import statistics

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from inference.client import WorkerClient, WorkerFailed
from inference.engine.weights import LiveWeights
from inference.transfer import load_check
from inference.transfer.load_check import Destination, LoadCheck
from inference.transfer.receiver import Receiver
from orchestrator.daemon.fleet.handshake import IncompatibleWorker, handshake
from orchestrator.daemon.fleet.version_checks import WrongWeights, probe_gap
from orchestrator.runner.client.labels import label
from paceline._core.config.loading import load_config
from paceline._core.http_session import http_session
from paceline._core.model_description import MANIFEST
from paceline._core.models.checksums import summarize
from paceline._core.models.loading import load_model
from paceline._core.runfolder.versions import Probe, manifest_in
from tests.support.checkpoints import add_tensors, make_fp8
from tests.support.learners import config_of
from tests.support.models import plain_logprobs, plain_model, save_tiny_model
from tests.support.requests import PROMPT, ask, assert_exact
from tests.support.samples import random_samples
from tests.support.updates import (
    Versions,
    assert_patches_equal_a_whole_load,
    plant_fault,
    started_vllm,
    updating,
)
from tests.support.workers import embedded_worker

LR = 1e-5
"""A step this small changes a few values of each tensor, and logprobs by less than bfloat16's noise."""
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64, "hidden_size": 64}
GLM = {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
TRANSPORTS = pytest.mark.parametrize("transport", ["files", "broadcast"])


def versions_of(model, run_dir, dtype, **settings):
    config = config_of(model, run_dir, dtype, **settings)
    return Versions(replace(config, model=replace(config.model, max_length=512)))


async def step(updater, lr=LR):
    versions = updater.versions
    await versions.train(random_samples(versions.newest), lr)
    await updater.update()


def test_one_changed_bit_in_one_part_is_noticed():
    fused, published = torch.zeros(300, 200, dtype=torch.bfloat16), torch.randn(200, 400)
    parts = [Destination((slice(0, 200), slice(200, 400)), fused[100:])]
    check = LoadCheck({"sharded": parts, "not taken": []})
    for name in ("sharded", "not taken", "unknown"):
        check.add(name, published)
    assert check.mismatches() == ["sharded"]
    fused[100:] = published[:, 200:]
    assert check.mismatches() == []
    for place in ((100, 0), (200, 77), (299, 199)):
        fused.view(torch.int16)[place] ^= 1
        assert check.mismatches() == ["sharded"]
        fused.view(torch.int16)[place] ^= 1


@pytest.mark.parametrize(
    ("trainer", "worker", "gap"),
    [
        ([-1, -2, -3, -4, -5], [-1, -2.01, -3.02, -9, -0.1], 0.02),
        ([-1, -2, -3, -4, -5], [-2, -3, -4], 1),
        ([-40, -40, -40], [-41, -39, -41], 0.25),
    ],
    ids=["a few outliers", "the first tokens", "large logprobs"],
)
def test_a_probes_gap_is_that_of_a_typical_token(trainer, worker, gap):
    assert probe_gap(Probe([], trainer, 0.5), worker) == pytest.approx(gap)


def test_a_load_that_is_tried_again_reads_the_files_again(tmp_path):
    receiver, digests = Receiver(), set()
    for value in (0.0, 1.0):
        save_file({"weight": torch.full((4,), value)}, tmp_path / "model.safetensors")
        receiver.load_files(str(tmp_path), lambda specs: {}, list)
        digests.add(receiver.received)
    assert len(digests) == 2


@pytest.fixture
def left_out(monkeypatch):
    """Patterns of the tensors that the embedded engine leaves as they were, saying nothing."""
    patterns = []

    def faulty(copy):
        def call(weights, *arguments):
            names = [name for name in weights._targets if any(re.search(each, name) for each in patterns)]
            kept = {name: weights._targets[name].clone() for name in names}
            copy(weights, *arguments)
            for name, old in kept.items():
                weights._targets[name].copy_(old)

        return call

    monkeypatch.setattr(LiveWeights, "_copy", faulty(LiveWeights._copy))
    return patterns


@TRANSPORTS
async def test_the_embedded_engine_is_checked_exactly(tmp_path, tiny_model, left_out, transport):
    versions = versions_of(tiny_model, tmp_path, "bfloat16")
    async with (
        embedded_worker(tiny_model, dtype=torch.bfloat16) as (client, _),
        updating(versions, client.url, transport) as updater,
    ):
        for pattern, named in ((".", "more tensors"), ("layers.1.self_attn.k_proj", "k_proj.weight$")):
            left_out[:] = [pattern]
            with pytest.raises(WorkerFailed, match=named):
                await step(updater)
            assert await client.is_paused()
            left_out.clear()
            await updater.update()
            await step(updater)
            assert updater.worker.version == versions.newest


@pytest.mark.parametrize("damaged", ["model.safetensors", MANIFEST, None])
async def test_a_whole_load_takes_one_checksum_of_each_tensor_unless_something_is_wrong(
    tmp_path, tiny_model, monkeypatch, damaged
):
    versions, weights = (
        versions_of(tiny_model, tmp_path, "float32"),
        LiveWeights(load_model(tiny_model, torch.float32)),
    )
    weights.load(str(versions.folder.version(await versions.train(random_samples(0), LR))))
    folder = versions.folder.version(await versions.train(random_samples(1), LR))
    digest, summarized = manifest_in(folder).digest, []
    if damaged:
        (folder / damaged).write_bytes((folder / damaged).read_bytes()[:-2] + b"\1\2")
    monkeypatch.setattr(load_check, "summarize", lambda tensor: summarized.append(1) or summarize(tensor))
    weights.load(str(folder))
    assert (weights.receiver.received == digest) == (damaged != "model.safetensors")
    assert (len(summarized) == len(weights.tensors)) == (damaged is None)


async def test_a_tensor_that_the_engine_never_takes_is_caught_once_training_changes_it(
    tmp_path, tiny_model, left_out, monkeypatch
):
    name, locate = "model.layers.0.mlp.up_proj.weight", LiveWeights._locate
    monkeypatch.setattr(LiveWeights, "_locate", lambda *arguments: locate(*arguments) | {name: []})
    left_out.append(name)
    versions = versions_of(tiny_model, tmp_path, "float32")
    async with embedded_worker(tiny_model) as (client, _), updating(versions, client.url, "files") as updater:
        await step(updater, lr=0.0)
        with pytest.raises(WrongWeights, match=f"does not use {name}"):
            await step(updater)
        with pytest.raises(WrongWeights, match=f"does not use {name}"):
            await updater.update()


async def test_the_probe_looks_at_more_tokens_before_it_rejects(tmp_path, tiny_model, monkeypatch):
    versions = versions_of(tiny_model, tmp_path, "bfloat16")
    async with (
        embedded_worker(tiny_model, dtype=torch.bfloat16) as (client, _),
        updating(versions, client.url, "files") as updater,
    ):
        honest, wrong_tokens = updater.worker.client.prompt_logprobs, 8

        async def noisy(token_ids):
            return [each - 2 * (at < wrong_tokens) for at, each in enumerate(await honest(token_ids))]

        monkeypatch.setattr(updater.worker.client, "prompt_logprobs", noisy)
        await step(updater)
        wrong_tokens = 20
        with pytest.raises(WrongWeights, match="its logprobs are"):
            await step(updater)


def quantized_model(folder):
    """With a tensor that is only carried along."""
    make_fp8(save_tiny_model(folder, kind="qwen3"))
    return add_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)})


async def assert_trains_and_goes_back(versions, url, transport):
    async with updating(versions, url, transport) as updater:
        for _ in range(2):
            await step(updater, lr=1e-2)
        await updater.worker.move_to(0)
        base = plain_model(versions.config.model.name).float()
        assert_exact({label(versions.run_id, 0): base}, PROMPT, await ask(updater.worker.client))
        await step(updater, lr=1e-2)


@TRANSPORTS
async def test_versions_of_a_quantized_model_pass(tmp_path, transport):
    model = quantized_model(tmp_path / "model")
    async with embedded_worker(model) as (client, _):
        await assert_trains_and_goes_back(versions_of(model, tmp_path, "float32"), client.url, transport)


async def test_a_worker_with_quantized_layers_is_refused_for_training_only(tmp_path, tiny_model, monkeypatch):
    facts = Receiver.facts
    monkeypatch.setattr(Receiver, "facts", functools.partialmethod(facts, is_quantized=True))
    config = config_of(tiny_model, tmp_path)
    config = replace(config, model=replace(config.model, max_length=512))
    training = replace(config, train=replace(config.train, envs={"rows": None}))
    async with embedded_worker(tiny_model) as (client, _):
        assert (await handshake(client, config, "run")).is_untouched
        with pytest.raises(IncompatibleWorker, match="holds quantized weights"):
            await handshake(client, training, "run")


@pytest.mark.vllm
async def test_vllm_trains_from_a_dequantized_copy_whose_patches_need_no_reload(tmp_path, caplog):
    model = quantized_model(tmp_path / "model")
    with started_vllm(tmp_path, model, "model.dtype=float32") as url:
        versions = versions_of(model, tmp_path / "run", "float32")
        for transport in ("files", "broadcast"):
            await assert_trains_and_goes_back(versions, url, transport)
        await assert_patches_equal_a_whole_load(versions, url, "files", 1e-9)
    assert "could miss a tensor" not in caplog.text
    assert "patches leave out vLLM's start and end" in (tmp_path / "worker.out").read_text()


@pytest.fixture(
    scope="module",
    params=[
        ("qwen3_moe", {"num_experts": 4}, "float32", 2),
        ("glm4_moe", GLM, "bfloat16", 1),
    ],
    ids=["Qwen3-MoE on two ranks", "GLM-4.5 in bfloat16"],
)
def vllm(request, tmp_path_factory):
    kind, shape, dtype, ranks = request.param
    home = tmp_path_factory.mktemp(kind)
    model = save_tiny_model(home / "model", kind=kind, tie_word_embeddings=ranks > 1, **EXPERTS | shape)
    # With room for two requests, so that others must wait.
    settings = f'inference.vllm={{tensor_parallel={ranks}, args=["--max-num-seqs=2"]}}'
    with started_vllm(home, model, f"model.dtype={dtype}", settings) as url:
        yield versions_of(model, home / "run", dtype), url


@pytest.mark.vllm
@TRANSPORTS
async def test_vllm_samples_from_the_experts_that_were_trained(vllm, transport, caplog):
    versions, url = vllm
    async with updating(versions, url, transport) as updater:
        for _ in range(2):
            await step(updater, lr=1e-2)
        (choice,) = (await ask(updater.worker.client, max_tokens=40)).choices
    trained = plain_model(versions.folder.version(versions.newest)).float()
    expected = plain_logprobs(trained, PROMPT, choice.token_ids).tolist()
    gaps = [abs(got.logprob - right) for got, right in zip(choice.logprobs.content, expected, strict=True)]
    if versions.config.model.dtype == "float32":
        assert max(gaps) < 2e-4
    assert statistics.median(gaps) < 0.1
    assert "could miss a tensor" not in caplog.text


@pytest.mark.vllm
@TRANSPORTS
@pytest.mark.parametrize("pattern", [".", "layers.1.self_attn.k_proj", "layers.1.mlp.experts.2.down_proj"])
async def test_a_rank_of_vllm_that_leaves_tensors_out_is_caught(vllm, transport, pattern):
    versions, url = vllm
    async with updating(versions, url, transport) as updater:
        client = updater.worker.client
        await step(updater)
        await plant_fault(client, pattern, rank=len(updater.worker.ranks) - 1)
        try:
            with pytest.raises(WorkerFailed, match=f"does not hold this version's .*{pattern}"):
                await step(updater)
            assert await client.is_paused()
        finally:
            await plant_fault(client, "")
        await updater.update()
        assert len((await ask(client)).choices[0].token_ids) == 12


@pytest.mark.vllm
@TRANSPORTS
async def test_patches_give_vllm_the_bits_of_a_whole_load(vllm, transport, caplog):
    versions, url = vllm
    caplog.set_level("INFO")
    lr = {"float32": 1e-9, "bfloat16": LR}[versions.config.model.dtype]
    await assert_patches_equal_a_whole_load(versions, url, transport, lr)
    assert "must load a whole version" not in caplog.text


@pytest.mark.vllm
@pytest.mark.cold
async def test_patches_reach_a_vllm_whose_ranks_each_have_some_experts(tmp_path):
    model = save_tiny_model(tmp_path / "model", kind="qwen3_moe", num_experts=4, **EXPERTS)
    settings = 'inference.vllm={tensor_parallel=2, args=["--enable-expert-parallel"]}'
    for_the_plugin = 'inference.vllm.env.TEST_EXPERT_PARALLEL="1"'
    with started_vllm(tmp_path, model, "model.dtype=float32", settings, for_the_plugin) as url:
        await assert_patches_equal_a_whole_load(
            versions_of(model, tmp_path / "run", "float32"), url, "files", 1e-9
        )
    assert (tmp_path / "worker.out").read_text().count("patches need vLLM's start and end") == 2


@pytest.mark.vllm
async def test_the_probe_goes_before_the_requests_that_fill_vllm(vllm):
    versions, url = vllm
    async with updating(versions, url, "files") as updater:
        await step(updater)
        await versions.train(random_samples(0), LR)
        replies = [ask(updater.worker.client, max_tokens=450, seed=seed) for seed in range(8)]
        await asyncio.sleep(0.1)
        await updater.update()
        ended = sum(reply.done() for reply in replies)
        for reply in replies:
            reply.cancel()
        assert ended == 0


@pytest.mark.vllm
async def test_a_cache_that_a_pause_cannot_empty_is_refused(tmp_path, tiny_model):
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "cache")},
    }
    setting = f"inference.vllm.args=['--kv-transfer-config', '{json.dumps(connector)}']"
    with started_vllm(tmp_path, tiny_model, setting) as url:
        config = load_config([str(tmp_path / "config.toml")])
        async with http_session() as http:
            with pytest.raises(IncompatibleWorker, match="KV connector ExampleConnector"):
                await handshake(WorkerClient(http, url), config, "run")
