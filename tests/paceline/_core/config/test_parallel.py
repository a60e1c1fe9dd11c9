"""Counts of ranks that do not divide what they must."""

import pytest

from paceline._core.config.loading import load_config
from paceline._core.config.tree import ConfigError
from tests.support.shapes import save_shape

AIR, DENSE = "zai-org/GLM-4.5-Air", "Qwen/Qwen3-8B"


@pytest.mark.parametrize(
    ("model", "trainer", "message"),
    [
        (
            AIR,
            "context_parallel=3",
            "context_parallel: must divide trainer.ranks = 64.*do: 1, 2, 4, 8, 16, 32$",
        ),
        (AIR, "context_parallel=64", "must divide the model's 96 heads.*do: 1, 2, 4, 8, 16, 32$"),
        (AIR, "ranks=24, expert_parallel=12", "must divide the model's 128 experts.*do: 1, 2, 4, 8$"),
        (AIR, "replicas=16", "expert_parallel: must divide the 4 ranks of a replica.*do: 1, 2, 4$"),
        (AIR, "replicas=5", "replicas: must divide trainer.ranks = 64.*do: 1, 2, 4, 8, 16, 32, 64$"),
        (AIR, "offload_activations=true, recompute=false", "but trainer.recompute is false"),
        (DENSE, "", "expert_parallel: needs a model with experts"),
        (DENSE, "expert_parallel=1, router_replay=true", "router_replay: needs a model with experts"),
    ],
)
def test_a_count_is_refused_with_those_that_would_do(tmp_path, model, trainer, message):
    with pytest.raises(ConfigError, match=message):
        load_config(["glm-air"], [f"model.name={save_shape(tmp_path, model)}", f"trainer={{{trainer}}}"])
