"""Decides and records. It never imports torch, and runs user code only in its runners.

The names here are the Python API for runs, which docs/python.md describes. All else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.api import ConfigError, Run, RunFailed, start_run

__all__ = ["ConfigError", "Run", "RunFailed", "start_run"]


def __getattr__(name: str) -> Any:
    """Loads the API on first use, since every role imports this package."""
    if name in __all__:
        return getattr(importlib.import_module("orchestrator.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
