"""Whole optimizer steps through the real trainer, beside a plain transformers loop on the same samples.

On a GPU the model has the shape of Qwen3-0.6B; on a CPU, model and batches are small. Weights are random.
With --hybrid it has the proportions of Qwen3.5: three gated delta nets to each attention layer.
docs/benchmarks.md has the set-up.
"""

import argparse
import gc
import json
import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import torch
import transformers

from paceline._core.arrays import count, ints, pack_floats, pack_ints
from paceline._core.config.schema import Config
from paceline._core.wire import Sample
from tests.gpu import small_model
from trainer.learner import Learner
from trainer.ranks import Ranks
from trainer.throughput import memory_gib

ON_GPU = torch.cuda.is_available()
GPU_SHAPE = {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151_936}
GPU_SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
CPU_SHAPE = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 768, "vocab_size": 8192}
CPU_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
# transformers' default Qwen3.5, with an eighth of the layers, of the width and of the heads, which keep their
# sizes. The vocabulary is cut so that the head keeps its share of the work. A GPU gets all the layers, and a
# quarter of the width.
HYBRID_SHAPE = {"num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1536, "vocab_size": 3880}
HYBRID_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256}
HYBRID_SHAPE |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
GPU_HYBRID_SHAPE = {name: 2 * value for name, value in HYBRID_SHAPE.items()}
GPU_HYBRID_SHAPE |= {"num_hidden_layers": 32, "vocab_size": 62_080, "head_dim": 256, "num_key_value_heads": 1}


@dataclass
class Size:
    kind: str
    shape: dict
    shrink: int
    """What every length is divided by."""
    dtype: str

    def tokens(self, length):
        return random.choices(range(self.shape["vocab_size"]), k=max(1, length // self.shrink))


def sample(token_ids, positions):
    zeros, ones = (pack_floats([value] * len(positions)) for value in (-12.0, 1.0))
    return Sample(
        token_ids=pack_ints(token_ids),
        loss_positions=pack_ints(positions),
        logprobs=zeros,
        temperatures=ones,
        advantage=random.choice([-1.0, 1.0]),
    )


def long_sequences(tokens):
    return [sample(ids, range(1, len(ids))) for ids in (tokens(16_384), tokens(16_384))]


def groups(tokens, reply_length=256):
    prompts = [tokens(2048) for _ in range(4)]
    sequences = [(prompt + tokens(reply_length), len(prompt)) for prompt in prompts for _ in range(8)]
    return [sample(ids, range(start, len(ids))) for ids, start in sequences]


def longer_replies(tokens):
    return groups(tokens, 1024)


def ragged_episodes(tokens):
    samples = []
    for prompt in [tokens(random.randint(500, 2500)) for _ in range(4)]:
        for _ in range(8):
            ids, positions = list(prompt), []
            for turn in range(random.randint(1, 5)):
                ids += tokens(random.randint(20, 400)) if turn else []
                reply = tokens(random.randint(20, 200))
                positions += range(len(ids), len(ids) + len(reply))
                ids += reply
            samples.append(sample(ids, positions))
    return samples


def paceline_step(folder, ranks, dtype, compiles):
    tables = {
        "run": {"dir": "-"},
        "model": {"name": folder, "dtype": dtype},
        "trainer": {"compile": compiles},
    }
    config = msgspec.convert(tables, Config)
    learner = Learner(config, ranks)

    def step(samples):
        for (batch,) in learner.balancer.last_rounds(samples):
            learner.accumulate(batch)
        return learner.step(1e-6).memory_gib

    return step


def plain_step(folder, ranks, dtype, recomputes):
    """Autocast, SDPA and fused AdamW, with logits only where there is loss. A group goes in fours."""
    model = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        .to(ranks.device)
        .train()
    )
    if recomputes:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step(samples):
        size = 4 if len({each.loss_positions for each in samples}) == 1 and len(samples) > 2 else 1
        for batch in (samples[start : start + size] for start in range(0, len(samples), size)):
            ids = torch.tensor([ints(each.token_ids).tolist() for each in batch], device=ranks.device)
            positions = torch.tensor(ints(batch[0].loss_positions).tolist(), device=ranks.device)
            with torch.autocast(ranks.device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
                logits = model(ids, logits_to_keep=positions - 1, use_cache=False).logits
            torch.nn.functional.cross_entropy(
                logits.flatten(0, 1).float(), ids[:, positions].flatten()
            ).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return memory_gib(ranks.device)

    return step


def measure(step, work, steps):
    """Sample tokens per second, the peak GiB, and the graphs compiled after two steps of warm-up."""
    random.seed(0)
    rates, memory, graphs = [], [], []
    for _ in range(2 + steps):
        samples, started = work(), time.perf_counter()
        memory.append(step(samples))
        if ON_GPU:
            torch.cuda.synchronize()
        rates.append(sum(count(each.token_ids) for each in samples) / (time.perf_counter() - started))
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    return statistics.median(rates[2:]), max(memory[2:]), graphs[-1] - graphs[1]


def rows(size, works, steps, compiles):
    """The trainer goes first, so that its peak memory holds nothing of the plain loop's."""
    ranks = Ranks()
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.for_model(size.kind, **size.shape | {"tie_word_embeddings": True})
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        step = paceline_step(folder, ranks, size.dtype, compiles)
        ours = [measure(step, partial(work, size.tokens), steps) for work in works]
        for work, (rate, memory, graphs) in zip(works, ours, strict=True):
            del step
            gc.collect()
            row = {"work": work.__name__, "tokens_per_s": rate, "memory_gib": memory, "new_graphs": graphs}
            step = plain_step(folder, ranks, size.dtype, ON_GPU and work is long_sequences)
            try:
                plain, plain_memory, _ = measure(step, partial(work, size.tokens), steps)
                row |= {"plain_tokens_per_s": plain, "plain_memory_gib": plain_memory, "ratio": rate / plain}
            except torch.OutOfMemoryError:
                pass  # its whole logits need tens of GiB
            yield row


def described(row):
    ours = "{work:<16}{tokens_per_s:8.0f} tokens/s in {memory_gib:.1f} GiB, {new_graphs} new graphs; "
    plain = "plain loop {plain_tokens_per_s:.0f} tokens/s in {plain_memory_gib:.1f} GiB; ratio {ratio:.2f}"
    return (ours + (plain if "ratio" in row else "the plain loop ran out of memory")).format(**row)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--compile", action="store_true", default=None, help="on a CPU too")
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--hybrid", action="store_true", help="with recurrent layers")
    models.add_argument("--tiny", action="store_true", help="in bfloat16, and too small to measure anything")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    args = parser.parse_args()
    kind, shape = "qwen3", GPU_SHAPE if ON_GPU else CPU_SHAPE
    works = [long_sequences, groups, ragged_episodes]
    if args.hybrid:
        kind, shape = "qwen3_5_text", GPU_HYBRID_SHAPE if ON_GPU else HYBRID_SHAPE
        works = [groups, longer_replies, ragged_episodes]
    size = Size(kind, shape, 1, "bfloat16") if ON_GPU else Size(kind, shape, 8, "float32")
    if args.tiny:
        size = Size("qwen3", small_model.SHAPE, 64, "bfloat16")
    transformers.logging.disable_progress_bar()
    done = []
    for row in rows(size, works, args.steps, args.compile):
        print(described(row), flush=True)
        done.append(row)
        if args.json:
            args.json.write_text(json.dumps(done))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
