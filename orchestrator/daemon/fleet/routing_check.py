"""Checks that a worker reports the routed experts that router replay needs."""

from typing import NamedTuple

from inference.protocol import PROBE_IDS, Choice
from inference.routed_experts import BadRouting, read_routing
from paceline._core.config.schema import Config
from paceline._core.hub import cached_folder
from paceline._core.model_description import read_object, size_under, text_config

_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


class RoutingCheck(NamedTuple):
    """The shape of one token's routing. A size is None if config.json does not give it under a known key."""

    layers: int | None
    k: int | None

    @classmethod
    def of(cls, config: Config) -> "RoutingCheck | None":
        """None if the run needs no routing."""
        if not (config.trainer.router_replay and config.train.envs):
            return None
        folder = cached_folder(config.model.name)
        model = text_config(read_object(folder / "config.json")) if folder else {}
        return cls(size_under(model, "num_hidden_layers"), size_under(model, *_K_KEYS))

    def check(self, choice: Choice) -> None:
        """Raises `BadRouting`. `choice` is the reply of one token to `PROBE_IDS`."""
        _, layers, k = read_routing(choice, len(PROBE_IDS)).shape
        if self.layers not in (None, layers):
            raise BadRouting(
                f"returns the routed experts of {layers} layers, but the model has {self.layers}"
            )
        if self.k not in (None, k):
            raise BadRouting(f"returns {k} routed experts for each token, but the model chooses {self.k}")
