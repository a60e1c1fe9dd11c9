"""The sizes of the models that the GPU configs name, as their model cards give them."""

import json

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "head_dim": 128, "max_position_embeddings": 262_144}


def _sizes(width, layers, heads, key_heads):
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
    }


def _experts(key, count, width):
    return {key: count, "num_experts_per_tok": 8, "moe_intermediate_size": width}


_AIR = {"model_type": "glm4_moe", "vocab_size": 151_552, "head_dim": 128, "max_position_embeddings": 131_072}
_AIR |= {
    "intermediate_size": 10_944,
    "first_k_dense_replace": 1,
    "attention_bias": True,
    "partial_rotary_factor": 0.5,
}
_QWEN3_5 = {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248_320,
    "head_dim": 256,
    "max_position_embeddings": 262_144,
}
_QWEN3_5 |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "shared_expert_intermediate_size": 512}

SHAPES = {
    "Qwen/Qwen3-0.6B": _QWEN3
    | _sizes(1024, 28, 16, 8)
    | {"intermediate_size": 3072, "tie_word_embeddings": True},
    "Qwen/Qwen3-8B": _QWEN3 | _sizes(4096, 36, 32, 8) | {"intermediate_size": 12_288},
    "Qwen/Qwen3-30B-A3B-Instruct-2507": (
        _QWEN3 | _sizes(2048, 48, 32, 4) | _experts("num_experts", 128, 768) | {"model_type": "qwen3_moe"}
    ),
    "zai-org/GLM-4.5-Air": _AIR | _sizes(4096, 46, 96, 8) | _experts("n_routed_experts", 128, 1408),
    "Qwen/Qwen3.5-35B-A3B": _QWEN3_5 | _sizes(2048, 40, 16, 2) | _experts("num_experts", 256, 512),
}


def save_shape(folder, name, **changes):
    """A model folder that has nothing but its config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[name] | changes))
    return folder
