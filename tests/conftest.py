import os

# Before torch loads: the tests' processes share the cores, and none may reach the network.
os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo"}
if not os.environ.get("TEST_ON_GPU"):  # all but the tests marked gpu expect float32 on a CPU
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session", params=["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def server(request, tmp_path_factory, tiny_model):
    from tests.support.servers import worker_and_sender

    with worker_and_sender(tmp_path_factory.mktemp("server"), tiny_model, request.param) as started:
        yield started
