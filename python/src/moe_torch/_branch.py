"""Decoder layers that hold their router and experts themselves, as Gemma 4's do, and so have no block to replace.

The layer's own forward method still runs, on a stand-in for the layer. There the router and the norm before the experts do nothing,
and the experts' call computes the whole branch from the residual stream.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

PARTS = ("router", "pre_feedforward_layernorm_2", "experts")


def holds_branch(module: nn.Module) -> bool:
    return all(name in module._modules for name in PARTS)


def forward(layer: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """Computes the branch with the layer's own parts."""
    x = x.flatten(0, -2)
    _, weights, ids = layer.router(x)
    return layer.experts(layer.pre_feedforward_layernorm_2(x), ids, weights)


class StandIn:
    forward = None  # tells transformers that gradient checkpointing, if any, has been seen to further out

    def __init__(self, layer: nn.Module, branch: Callable[[nn.Module, torch.Tensor], torch.Tensor]) -> None:
        self._layer, self._branch = layer, branch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def router(self, x: torch.Tensor) -> tuple[None, None, None]:
        return None, None, None

    def pre_feedforward_layernorm_2(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def experts(self, x: torch.Tensor, ids: None, weights: None) -> torch.Tensor:
        return self._branch(self._layer, x)
