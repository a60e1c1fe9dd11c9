"""Whole runs on each engine, with each transport, on workers that the run starts or is given."""

import contextlib
import subprocess
import urllib.request

import pytest

from inference.vllm.server import reserved_port
from paceline._core.models.checkpoint.files import mapped_tensors
from paceline._core.process.children import kill_family, marked_environment, new_mark
from tests.support.exactness import assert_exact_with_updates_in_flight, finish_keeping_models
from tests.support.models import save_tiny_model
from tests.support.runs import Run, assert_accounted_for, wait_until

IN_FLIGHT = [
    "run.steps=8",
    "train.groups_per_step=1",
    "train.max_staleness=4",
    "train.sampling={max_tokens=200, temperature=0.7}",
    "train.envs.low.args.turns=2",
    "eval.every=0",
    "eval.envs.held_out.sampling.max_tokens=8",
    "trainer.lr=1e-3",
]


def train_exactly(home, model, *settings):
    with Run(home, model, *IN_FLIGHT, *settings) as run:
        finish_keeping_models(run, model)
        assert_accounted_for(run, 8, groups_per_step=1, max_staleness=4)
        assert_exact_with_updates_in_flight(run)
        assert "out of service" not in (run.folder.logs / "orchestrator.log").read_text()


@pytest.mark.slow
def test_an_attached_worker_trains_by_broadcast_and_is_then_free(tmp_path, tiny_model, server):
    attached = ["inference.workers=0", f'inference.urls=["{server.url}"]']
    train_exactly(tmp_path / "first", tiny_model, *attached, "inference.weights=broadcast")
    with Run(tmp_path / "second", tiny_model, *attached, "run.steps=1") as run:
        run.finish()
        assert run.steps()[0]["mismatch"] < 1e-8  # it was given the base model again


@pytest.mark.parametrize("weights", [pytest.param("files", marks=pytest.mark.slow), "broadcast"])
def test_a_mixture_of_experts_is_published_under_its_checkpoint_names(tmp_path, weights):
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2}
    model = save_tiny_model(tmp_path / "model", kind="mixtral", tie_word_embeddings=False, **experts)
    with Run(tmp_path, model, f"inference.weights={weights}", "train.max_staleness=0") as run:
        run.finish()
        assert all(line["mismatch"] < 1e-8 < line["grad_norm"] for line in run.steps())
    base, published = (
        {name: tensor.shape for name, tensor in mapped_tensors(folder).items()}
        for folder in (model, run.folder.version(3))
    )
    assert published == base and "model.layers.0.block_sparse_moe.experts.2.w3.weight" in published


def test_a_missing_vllm_is_exit_2_with_the_remedy(tmp_path, tiny_model):
    with Run(tmp_path, tiny_model, "inference.engine=vllm") as run:
        assert "pip install vllm==" in run.finish(code=2, env={"PATH": ""})


def test_a_vllm_that_cannot_start_ends_the_run_with_its_error(tmp_path, tiny_model):
    scripted = tmp_path / "vllm"
    lines = (
        "(APIServer pid=7) WARNING 01-02 03:04:05 [import_utils.py:9] ImportError: no libcuda.so.1",
        "(Worker pid=9) ERROR 01-02 03:04:05 [config.py:9] Failed to import kernels. Error: no such module",
        "ModuleNotFoundError: No module named 'torchcodec'",
        "image.py:14: UserWarning: an extension failed with OSError: no libjpeg",
        "(EngineCore pid=8) ERROR 01-02 03:04:06 [core.py:9] ValueError: no room for $MINE, got: $*",
        "RuntimeError: Engine core initialization failed. See root cause above.",
    )
    scripted.write_text("\n".join(["#!/bin/sh", *(f'echo "{line}"' for line in lines), "exit 1"]))
    scripted.chmod(0o755)
    settings = (
        f'inference.vllm={{command="{scripted}", tensor_parallel=2, args=["--seed", "3"], env={{MINE="it"}}}}'
    )
    with Run(tmp_path, tiny_model, "inference.engine=vllm", settings) as run:
        last_line = run.finish(code=1).splitlines()[-1]
    assert "vLLM could not start: ValueError: no room for it" in last_line and last_line.endswith("--seed 3")
    assert "--host 127.0.0.1" in last_line and "--tensor-parallel-size 2" in last_line


@pytest.mark.vllm
@pytest.mark.cold
def test_a_run_starts_vllm_and_trains_by_files(tmp_path, tiny_model):
    train_exactly(tmp_path, tiny_model, "inference.engine=vllm")


@contextlib.contextmanager
def plain_vllm(model, log, *flags):
    """As someone else would run it, without our extension."""

    def is_up():
        assert process.poll() is None, log.read_text()[-3000:]
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return True

    mark = new_mark()
    with reserved_port("127.0.0.1", 0) as port, log.open("w") as output:
        url = f"http://127.0.0.1:{port}"
        command = ["vllm", "serve", model, "--host=127.0.0.1", f"--port={port}", "--max-model-len=512"]
        command += ["--dtype=float32", "--enable-scale-out", *flags]
        environment = marked_environment(mark) | {"VLLM_SERVER_DEV_MODE": "1"}
        with subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:
            try:
                wait_until(is_up, seconds=600)
                yield ["inference.workers=0", f'inference.urls=["{url}"]']
            finally:
                kill_family(mark)


@pytest.mark.vllm
@pytest.mark.slow
def test_a_vllm_without_our_extension_trains_by_files_only(tmp_path, tiny_model):
    with plain_vllm(tiny_model, tmp_path / "vllm.log", "--logprobs-mode=processed_logprobs") as attached:
        with Run(tmp_path / "refused", tiny_model, *attached, "inference.weights=broadcast") as run:
            assert "--worker-extension-cls" in run.finish(code=1)
        train_exactly(tmp_path, tiny_model, *attached)


@pytest.mark.vllm
@pytest.mark.slow
def test_a_vllm_with_raw_logprobs_is_refused(tmp_path, tiny_model):
    with (
        plain_vllm(tiny_model, tmp_path / "vllm.log") as attached,
        Run(tmp_path, tiny_model, *attached) as run,
    ):
        assert "--logprobs-mode processed_logprobs" in run.finish(code=1)
