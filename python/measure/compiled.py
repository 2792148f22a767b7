"""Two ways to compile a model's decoding with a static cache. Each gives a function from one token to the model's first output."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import PreTrainedModel, StaticCache

import moe_torch
from moe_torch._blocks import is_accelerated

Step = Callable[[torch.Tensor], torch.Tensor]


class Whole:
    """What generate does: the whole model under torch.compile, with CUDA graphs. It takes minutes to compile."""

    def __init__(self, model: PreTrainedModel, cache: StaticCache) -> None:
        self.cache = cache
        self.forward = torch.compile(model.__call__, mode="reduce-overhead", fullgraph=True, dynamic=False)

    def step(self, token: torch.Tensor) -> torch.Tensor:
        return self.forward(token, past_key_values=self.cache, use_cache=True)[0]

    def record(self, token: torch.Tensor) -> Step:
        for _ in range(3):
            self.step(token)
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        return self.step


class ByLayer:
    """One decoder layer is compiled for all, which takes seconds, and a pass through the model becomes one CUDA graph."""

    def __init__(self, model: PreTrainedModel, cache: StaticCache) -> None:
        self.model, self.cache = model, cache
        self.layers = model.get_decoder().layers
        self.forward = torch.compile(type(self.layers[0]).forward, dynamic=False)
        # An accelerated block's operation names its layer, so compiled code that all layers share has to stop around it.
        blocks = filter(is_accelerated, map(model.get_submodule, moe_torch.paths(model)))
        self.uncompiled = {type(block): torch.compiler.disable(type(block).forward) for block in blocks}

    def step(self, token: torch.Tensor) -> torch.Tensor:
        with contextlib.ExitStack() as patches:
            for kind, forward in self.uncompiled.items():
                patches.enter_context(mock.patch.object(kind, "forward", forward))
            for layer in self.layers:
                # torch.compile tells layers apart by their numbers, so each counts from 0 in a cache of its own.
                attentions = [module for module in layer.self_attn.modules() if hasattr(module, "layer_idx")]
                cache = copy.copy(self.cache)
                cache.layers = [self.cache.layers[attention.layer_idx] for attention in attentions]
                for number, attention in enumerate(attentions):
                    patches.enter_context(mock.patch.object(attention, "layer_idx", number))
                patches.enter_context(mock.patch.object(layer, "forward", functools.partial(self.run_layer, layer, cache)))
            return self.model(token, past_key_values=self.cache, use_cache=True)[0]

    def run_layer(self, layer: nn.Module, cache: StaticCache, *args: Any, **kwargs: Any) -> Any:
        return self.forward(layer, *args, **kwargs | {"past_key_values": cache})

    def record(self, token: torch.Tensor) -> Step:
        given, graph = token.clone(), torch.cuda.CUDAGraph()
        self.step(given)
        with torch.cuda.graph(graph):
            output = self.step(given)

        def replay(token: torch.Tensor) -> torch.Tensor:
            given.copy_(token)
            graph.replay()
            return output

        return replay


COMPILERS: dict[str, type[Whole | ByLayer]] = {"whole": Whole, "by-layer": ByLayer}
