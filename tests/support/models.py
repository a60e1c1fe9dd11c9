"""Tiny random models, and what plain transformers computes with them."""

import shutil

import pytest
import torch
import transformers

from tests.renderer import stand_ins
from tests.renderer.templates import HERMES

VOCABULARY = 320
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # the least that vLLM takes on a CPU
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,  # far from uniform, so that other weights give other logprobs
    "tie_word_embeddings": True,
}
transformers.logging.disable_progress_bar()


def model_config(kind, **settings):
    """Skips the test if an older transformers than the pinned one lacks this kind of model."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.importorskip("transformers", minversion="5.27")
    return transformers.AutoConfig.for_model(kind, **settings)


def save_tiny_model(folder, seed=0, kind="llama", **changes):
    shutil.copytree(stand_ins.folder(HERMES), folder, dirs_exist_ok=True)
    (end,) = stand_ins.encode(HERMES, HERMES.eos_token)
    tokens = {"eos_token_id": end, "bos_token_id": None, "pad_token_id": None}
    torch.manual_seed(seed)
    config = model_config(kind, **SIZES | tokens | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def plain_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def plain_logprobs(model, prompt, sampled, temperature=1.0):
    """Of each sampled token, from one unpacked forward pass. Greedy tokens have raw ones."""
    logits = model(torch.tensor([[*prompt, *sampled]])).logits[0, len(prompt) - 1 : -1]
    return (logits / (temperature or 1.0)).log_softmax(-1)[range(len(sampled)), sampled]
