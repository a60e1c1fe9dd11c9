"""The experts that plain transformers chooses."""

import numpy as np
import torch


@torch.no_grad()
def plain_routing(model, token_ids):
    """[tokens, layers, k] from one forward pass, each token's experts in order of id. Dense layers are 0."""
    chosen, hooks = {}, []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            layer = int(name.partition("layers.")[2].partition(".")[0])
            note = lambda _, args, layer=layer: chosen.update({layer: args[1]})  # noqa: E731
            hooks.append(module.register_forward_pre_hook(note))
    model(torch.tensor([list(token_ids)]), use_cache=False)
    for hook in hooks:
        hook.remove()
    dense = torch.zeros_like(chosen[max(chosen)])
    layers = range(model.config.get_text_config().num_hidden_layers)
    return np.sort(torch.stack([chosen.get(layer, dense) for layer in layers], dim=1).numpy())


def assert_same_experts(reported, expected):
    np.testing.assert_array_equal(np.sort(reported), expected, strict=False)
    assert reported.shape == expected.shape and reported.dtype == np.uint8
