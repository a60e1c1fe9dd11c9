"""The experts that a worker chose, as vLLM reports them: an `.npy` file of [tokens, layers, k].

It covers the tokens from `routed_experts_prompt_start` up to the last but one, since the last sampled token
has not been through the model.
"""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.protocol import ROUTED_EXPERTS_FLAG, Choice


class BadRouting(Exception):
    """A reply lacks the routing that router replay needs. The message follows the worker's name."""

    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding}; trainer.router_replay needs this model served by vLLM with {ROUTED_EXPERTS_FLAG}, "
            "or by a `paceline worker` whose config has the key"
        )


def encode_routing(experts: NDArray[Any]) -> bytes:
    file = io.BytesIO()
    np.save(file, experts, allow_pickle=False)
    return file.getvalue()


def read_routing(choice: Choice, tokens: int) -> NDArray[Any]:
    """Raises `BadRouting` unless the reply has the routing of so many tokens."""
    if choice.routed_experts is None:
        raise BadRouting("returns no routed experts")
    try:
        experts = np.lib.format.read_array(io.BytesIO(choice.routed_experts), allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise BadRouting(f"returns routed experts that cannot be read ({error})") from None
    if experts.dtype.kind not in "iu" or experts.ndim != 3 or len(experts) != tokens:
        found = f"{experts.dtype} of shape {list(experts.shape)}"
        raise BadRouting(f"returns routed experts as {found}, not as integers of [{tokens}, layers, k]")
    return experts
