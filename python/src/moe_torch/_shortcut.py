"""The eager call of a layer that has run before. Decoding is bound by the host, so every microsecond here counts.

A binding's checks find out what has changed and what to do about it. A shortcut only confirms that nothing has. It keeps what
it must read in parallel lists, which `map` goes through without running Python.
"""

from collections.abc import Callable
from operator import call
from typing import Any

import torch
from torch import empty_like, is_grad_enabled, nn
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from ._copies import Copies, storage_address
from ._engine import FLOAT_TYPES, Layer
from ._library import Batch, check, library
from ._operation import MaybeTensor
from ._parts import Parts, watcher

_get: Callable[..., Any] = dict.get
_address, _offset = torch.Tensor.data_ptr, torch.Tensor.storage_offset


class Shortcut:
    """It is made after a call that the engine ran. Like Parts, it keeps neither the module nor its weights alive."""

    def __init__(self, module: nn.Module, parts: Parts, layer: Layer, copies: Copies | None, x: torch.Tensor) -> None:
        self.layer, self.copies, self.gpu, self.threads = layer, copies, layer.device.gpu, layer.device.threads
        self.float_type, self.forward = FLOAT_TYPES[x.dtype], library().moe_forward
        self.grad_enabled = is_grad_enabled()

        self.root_keys = [key for key, _ in parts.root_settings] + ["training"]
        self.root_values, self.root_parameters = list(map(vars(module).get, self.root_keys)), parts.root_parameters
        # Tables of children are compared whole with copies, which is faster than looking up their entries.
        self.children = [table for table, _ in parts.sizes]
        self.known_children = list(map(dict, self.children))
        whole = set(map(id, self.children))
        entries = [entry for entry in parts.entries + parts.settings if id(entry[0]) not in whole]
        self.tables, self.keys, self.values = ([entry[n] for entry in entries] for n in range(3))
        self.hooks, self.no_hooks = [table for table in parts.hooks if table], [table for table in parts.hooks if not table]

        # The tensors that were copied come first. data_ptr would count as a write to them, so they are read twice: storage and offset.
        copied = set(map(storage_address, copies.views if copies else ()))
        places = sorted(parts.places, key=lambda place: storage_address(place[0][place[1]]) not in copied)
        self.tensor_tables, self.tensor_keys = ([place[n] for place in places] for n in range(2))
        tensors = [table[key] for table, key in places]
        count = sum(storage_address(t) in copied for t in tensors)
        self.readers = [storage_address] * count + [_address] * (len(tensors) - count) + [_offset] * count
        self.addresses = [*map(call, self.readers, tensors + tensors)]

        # torch.compile's guards check all else about tensors in one call, and with it that no mode or tracer has become active.
        free = [None] * (x.dim() - 1)
        sizes, strides = [[*free, layer.hidden], *(list(t.shape) for t in tensors)], [[*free, None], *(list(t.stride()) for t in tensors)]
        self.guards = TensorGuards(x, *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check

    def run(
        self, module: nn.Module, x: torch.Tensor, types: MaybeTensor, token_ids: MaybeTensor, ids: MaybeTensor, weights: MaybeTensor
    ) -> MaybeTensor:
        """Runs the layer, or returns None if anything may have changed."""
        own, layer = module.__dict__, self.layer
        tensors: list[torch.Tensor] = [*map(_get, self.tensor_tables, self.tensor_keys)]  # the guards refuse a missing one
        if (
            not self.guards(x, *tensors)
            or [*map(call, self.readers, tensors + tensors)] != self.addresses
            or [*map(_get, self.tables, self.keys)] != self.values
            or [*map(own.get, self.root_keys)] != self.root_values
            or id(own["_parameters"]) != self.root_parameters
            or self.children != self.known_children
            or any(self.no_hooks)
            or (self.hooks and watcher(self.hooks))
            or is_grad_enabled() != self.grad_enabled
            or (weights is not None and weights.requires_grad)
            or forward_ad._current_level >= 0
            or (self.threads != torch.get_num_threads() if self.gpu is None else torch._C._cuda_isCurrentStreamCapturing())
            or (self.copies and self.copies.stale())
        ):
            return None
        if not (types is token_ids is ids is None and x.is_contiguous()):
            return layer.forward(x, types, token_ids, ids, weights)
        y = empty_like(x)
        batch = Batch(x.numel() // layer.hidden, self.float_type, 0, x.data_ptr(), y.data_ptr())
        if error := self.forward(layer.handle, layer.device.stream(), batch):
            check(error)
        layer.path = batch.path or layer.path
        return y
