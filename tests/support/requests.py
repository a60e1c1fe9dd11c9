"""Asks a worker for tokens, and checks them against plain transformers."""

import asyncio

import torch

from inference.protocol import GenerateRequest, SamplingParams
from tests.support.models import plain_logprobs

PROMPT = list(range(10, 50))


def ask(client, prompt=PROMPT, salt=None, **params):
    params = SamplingParams(**{"max_tokens": 12, "logprobs": 0, "ignore_eos": True} | params)
    return asyncio.ensure_future(
        client.generate(GenerateRequest(token_ids=prompt, sampling_params=params, cache_salt=salt))
    )


@torch.no_grad()
def assert_exact(models, prompt, reply, temperature=1.0):
    (choice,) = reply.choices
    got = torch.tensor([each.logprob for each in choice.logprobs.content])
    assert sum(span.end - span.start for span in choice.weight_versions) == len(choice.token_ids) > 0
    for span in choice.weight_versions:
        fresh = plain_logprobs(models[span.version], prompt, choice.token_ids, temperature)
        torch.testing.assert_close(
            got[span.start : span.end], fresh[span.start : span.end], atol=2e-4, rtol=0
        )
