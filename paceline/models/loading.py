"""Loads a transformers model with tree attention, on the device and in the type that suit this machine."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from paceline.config.schema import ModelConfig
from paceline.models import attention
from paceline.role import Fatal

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def pick_device(gpu_index: int) -> torch.device:
    """A GPU if there are any."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", gpu_index % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def compute_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    if config.dtype == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return getattr(torch, config.dtype)


def load_model(folder: Path, dtype: torch.dtype) -> Any:
    """On the CPU, and in eval mode: dropout would make the trainer's logprobs differ from the sampler's."""
    transformers.logging.disable_progress_bar()
    transformers.AttentionInterface.register(attention.NAME, attention.tree_attention)
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
        _require_plain_attention(config)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=dtype, attn_implementation=attention.NAME, output_loading_info=True
        )
    except ValueError as error:
        raise Fatal(f"transformers cannot load {folder} as a causal language model: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise Fatal(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return model.eval()


def weight_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    """What a checkpoint holds: parameters and persistent buffers, with tied ones under their first name."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return {name: tensor.detach() for name, tensor in first_names.values()}


def _require_plain_attention(config: Any) -> None:
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model_class is None:
        raise Fatal(f"{config.model_type} is not a causal language model")
    other_layers = set(getattr(config.get_text_config(), "layer_types", None) or ()) - _ATTENTION_LAYERS
    if other_layers or getattr(model_class, "_is_stateful", False) or not model_class.is_backend_compatible():
        raise Fatal(
            f"{config.model_type} models are not supported: Paceline needs every layer to use "
            "transformers' attention interface, with full or sliding-window attention"
        )
