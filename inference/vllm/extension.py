"""Runs inside vLLM's workers, by `--worker-extension-cls`. Importing it registers our transfer backend.

No call raises. vLLM stops reading replies at the first rank that fails, and the other ranks' replies would
then answer the wrong calls for good. So failures come back as values.
"""

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from inference.protocol import BACKEND, Invitation, Outcome, RankFacts
from inference.transfer.receiver import Receiver

_receiver = Receiver()


class Extension:
    """vLLM mixes this into its worker class, and `/collective_rpc` reaches the methods."""

    def paceline_facts(self: Any) -> RankFacts:
        transfer = self.vllm_config.weight_transfer_config
        return _receiver.facts(self.device, takes_broadcast=bool(transfer and transfer.backend == BACKEND))

    def paceline_stage(self, weights_path: str) -> Outcome:
        return _attempt(lambda: _receiver.stage(weights_path))

    def paceline_load(self: Any, weights_path: str) -> Outcome:
        return _attempt(lambda: self.reload_weights(weights_iterator=_receiver.from_files(weights_path)))

    def paceline_outcome(self: Any) -> Outcome:
        """Of the backend's last call."""
        return self.weight_transfer_engine.outcome

    def paceline_abandon(self: Any) -> None:
        """Ends an update that was left open. Only an error makes vLLM do that."""
        with contextlib.suppress(RuntimeError):
            self.update_weights({"abandon": True})

    def paceline_received(self) -> list[str | None]:
        return [_receiver.received]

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


class _Backend(WeightTransferEngine):
    init_info_cls, update_info_cls = _InitInfo, _UpdateInfo
    outcome = Outcome(error=None, is_done=True)

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        parallel = self.parallel_config
        rank = parallel.data_parallel_index * parallel.world_size + parallel.rank
        invitation = Invitation(
            host=init_info.host, port=init_info.port, size=init_info.size, on_gpu=init_info.on_gpu
        )
        self.outcome = _attempt(lambda: _receiver.join(invitation, rank, self.device))

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        if update_info.abandon:
            raise RuntimeError("abandoned")
        self.outcome = _attempt(lambda: self.model.load_weights(_receiver.from_broadcast()))

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        _receiver.leave()


def _attempt(work: Callable[[], object]) -> Outcome:
    try:
        return Outcome(error=None, is_done=work() is not False)
    except Exception as error:
        traceback.print_exc()
        return Outcome(error=f"{type(error).__name__}: {error}", is_done=False)


WeightTransferEngineFactory.register_engine(BACKEND, _Backend)
