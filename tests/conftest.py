import gc
import os
import tempfile
from pathlib import Path

# Before torch loads: the tests' processes share the cores, and none may reach the network.
os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo"}
os.environ["HF_ASSETS_CACHE"] = (ASSETS := tempfile.TemporaryDirectory()).name  # for merged adapters
if not os.environ.get("TEST_ON_GPU"):  # all but the tests marked gpu expect float32 on a CPU
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TEST_VLLM_THRIFT"] = "1"  # see vllm_cpu_thrift.py

import pytest

from orchestrator.supervisor.forking.launcher import SERVER_VARIABLE
from tests.support.fork_server import shared_server
from tests.support.startup import sitecustomize

os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")])
)

pytest_plugins = ["tests.support.order", "tests.support.skips"]


@pytest.fixture(scope="session", autouse=True)
def sharing_a_fork_server():
    with shared_server:
        yield


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Looking through all that was imported takes over half a second, which outlasts tests' time limits."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def way_of_starting(request):
    test = request.node
    with pytest.MonkeyPatch.context() as patch:
        if test.get_closest_marker("cold"):
            patch.setenv(SERVER_VARIABLE, "off")
            patch.delenv("TEST_VLLM_THRIFT")
        elif test.get_closest_marker("own_fork_server"):
            patch.setenv(SERVER_VARIABLE, "")
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session", params=["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def server(request, tmp_path_factory, tiny_model):
    from tests.support.servers import worker_and_sender

    with worker_and_sender(tmp_path_factory.mktemp("server"), tiny_model, request.param) as started:
        yield started


@pytest.fixture(scope="module")
def shared_forks():
    """Every command and `start_run` forks from the session's server, as those of `Run.start` do."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in shared_server.variable().items():
            patch.setenv(name, value)
        yield
