import os

# Before torch loads: the tests' processes share the cores, and none may reach the network.
os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}

import pytest


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("model"))
