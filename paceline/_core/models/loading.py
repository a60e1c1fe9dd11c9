"""Loads a transformers model with tree attention, on the device and in the type that suit this machine."""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paceline._core.errors import FatalError
from paceline._core.model_description import (
    QUANTIZATION_KEYS,
    BadCheckpoint,
    end_token_ids,
    fix_long_rope,
    rope_tables,
)
from paceline._core.models.checkpoint.hub_layout import HubLayout
from paceline._core.models.checkpoint.quantization import PlainTensors
from paceline._core.models.logits import give_float32_logits
from paceline._core.models.trees.fast_path import attention_for
from paceline._core.models.wrappers import model_class, without_towers

log = logging.getLogger(__name__)

_DRAWS = (nn.init.normal_, nn.init.kaiming_uniform_, Tensor.normal_)
_BIDIRECTIONAL: dict[str, tuple[object, ...]] = {
    "is_causal": (False,),
    "use_bidirectional_attention": (True, "all"),
}


def pick_device(gpu_index: int) -> torch.device:
    """Selects and returns a GPU if there are any, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", gpu_index % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def load_model(folder: Path, dtype: torch.dtype, max_length: int = 0) -> Any:
    """Loads onto the CPU, in eval mode: dropout would make trainer's and sampler's logprobs differ."""
    transformers.logging.disable_progress_bar()
    empty = empty_model(folder, max_length)
    tensors, layout = open_checkpoint(folder, empty, dtype)
    carried = set(layout.carried)
    try:
        model = without_towers(type(empty)).from_pretrained(
            None,
            state_dict={name: tensors[name] for name in tensors if name not in carried},
            config=empty.config,
            dtype=dtype,
            attn_implementation=empty.config._attn_implementation,
        )
    except RuntimeError as error:
        raise FatalError(f"transformers cannot load {folder}: {error}") from error
    model.generation_config.eos_token_id = end_token_ids(folder)
    give_float32_logits(model)
    return model.eval()


def empty_model(folder: Path, max_length: int = 0) -> Any:
    """The model in float32, with its parameters on the meta device. Buffers are real.

    `max_length` is the run's, which some kinds of RoPE depend on.
    """
    config = _read_config(folder)
    _settle_rope(folder, config.get_text_config(), max_length)
    declared, implementation = model_class(config), attention_for(config)
    if declared.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    try:
        with _meta_parameters():
            model = without_towers(declared)._from_config(
                config, dtype=torch.float32, attn_implementation=implementation
            )
    except ImportError as error:
        raise FatalError(f"transformers cannot build the model of {folder}: {error}") from error
    give_float32_logits(model)
    return model.eval()


def open_checkpoint(
    folder: Path, model: Any, dtype: torch.dtype = torch.float32
) -> tuple[PlainTensors, HubLayout]:
    """The checkpoint's tensors, and what becomes of each in this model. Only headers are read."""
    try:
        tensors = PlainTensors(folder, dtype)
        layout = HubLayout(folder, model, tensors.headers)
    except BadCheckpoint as error:
        raise FatalError(str(error)) from error
    if tensors.is_quantized:
        log.info("%s is quantized, so its weights are dequantized as they load", folder)
    if names := layout.carried:
        log.info("%d tensors, such as %s, play no part in text, and stay as they are", len(names), names[0])
    return tensors, layout


def widest_layer(model: Any) -> Any:
    """The config to estimate sizes by. In Gemma 4, layers differ in the size of their heads."""
    text_config = model.config.get_text_config()
    if not text_config.is_heterogeneous:
        return text_config
    return max(text_config.per_layer_config, key=lambda layer: getattr(layer, "head_dim", None) or 0)


def attention_shape(config: Any) -> tuple[int, int, int]:
    """The query heads, the key and value heads, and a head's size. Without attention there are 0 heads."""
    heads = getattr(config, "num_attention_heads", 0)
    size = getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1)
    return heads, getattr(config, "num_key_value_heads", None) or heads, size


def has_experts(model: Any) -> bool:
    return any("experts" in name for name, _ in model.named_parameters())


def weight_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    """What a checkpoint holds: parameters and persistent buffers, with tied ones under their first name."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return {name: tensor.detach() for name, tensor in first_names.values()}


def _read_config(folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
    except ValueError as error:
        raise FatalError(f"transformers cannot load {folder}: {error}") from error
    text_config = config.get_text_config()
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
    signs = dict(_BIDIRECTIONAL)
    if is_encoder and not getattr(config, "causal", False):  # XLM's word for is_decoder
        signs["is_decoder"] = (False, None)
    for flag, values in signs.items():
        if vars(text_config).get(flag) in values:
            raise FatalError(f"{folder} is not a causal language model: by its {flag}, tokens see later ones")
    if other_file := getattr(config, "transformers_weights", None):
        raise FatalError(
            f"{folder} names {other_file} as its transformers_weights; only model*.safetensors are read"
        )
    for table, key in itertools.product((config, text_config), QUANTIZATION_KEYS):
        vars(table).pop(key, None)  # transformers gets plain weights from us
    return config


def _settle_rope(folder: Path, text_config: Any, max_length: int) -> None:
    """Some kinds of RoPE change with the longest sequence in a pass, and so with a sequence's neighbours."""
    if fix_long_rope(vars(text_config), max_length):
        log.warning("with model.max_length = %d, LongRoPE's long factors apply at every length", max_length)
    for rope in rope_tables(vars(text_config)):
        grows = rope.get("rope_type") == "dynamic" and not rope.get("alpha")
        if grows and max_length > (context := text_config.max_position_embeddings):
            raise FatalError(f"{folder} has dynamic RoPE, so model.max_length must be at most {context}")


@contextlib.contextmanager
def _meta_parameters() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _MetaMatrices():  # type: ignore[arg-type]
        yield


class _MetaMatrices(TorchFunctionMode):
    """Keeps torch's own layers from allocating their weights, and from drawing values that have no place.

    With huge pages an allocation is not free, and a draw on the meta device is slow Python.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DRAWS and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        is_from_a_layer = func is torch.empty and kwargs == {"device": None, "dtype": None}
        if is_from_a_layer and isinstance(args[0], tuple) and len(args[0]) == 2:
            return func(*args, device="meta")
        return func(*args, **kwargs or {})
