"""Tensor names in the checkpoints of an earlier release, which took some text models out of their wrapper."""

import re
from collections.abc import Container
from typing import Any

_WRAPPERS_PART = re.compile(r"\b(language|text)_model\.")


def under_stored_names(state: dict[str, Any], stored: Container[str]) -> dict[str, Any]:
    """The learner's state, with the same live tensors, named as in the checkpoint with these keys."""
    if all(f"model.{name}" in stored for by_name in state.values() for name in by_name):
        return state
    return {
        part: {_WRAPPERS_PART.sub("", name, count=1): value for name, value in by_name.items()}
        for part, by_name in state.items()
    }
