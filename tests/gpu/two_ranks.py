"""Run under torchrun by test_collectives.py, with a model's folder. Each rank checks its own results."""

import sys

import torch
import torch.distributed as dist

from inference.transfer.channel import Channel, nccl_settings
from tests.gpu.comparing import assert_plain_gradients, group, whole
from tests.support.learners import learner_of, one_rank
from trainer.publishing.gathering import Gatherer

folder, store_file = sys.argv[1:]
ranks = one_rank()
assert dist.get_backend() == ("nccl" if torch.cuda.is_available() else "gloo")

# A sharded step, with a round in which the second rank has nothing.
learner, batches = learner_of(folder, dtype="bfloat16", compile=False), [group(0), group(1), group(2), []]
for batch in batches[ranks.rank :: 2]:
    learner.accumulate(batch)
assert_plain_gradients(learner, folder, [each for batch in batches for each in batch])

# The same with each micro-batch cut in two.
cut = learner_of(folder, dtype="bfloat16", compile=False, context_parallel=2)
for batch in batches:
    cut.accumulate(batch)
assert_plain_gradients(cut, folder, [each for batch in batches for each in batch])

# The weights' way to a worker: gathered on the first rank, and broadcast from there.
gather, weights = Gatherer(ranks, learner.policy.parallel), learner.state()["model"]
gathered = {name: gather(each, torch.bfloat16) for name, each in weights.items()}
expected = {name: whole(each).bfloat16() for name, each in weights.items()}
with nccl_settings():
    channel = Channel(dist.FileStore(store_file, 2), ranks.rank, 2, ranks.device)
if ranks.is_first:
    channel.send(gathered)
else:
    _, arrivals = channel.receive()
    received = dict(arrivals)
    assert {each.device for each in received.values()} == {ranks.device}
    torch.testing.assert_close(received, expected, atol=0, rtol=0, check_device=False)
ranks.barrier()
channel.close()
dist.destroy_process_group()
