"""The real learner as a single rank, in the test's own process."""

import functools

import msgspec
import pytest

from paceline._core.config.schema import Config
from trainer.learner import Learner
from trainer.model import layers
from trainer.parallel.layout import local
from trainer.ranks import Ranks


@functools.cache
def one_rank():
    return Ranks()


def config_of(folder, run_dir="-", dtype="float32", deltas=False, **trainer):
    tables = {"run": {"dir": str(run_dir)}, "model": {"name": str(folder), "dtype": dtype}}
    tables |= {"trainer": {"max_grad_norm": 1e9} | trainer, "train": {"sampling": {"max_tokens": 50}}}
    return msgspec.convert(tables | {"inference": {"deltas": deltas}}, Config)


def learner_of(folder, **settings):
    return Learner(config_of(folder, **settings), one_rank())


def gradients_of(model):
    return {name: local(each.grad).cpu() for name, each in model.named_parameters() if each.grad is not None}


@pytest.fixture(autouse=True)
def no_failure_to_compile():
    """The trainer would only warn, and go on more slowly."""
    layers._FIRST_FAILURE.has_warned = False
    yield
    assert not layers._FIRST_FAILURE.has_warned, "compiling failed; the captured log says why"
