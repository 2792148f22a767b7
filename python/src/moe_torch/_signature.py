"""Tells whether a module's tensors still lie where a layer borrowed them."""

from typing import Any

import torch
from torch import nn
from torch._C import _data_address as _storage_address  # type: ignore[attr-defined]  # data_ptr would count as a write: see _copies
from torch._C._dynamo.guards import TensorGuards

_offset = torch.Tensor.storage_offset


def is_plain(t: torch.Tensor) -> bool:
    return type(t) in (nn.Parameter, torch.Tensor) and t.layout == torch.strided


def _describe(t: torch.Tensor) -> tuple[Any, ...]:
    return (_storage_address(t), _offset(t), t.device, t.dtype, t.shape, t.stride()) if is_plain(t) else (type(t),)


class Signature:
    """The places, types and shapes of some tensors. It does not keep them alive."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.described = list(map(_describe, tensors))
        self.addresses: list[int] = []
        self.offsets: list[int] = []
        self.guards: TensorGuards | None = None

    def matches(self, tensors: list[torch.Tensor]) -> bool:
        # The guards are torch.compile's, and check all but the places in one call. They also fail after a change that does
        # not matter here, such as autocast.
        guards = self.guards
        if guards is not None and guards.check(*tensors):
            return list(map(_storage_address, tensors)) == self.addresses and list(map(_offset, tensors)) == self.offsets
        if list(map(_describe, tensors)) != self.described:
            return False
        if all(map(is_plain, tensors)):
            self.addresses, self.offsets = list(map(_storage_address, tensors)), list(map(_offset, tensors))
            self.guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return True
