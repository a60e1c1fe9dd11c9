"""A real run in which every agent framework plays, on a model with random weights."""

import importlib.util

import pytest

from tests.support import frameworks
from tests.support.runs import Run


@pytest.mark.library(name="agents")
@pytest.mark.skipif(not importlib.util.find_spec("smolagents"), reason="needs the agent frameworks")
def test_each_framework_plays_episodes_that_are_trained(tmp_path):
    from tests.support.models import save_tiny_model  # here, so that collecting needs no torch

    model = save_tiny_model(tmp_path / "model", max_position_embeddings=8192)
    settings = (
        f"train.envs.low.env={frameworks.__file__}:EveryFramework",
        f"train.groups_per_step={len(frameworks.AGENTS)}",
        "model.max_length=8192",
        "run.steps=1",
        "eval.envs={}",
    )
    with Run(tmp_path, model, *settings) as run:
        output = run.finish()
        (step,) = run.steps()
        assert (step["errors"], step["first_error"], step["groups"]) == (
            0,
            None,
            {"trained": len(frameworks.AGENTS)},
        )
        assert step["branched_turns"] > 0 and output.count("the history is rewritten") == 1
