"""What a rank reads as it starts."""

import pytest
import torch

from paceline._core.models.loading import empty_model, weight_tensors
from paceline._core.runfolder.layout import RunFolder
from tests.support.families import save_family
from tests.support.learners import config_of, learner_of, one_rank
from trainer.checkpoints import Checkpoints
from trainer.learner import Learner
from trainer.model.base_weights import BaseWeights


class CountingCopies(torch.overrides.TorchFunctionMode):
    """Counts the values that are copied out of these tensors."""

    def __init__(self, sources):
        super().__init__()
        self.values, self._storages = 0, {each.untyped_storage().data_ptr() for each in sources}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.copy_ and args[1].untyped_storage().data_ptr() in self._storages:
            self.values += args[1].numel()
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5_moe"])
def test_rows_are_read_without_the_rest_of_their_tensor(tmp_path, family):
    model = empty_model(save_family(tmp_path, family))
    weights = BaseWeights(tmp_path, model)
    for name, tensor in weight_tensors(model).items():
        rows = range(len(tensor) // 4, len(tensor) // 2)
        own = torch.empty(len(rows), *tensor.shape[1:])
        with CountingCopies(weights._files.values()) as copied:
            weights.read_rows(name, tensor, rows, own)
        assert copied.values == own.numel(), name
        assert torch.equal(own, weights.read(name, tensor)[rows.start : rows.stop]), name


def test_a_resume_reads_each_tensor_once_and_none_from_the_base_model(tmp_path, tiny_model, monkeypatch):
    checkpoints, first = Checkpoints(RunFolder(tmp_path), one_rank(), keep=1), learner_of(tiny_model)
    checkpoints.save(first.state(), 1)
    parts = []

    def restore(state):
        parts.extend(state)
        checkpoints.load(state, 1)

    monkeypatch.delattr(BaseWeights, "read_rows")
    resumed = Learner(config_of(tiny_model), one_rank(), restore)
    assert parts == ["model", "optimizer"]
    torch.testing.assert_close(resumed.state(), first.state(), atol=0, rtol=0)


def test_an_empty_model_never_allocates_its_matrices(tiny_model):
    sizes = []

    def note(module, name, parameter):
        if parameter is not None and not parameter.is_meta:
            sizes.append(parameter.ndim)

    with torch.nn.modules.module.register_module_parameter_registration_hook(note):
        model = empty_model(tiny_model)
    assert set(sizes) == {1}
    assert all(each.is_meta for each in model.parameters()) and not any(
        each.is_meta for each in model.buffers()
    )
