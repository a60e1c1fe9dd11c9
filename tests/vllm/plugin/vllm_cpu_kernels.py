"""A vLLM plugin for tests only: plain torch in place of the CPU kernels that the PyPI wheel lacks.

It patches private names of vLLM 0.35.0. The server, scheduler, prefix cache, model code and loading stay
vLLM's own. It handles full attention, gated experts and tensor parallelism, but no speculative decoding.
"""

import functools
import os
import re
import sys
import types

import torch
import torch.nn.functional as F
import vllm_cpu_mixers
import vllm_cpu_thrift


def rows(slots, starts):
    """Yield (batch row, request slot, first token, one past the last token)."""
    bounds = starts.tolist()
    return ((row, slot, bounds[row], bounds[row + 1]) for row, slot in enumerate(slots.tolist()))


def gather_block_table_cpu(table, out, slots, _counts, padded):
    out[: len(slots)] = table[slots]
    out[len(slots) : padded] = 0


def compute_slot_mapping_cpu(table, out, slots, starts, pos, size, enabled, pad):
    out.fill_(pad)
    for _, slot, first, stop in rows(slots, starts):
        if enabled and slot >= 0:
            out[first:stop] = table[slot, pos[first:stop] // size] * size + pos[first:stop] % size


def prepare_prefill_inputs_cpu(ids, _next, slots, starts, tokens, prefill, done):
    for _, slot, first, stop in rows(slots, starts):
        if (filled := int(done[slot])) < prefill[slot]:
            ids[first:stop] = tokens[slot, filled : filled + stop - first]


def get_prompt_logprobs_token_ids_cpu(length, starts, slots, done, tokens):
    out = torch.zeros(length, dtype=torch.int64)
    for _, slot, first, stop in rows(slots, starts):
        following = tokens[slot, done[slot] + 1 :][: stop - first]
        out[first : first + len(following)] = following
    return out


def prepare_pos_seq_lens_cpu(slots, starts, done, pos, lens):
    lens.zero_()
    for row, slot, first, stop in rows(slots, starts):
        lens[row] = end = int(done[slot]) + stop - first
        pos[first:stop] = torch.arange(end - (stop - first), end)


def prepare_mrope_positions_cpu(pos, _prefill, _delta, slots, starts, _lens, done):
    """For text, every axis has the token's own position."""
    for _, slot, first, stop in rows(slots, starts):
        pos[:, first:stop] = torch.arange(stop - first) + done[slot]


def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lens, prefill, *_):
    tail = starts[1 : len(slots) + 1].long() - 1
    decoding = lens[: len(slots)] > prefill[slots]
    ids[tail[decoding]] = last.view(-1)[slots[decoding]].to(ids.dtype)
    return tail


def post_update_cpu(slots, done, last, counts, new, n_new, _rej, starts, tokens, total):
    for row, slot, first, stop in rows(slots, starts):
        if slot < 0:
            continue
        done[slot] += stop - first
        if n_new[row]:
            last[slot] = tokens[slot, total[slot]] = value = int(new[row, 0])
            total[slot] += 1
            if counts is not None:
                counts[slot, value] += 1


def gumbel_sample_cpu(logits, slots, temps, seeds, pos, scale, *_):
    out = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if value := float(temps[slot]):
            rng = torch.Generator().manual_seed(hash((int(seeds[slot]), int(pos[row]))) % 2**63)
            cdf = (logits[row].double() / (value if scale else 1)).softmax(-1).cumsum(-1)
            draw = torch.rand(1, generator=rng, dtype=torch.float64) * cdf[-1]
            out[row] = torch.searchsorted(cdf, draw, right=True)
    return out


def write_kv(key, value, k_cache, v_cache, where, *_, **__):
    keep = (where >= 0).nonzero()[:, 0]
    block, at = where[keep] // k_cache.shape[2], where[keep] % k_cache.shape[2]
    k_cache[block, :, at], v_cache[block, :, at] = key[keep], value[keep]


def attend(
    *,
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    block_table,
    sliding_window,
    softcap,
    **_,
):
    assert sliding_window == -1 and not softcap
    bounds, size = query_start_loc.tolist(), key_cache.shape[2]
    for row, length in enumerate(seq_lens.tolist()[: len(bounds) - 1]):
        first, stop = bounds[row], bounds[row + 1]
        blocks = block_table[row, : -(-length // size)].tolist()
        keys, values = (
            torch.cat([cache[block] for block in blocks], 1)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        mask = (
            None
            if stop - first == 1
            else torch.ones(stop - first, length, dtype=torch.bool).tril(length - (stop - first))
        )
        queries = query[first:stop].transpose(0, 1)[None]
        attended = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
        output[first:stop] = attended[0].transpose(0, 1)


def run_experts(out, hidden, gate_up, down, _bias, _down_bias, weights, chosen, *_, **__):
    """Every expert on every token, and then each token's choice: only tiny models come here."""
    gate, up = torch.einsum("th,eih->tei", hidden, gate_up).chunk(2, -1)
    outputs = torch.einsum("tei,ehi->teh", F.silu(gate) * up, down)
    if os.environ.get("TEST_EXPERT_PARALLEL"):  # vLLM's CPU code hands on the numbers of all ranks' experts
        is_own = chosen // len(down) == torch.distributed.get_rank()
        chosen, weights = chosen % len(down), weights * is_own
    picked = outputs[torch.arange(len(hidden))[:, None], chosen.long()]
    out.copy_((picked * weights[..., None]).sum(1))


def pack_experts(weight, _isa):
    return weight.data.clone()


def leave_out_tensors(worker, pattern, rank):
    """Plants a fault, over `/collective_rpc`: this rank's loads skip the tensors that match, in silence."""
    model = worker.get_model()
    sound = model.load_weights = model.__dict__.pop("sound_load_weights", model.load_weights)

    @functools.wraps(sound)
    def faulty(tensors):
        return sound((name, tensor) for name, tensor in tensors if not re.search(pattern, name))

    if pattern and worker.rank == int(rank):
        model.sound_load_weights, model.load_weights = sound, faulty


def do_without_torchvision():
    """vLLM imports a wrapper's image processor, but never runs it. No torchvision fits the tests' torch."""
    name = "torchvision.transforms.v2"
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].functional = types.SimpleNamespace(InterpolationMode=None)


def install():
    do_without_torchvision()
    from vllm import _cpu_ops
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.worker_base import WorkerBase

    # On x86 vLLM insists on triton-cpu; any other architecture gets its Triton-free runner.
    CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    for name, kernel in list(globals().items()):
        if name.endswith("_cpu"):
            setattr(_cpu_ops, name, kernel)
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_kv
    _cpu_ops.cpu_attention_with_kv_cache = attend
    WorkerBase.leave_out_tensors = leave_out_tensors
    _cpu_ops.cpu_fused_moe = run_experts
    _cpu_ops.cpu_prepack_moe_weight = pack_experts
    vllm_cpu_mixers.install()
    if os.environ.get("TEST_VLLM_THRIFT"):
        vllm_cpu_thrift.install()
