"""Runs inside vLLM's workers, by `--worker-extension-cls`. Importing it registers our transfer backend.

No call raises. vLLM stops reading replies at the first rank that fails, and the other ranks' replies would
then answer the wrong calls for good. So failures come back as values.
"""

import contextlib
import functools
import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1
from vllm.distributed.weight_transfer.base import (
    ParamMeta,
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, plan_loads, start_reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from inference.protocol import BACKEND, Coverage, Outcome, RankFacts, Rendezvous
from inference.transfer.load_check import Destination, Destinations, TensorSpec
from inference.transfer.receiver import Receiver
from inference.vllm.reloading import Reloads

log = logging.getLogger(__name__)

_receiver = Receiver()


class Extension:
    """vLLM mixes this into its worker class, and `/collective_rpc` reaches the methods."""

    def paceline_facts(self: Any) -> RankFacts:
        facts = _receiver.facts(self.device, _has_backend(self), _is_quantized(self))
        facts["lasting_caches"] = _lasting_caches()
        return facts

    def paceline_stage(self: Any, weights_path: str) -> Outcome:
        return _attempt(lambda: _receiver.stage(weights_path, _is_quantized(self)))

    def paceline_load(self: Any, weights_path: str) -> Outcome:
        return _attempt(lambda: _load_files(self, weights_path))

    def paceline_expect_patches(self) -> None:
        _receiver.patches.expect()

    def paceline_stage_patches(self: Any, order: str) -> Outcome:
        return _attempt(lambda: _receiver.patches.stage(order, _receiver.received, lambda: _own_model(self)))

    def paceline_apply_patches(self: Any, order_id: str) -> Outcome:
        return _attempt(lambda: _apply_patches(self, order_id))

    def paceline_verify_patches(self) -> Outcome:
        return _attempt(_receiver.patches.verify)

    def paceline_outcome(self: Any) -> Outcome:
        """The outcome of the backend's last call."""
        return self.weight_transfer_engine.outcome

    def paceline_abandon(self: Any) -> None:
        """Ends an update that was left open. Only an error makes vLLM do that."""
        with contextlib.suppress(RuntimeError):
            self.update_weights({"abandon": True})

    def paceline_received(self) -> list[str | None]:
        return [_receiver.received]

    def paceline_coverage(self) -> Coverage:
        return _receiver.coverage()

    def paceline_fingerprint(self: Any) -> list[str | None]:
        return [_receiver.fingerprint(self.get_model().named_parameters())]


@dataclass
class _InitInfo(WeightTransferInitInfo):
    host: str
    port: int
    size: int
    on_gpu: bool


@dataclass
class _UpdateInfo(WeightTransferUpdateInfo):
    abandon: bool = False
    folder: str | None = None
    order_id: str | None = None
    """Of staged patches. With neither this nor a folder, the tensors come by broadcast."""


class _Backend(WeightTransferEngine):
    """Our weight transfer backend.

    The receiver checks a load before `finish_weight_update`, which may lay tensors out anew for the kernels.
    """

    init_info_cls, update_info_cls = _InitInfo, _UpdateInfo
    supports_draft_weight_update = False
    outcome = Outcome(error=None, is_done=True)
    is_in_place = False
    """Whether the update under way needs none of vLLM's loaders."""

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        parallel = self.parallel_config
        rank = parallel.data_parallel_index * parallel.world_size + parallel.rank
        rendezvous = Rendezvous(
            host=init_info.host, port=init_info.port, size=init_info.size, on_gpu=init_info.on_gpu
        )
        self.outcome = _attempt(lambda: _receiver.join(rendezvous, rank, self.device))

    def start_weight_update(self) -> None:
        self._reloads.start(self.is_in_place)

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        if update_info.abandon:
            raise RuntimeError("abandoned")
        if update_info.order_id:
            _receiver.apply_patches(update_info.order_id, self.model.load_weights)
            for name in self._parameter_names:  # or vLLM would miss those patched in place
                mark_loaded(self.model, name)
        elif update_info.folder:
            _receiver.load_files(
                update_info.folder, self._locate, self.model.load_weights, _is_quantized(self)
            )
        else:
            self.outcome = _attempt(lambda: _receiver.load_broadcast(self._locate, self.model.load_weights))

    @functools.cached_property
    def _reloads(self) -> Reloads:
        model = self.model
        return Reloads(
            model, lambda: start_reload(model), lambda: finish_reload(model, self.model_config, self.device)
        )

    @functools.cached_property
    def _parameter_names(self) -> list[str]:
        return [name for name, _ in self.model.named_parameters()]

    def _locate(self, specs: list[TensorSpec]) -> Destinations:
        """vLLM fuses and shards tensors, and traces its own loader to tell where each part goes."""
        declared = [ParamMeta(spec.name, spec.dtype, spec.shape) for spec in specs]
        try:
            with _WithoutViewAs():
                plan = plan_loads(self.model, declared)
        except RuntimeError as error:  # as with quantization or offloading
            log.warning("loads cannot be checked exactly: %s", error)
            return {}
        padded = [each for each in self.model.parameters() if getattr(each, "fill_on_reload", False)]
        erased = {each.untyped_storage().data_ptr() for each in padded}

        def destination(box: Any, live: Tensor) -> Destination:
            part = tuple(slice(*ends) for ends in box)
            return Destination(part, live, is_erased=live.untyped_storage().data_ptr() in erased)

        return {
            spec.name: [destination(box, live) for box, live in parts]
            for spec in specs
            if (parts := plan.get_dest(spec.name)) is not None
        }

    def finish_weight_update(self) -> None:
        self._reloads.finish()

    def shutdown(self) -> None:
        _receiver.leave()


class _WithoutViewAs(TorchFunctionMode):
    """vLLM traces `view` but not `view_as`, which its loader for recurrent layers calls."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view_as and not kwargs:
            return args[0].view(args[1].shape)
        return func(*args, **kwargs or {})


def _has_backend(worker: Any) -> bool:
    transfer = worker.vllm_config.weight_transfer_config
    return bool(transfer and transfer.backend == BACKEND)


def _lasting_caches() -> list[str]:
    """vLLM reports success for a KV connector that has no way to reset, such as LMCache's."""
    if not has_kv_transfer_group():
        return []
    connector = get_kv_transfer_group()
    kinds = [type(part) for part in getattr(connector, "_connectors", [connector])]
    return [kind.__name__ for kind in kinds if kind.reset_cache is KVConnectorBase_V1.reset_cache]


def _is_quantized(worker_or_backend: Any) -> bool:
    """Whether vLLM was started from a quantized checkpoint."""
    return bool(getattr(worker_or_backend.model_config.hf_config, "quantization_config", None))


def _load_files(worker: Any, folder: str) -> None:
    if not _has_backend(worker):  # then vLLM cannot tell where tensors go
        _receiver.load_files(folder, lambda specs: {}, worker.reload_weights, _is_quantized(worker))
        return
    _update(worker, folder=folder)


def _apply_patches(worker: Any, order_id: str) -> None:
    backend = worker.weight_transfer_engine
    backend.is_in_place = _receiver.patches.are_in_place
    try:
        _update(worker, order_id=order_id)
    finally:
        backend.is_in_place = False


def _update(worker: Any, **update_info: str) -> None:
    worker.start_weight_update()
    worker.update_weights(update_info)  # if this raises, vLLM ends the update
    worker.finish_weight_update()


def _own_model(worker: Any) -> Path:
    """The folder that vLLM was started from."""
    name, revision = worker.model_config.model, worker.model_config.revision
    return Path(
        name if Path(name).is_dir() else snapshot_download(name, revision=revision, local_files_only=True)
    )


def _attempt(work: Callable[[], Outcome | bool | None]) -> Outcome:
    try:
        result = work()
        return result if isinstance(result, dict) else Outcome(error=None, is_done=result is not False)
    except Exception as error:
        traceback.print_exc()
        return Outcome(error=f"{type(error).__name__}: {error}", is_done=False)


WeightTransferEngineFactory.register_engine(BACKEND, _Backend)
