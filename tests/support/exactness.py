"""Checks a whole run's logprobs against plain transformers, under each version that the run published."""

import torch

from tests.support.models import plain_logprobs, plain_model
from tests.support.runs import turns_of


def finish_keeping_models(run, base_model):
    process = run.start()
    run.keep_versions(process, run.home / "versions")
    assert process.returncode == 0, run.output()
    run.models = {0: plain_model(base_model)}
    run.models |= {int(path.name): plain_model(path) for path in (run.home / "versions").iterdir()}


@torch.no_grad()
def fresh_logprobs(run, version, turn):
    return plain_logprobs(run.models[version], turn["prompt_ids"], turn["token_ids"], turn["temperature"])


def assert_exact_with_updates_in_flight(run):
    turns = [turn for group in run.groups() for turn in turns_of(group)]
    assert any(len(set(turn["versions"])) > 1 for turn in turns), "no update landed inside a reply"
    gaps = []
    for turn in turns:
        recorded, versions = torch.tensor(turn["logprobs"]), torch.tensor(turn["versions"])
        for version in set(turn["versions"]):
            gaps += (recorded - fresh_logprobs(run, version, turn))[versions == version].abs().tolist()
    print(f"{len(gaps)} tokens, largest gap {max(gaps):.2g}")
    assert max(gaps) < 2e-4
