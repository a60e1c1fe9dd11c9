"""Router replay from end to end, with a sampler whose router chooses other experts than the trainer's."""

import torch

from orchestrator.runner.samples import samples_of
from tests.support.families import save_family
from tests.support.learners import learner_of
from tests.support.stage import QUESTION, env_with, stage
from tests.support.workers import embedded_worker


async def two_turns(self, episode):
    reply = await episode.chat(QUESTION)
    await episode.chat([*QUESTION, reply.message, {"role": "user", "content": "more"}])


async def test_replay_removes_the_mismatch_of_a_disturbed_router(tmp_path):
    folder = save_family(tmp_path, "glm4_moe", num_hidden_layers=3, n_routed_experts=8)
    tables = {"model": {"name": str(folder), "max_length": 512}, "train": {"sampling": {"max_tokens": 24}}}
    async with (
        embedded_worker(folder, returns_routing=True) as (client, engine),
        stage(None, trainer={"router_replay": True}, **tables) as on,
    ):
        noise = torch.Generator().manual_seed(0)
        for name, bias in engine.model.state_dict().items():
            if name.endswith("e_score_correction_bias"):  # it bears on the choice, and not on the weights
                bias += 0.2 * torch.randn(bias.shape, generator=noise)
        await client.set_label("run-0")
        on.router.update({client.url: 0})
        record = await on.play(env_with(play=two_turns), size=4)
    for episode in record.episodes:
        episode.advantage = 1.0

    results = []
    for router_replay in (False, True):
        learner = learner_of(folder, router_replay=router_replay)
        learner.accumulate(samples_of(record))
        results.append(learner.step(0.0))
    plain, replayed = results
    print(f"mismatch {plain.mismatch:.2g} -> {replayed.mismatch:.2g}, rerouted {replayed.rerouted_share:.2f}")
    assert plain.mismatch > 1e-3 and replayed.mismatch < 1e-8
    assert plain.rerouted_share is None and replayed.rerouted_share > 0.1
