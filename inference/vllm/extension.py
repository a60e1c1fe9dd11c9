"""Runs inside vLLM's workers, by `--worker-extension-cls`. Importing it registers our transfer backend."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from inference.protocol import BACKEND, Holdings, Invitation, RankFacts
from inference.transfer.receiver import Receiver

_receiver = Receiver()


class Extension:
    """vLLM mixes this into its worker class, and `/collective_rpc` reaches the methods."""

    def paceline_facts(self: Any) -> RankFacts:
        transfer = self.vllm_config.weight_transfer_config
        return _receiver.facts(self.device, takes_broadcast=bool(transfer and transfer.backend == BACKEND))

    def paceline_stage(self, weights_path: str) -> dict[str, bool]:
        return {"is_ready": _receiver.stage(weights_path)}

    def paceline_load(self: Any, weights_path: str) -> None:
        self.reload_weights(weights_iterator=_receiver.from_files(weights_path))

    def paceline_holdings(self: Any) -> Holdings:
        return _receiver.holdings(self.get_model().named_parameters())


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

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        parallel = self.parallel_config
        rank = parallel.data_parallel_index * parallel.world_size + parallel.rank
        invitation = Invitation(
            host=init_info.host, port=init_info.port, size=init_info.size, on_gpu=init_info.on_gpu
        )
        _receiver.join(invitation, rank, self.device)

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        if update_info.abandon:
            raise RuntimeError("Paceline abandons an unfinished update")  # an error is what makes vLLM end it
        self.model.load_weights(_receiver.from_broadcast())

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        _receiver.leave()


WeightTransferEngineFactory.register_engine(BACKEND, _Backend)
