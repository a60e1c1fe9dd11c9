"""A tiny random checkpoint of each family that people train, laid out as its makers release it.

Windows, chunks, compression and top-k are all under 10 tokens, so a sequence of 20 meets every one.
"""

import json
import re
import shutil
from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import load_file

from tests.renderer import stand_ins
from tests.renderer.templates import HERMES
from tests.support.checkpoints import edit_json, edit_tensors, with_mxfp4_experts
from tests.support.models import SIZES, VOCABULARY, model_config
from tests.support.tiktoken_files import convert_to_tiktoken


@dataclass(frozen=True)
class Family:
    text: dict  # the language model's config, over SIZES
    wrapper: dict | None = None  # the rest of the wrapper's config
    steps: list = field(default_factory=list)  # from what transformers saves to what is released
    fused_experts: bool = False  # stored as the model holds them, and not one by one


def with_mtp_module(folder):
    """A head for multi-token prediction, under `mtp.`."""
    added = {"mtp.fc.weight": torch.randn(32, 64), "mtp.layers.0.input_layernorm.weight": torch.randn(32)}
    edit_tensors(folder, lambda tensors: tensors.update(added))


def with_mtp_layer(folder):
    """A head for multi-token prediction, stored as one more layer."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text["num_nextn_predict_layers"] = 1
    edit_json(folder / "config.json", **config)
    last, extra = (f"layers.{text['num_hidden_layers'] - back}." for back in (1, 0))

    def change(tensors):
        for name in [name for name in tensors if last in name]:
            tensors[name.replace(last, extra)] = tensors[name].flip(0)
        prefix = name.partition(last)[0] + extra
        tensors[prefix + "eh_proj.weight"] = torch.randn(32, 64)
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            tensors[f"{prefix}{norm}.weight"] = torch.randn(32)

    edit_tensors(folder, change)


def with_smaller_queries(folder):
    """Gemma 4 leaves the scaling of scores to its norms. At 1, its softmax would magnify rounding errors."""
    edit_tensors(folder, lambda tensors: [tensors[name].mul_(0.25) for name in tensors if "q_norm" in name])


def without_model_prefix(folder):
    def change(tensors):
        for name in list(tensors):
            renamed = re.sub("^embed_tokens", "embed", name.removeprefix("model."))
            tensors[renamed.replace("hc_head.hc_", "hc_head_")] = tensors.pop(name)

    edit_tensors(folder, change)


def in_fp8(pattern, scale="weight_scale_inv"):
    """The weights whose names match get one scale for each block of 8 by 8."""

    def change(tensors):
        for name in [name for name in tensors if re.search(rf"({pattern})\.weight$", name)]:
            rows, columns = tensors[name].shape
            blocks = tensors[name].view(rows // 8, 8, columns // 8, 8)
            scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
            tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).view(rows, columns)
            tensors[name.removesuffix("weight") + scale] = scales[:, 0, :, 0].contiguous()

    def step(folder):
        settings = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [8, 8],
        }
        edit_json(edit_tensors(folder, change) / "config.json", quantization_config=settings)

    return step


def with_fp4_experts(folder):
    """Two values a byte, and a power of two for each 32 of a row."""

    def change(tensors):
        for name in [name for name in tensors if re.search(r"\.experts\..*weight$", name)]:
            rows, columns = tensors[name].shape
            tensors[name] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            scales = torch.randint(-5, -2, (rows, columns // 32)).float().exp2()
            tensors[name.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)

    edit_json(edit_tensors(folder, change) / "config.json", expert_dtype="fp4")


def with_int4_experts(folder):
    """As compressed-tensors packs them: eight values a word, and here a scale for each word."""

    def change(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            rows, columns = tensors.pop(name).shape
            tensors[f"{name}_packed"] = torch.randint(
                -(2**31), 2**31, (rows, columns // 8), dtype=torch.int32
            )
            tensors[f"{name}_scale"] = torch.rand(rows, columns // 8) / 10
            tensors[f"{name}_shape"] = torch.tensor([rows, columns], dtype=torch.int32)

    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 8}
    config = json.loads((edit_tensors(folder, change) / "config.json").read_text())
    config["text_config"]["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    edit_json(folder / "config.json", **config)


UNTIED = {"tie_word_embeddings": False}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
QWEN3_5 = DELTA_NET | {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": MROPE | {"partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
QWEN4 = QWEN3_5 | {"hc_count": 2, "hc_lowrank": 8, "indexer_n_heads": 32, "indexer_head_dim": 16}
QWEN4 |= {"indexer_budget": 6, "indexer_compress_ratio": 2}
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 2}
QWEN_EXPERTS = UNTIED | {"num_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
EXPERTS = UNTIED | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DENSE_FIRST = EXPERTS | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "head_dim": 8}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
INDEXER = {"index_topk": 6, "index_head_dim": 16, "index_n_heads": 32}  # with few heads, scores tie at zero
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
IMAGE, VIDEO, VISION_START, VISION_END = range(VOCABULARY - 4, VOCABULARY)
MEDIA = {"image_token_id": IMAGE, "video_token_id": VIDEO}
MARKED_MEDIA = MEDIA | {"vision_start_token_id": VISION_START, "vision_end_token_id": VISION_END}
QWEN_WRAPPER = MARKED_MEDIA | {"vision_config": QWEN_TOWER | {"patch_size": 4, "num_position_embeddings": 4}}

FAMILIES = {
    "qwen3": Family({}),
    "qwen3_5": Family(QWEN3_5, QWEN_WRAPPER, [with_mtp_module]),
    "qwen3_5_moe": Family(QWEN3_5 | QWEN_EXPERTS, QWEN_WRAPPER, [with_mtp_module], fused_experts=True),
    "qwen3_vl": Family(
        {"rope_parameters": MROPE | {"mrope_section": [6, 5, 5]}},
        QWEN_WRAPPER | {"vision_config": QWEN_WRAPPER["vision_config"] | {"deepstack_visual_indexes": [0]}},
    ),
    "qwen4": Family(QWEN4 | UNTIED, QWEN_WRAPPER, [with_mtp_module]),
    "qwen4_moe": Family(QWEN4 | QWEN_EXPERTS | NGRAMS, QWEN_WRAPPER, [with_mtp_module]),
    "nemotron_h": Family(
        EXPERTS
        | {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "num_hidden_layers": 4}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 8}
        | {"moe_shared_expert_intermediate_size": 16},
        steps=[with_mtp_module],
    ),
    "glm4_moe": Family(DENSE_FIRST | {"attention_bias": True, "use_qk_norm": True}, steps=[with_mtp_layer]),
    "glm_moe_dsa": Family(DENSE_FIRST | LATENT | INDEXER, steps=[with_mtp_layer]),
    "glm5_next": Family(
        EXPERTS
        | LATENT
        | INDEXER
        | {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "sparse"]}
        | {
            "qk_rope_head_dim": 0,
            "linear_head_dim": 8,
            "linear_num_heads": 4,
            "hc_mult": 2,
            "index_kpool": 2,
        },
        MEDIA | {"vision_config": QWEN_TOWER | {"patch_size": 4, "projection_intermediate_size": 16}},
        [with_mtp_layer],
    ),
    "deepseek_v3": Family(
        DENSE_FIRST
        | LATENT
        | {"n_group": 2, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        steps=[with_mtp_layer, in_fp8("(?<!eh)_proj|_proj_with_mqa")],
    ),
    "deepseek_v4": Family(
        EXPERTS
        | INDEXER
        | {
            "layer_types": [
                "sliding_attention",
                "compressed_sparse_attention",
                "heavily_compressed_attention",
            ]
        }
        | {"mlp_layer_types": ["hash_moe", "moe", "moe"], "num_hidden_layers": 3}
        | {"intermediate_size": 32, "moe_intermediate_size": 32}
        | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}}
        | {"num_key_value_heads": 1, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8, "hc_mult": 2}
        | {"sliding_window": 6, "index_topk": 2, "partial_rotary_factor": 0.25},
        steps=[
            without_model_prefix,
            with_mtp_module,
            in_fp8(r"\.(shared_experts\.w[123]|wq_[ab]|wo_[ab]|attn\.wkv)", "scale"),
        ],
    ),
    "kimi_k25": Family(
        DENSE_FIRST | LATENT | {"model_type": "kimi_k2"},
        MARKED_MEDIA
        | {"vision_config": TOWER | {"patch_size": 4, "pos_emb_height": 2, "pos_emb_width": 2}}
        | {"projection_hidden_size": 16},
        [without_model_prefix, with_int4_experts, convert_to_tiktoken],
    ),
    "mistral3": Family(
        {"model_type": "ministral3"}
        | {"rope_parameters": YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.1}},
        {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 4}}
        | {"image_token_index": IMAGE},
    ),
    "gpt_oss": Family(
        UNTIED
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6, "rope_parameters": YARN},
        steps=[with_mxfp4_experts],
    ),
    "gemma4": Family(
        {
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
        }
        | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 6, "final_logit_softcapping": 5.0}
        | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8, "pad_token_id": 0},
        MEDIA
        | {"vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}},
        [with_smaller_queries],
    ),
}


def save_family(folder, name, seed=0, **changes):
    """Writes the checkpoint and a tokenizer. `changes` go to the language model's config."""
    family = FAMILIES[name]
    shutil.copytree(stand_ins.folder(HERMES), folder, dirs_exist_ok=True)
    (end,) = stand_ins.encode(HERMES, HERMES.eos_token)
    settings = (
        SIZES | {"eos_token_id": end, "bos_token_id": None, "pad_token_id": None} | family.text | changes
    )
    auto = transformers.AutoModelForCausalLM
    if family.wrapper:
        auto = transformers.AutoModelForImageTextToText
        settings = family.wrapper | {
            "text_config": settings,
            "tie_word_embeddings": settings["tie_word_embeddings"],
        }
        for file in ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"):
            (folder / file).write_text(json.dumps({"patch_size": 4}))
    torch.manual_seed(seed)
    model = auto.from_config(model_config(name, **json.loads(json.dumps(settings))))
    randomize_constants(model)
    model.save_pretrained(folder, save_original_format=not family.fused_experts)
    for step in family.steps:
        step(folder)
    return folder


@torch.no_grad()
def randomize_constants(model):
    """Norms, biases, sinks and routing tables start as ones or zeros, whose loss would not show."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(
                torch.rand(len(tensor), model.config.n_routed_experts).argsort()[:, : tensor.shape[1]]
            )
        elif name.endswith("A_log"):  # a slow decay, so that a state which leaks is seen
            tensor.uniform_(-3, 0)
        elif tensor.is_floating_point() and (tensor == tensor.flatten()[0]).all():
            tensor += 0.2 * torch.randn_like(tensor)


def load_plain(folder, **options):
    """The checkpoint's own class, as plain transformers loads it: float32, eager and dequantized."""
    config = json.loads((folder / "config.json").read_text())
    if settings := config.get("quantization_config"):
        kind = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}[
            settings["quant_method"]
        ]
        options["quantization_config"] = kind(dequantize=True)
    declared = getattr(transformers, config["architectures"][0])
    if config.get("text_config", {}).pop("quantization_config", None):
        options |= {"config": declared.config_class(**config), "state_dict": _unpack_int4(folder)}
        folder = None
    return declared.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options)


def _unpack_int4(folder):
    """transformers leaves this to the compressed-tensors library."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]:
        packed, scales, _ = (tensors.pop(f"{name}_{part}") for part in ("packed", "scale", "shape"))
        values = (packed[..., None] >> torch.arange(0, 32, 4) & 15) - 8
        tensors[name] = (values * scales[..., None]).flatten(1)
    return tensors


def plain_family(folder):
    """The reference, for `tests.support.models.plain_logprobs`."""
    return load_plain(folder).float().eval()  # MXFP4 is dequantized to bfloat16, whatever was asked for
