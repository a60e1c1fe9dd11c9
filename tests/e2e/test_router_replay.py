"""A whole run of a mixture of experts with `trainer.router_replay`."""

from tests.support.families import save_family
from tests.support.runs import Run, assert_accounted_for, turns_of


def test_the_trainer_gets_each_steps_routing_and_none_is_left_at_the_end(tmp_path):
    model = save_family(tmp_path / "model", "glm4_moe")
    settings = ["trainer.router_replay=true", "trainer.checkpoint_every=2", "train.envs.low.args.turns=2"]
    with Run(tmp_path, model, *settings) as run:
        run.finish()
        groups = assert_accounted_for(run, 3)
    first, *later = run.steps()
    assert first["rerouted_share"] == 0 and first["mismatch"] < 1e-8
    assert all(line["rerouted_share"] is not None for line in later)
    assert not any(line["errors"] for line in run.steps() + run.evals())
    assert not any("arrays" in turn for group in groups for turn in turns_of(group))
    assert not list(run.folder.arrays.iterdir())
