"""Ties a module to an engine layer that borrows its weights, and decides in each call whether that layer may stand in for it."""

import ctypes
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _operation
from ._copies import Copies, Passes, storage_address
from ._engine import DEVICE_TYPES, FLOAT_TYPES, TENSOR_TYPES, Device, Layer, is_swapped
from ._operation import MaybeTensor
from ._parts import Parts, watcher
from ._shortcut import Shortcut

ATTRIBUTE = "_moe_binding"


class Declined(Exception):
    """The engine cannot compute exactly what a module does. The message is the reason that `paths` gives."""


class Binding:
    """It lasts while its module keeps the same parts and settings. Its layer lasts while the module's tensors stay as they are."""

    def __init__(self, module: nn.Module, only: tuple[str, ...] = ()) -> None:
        self.parts = Parts(module, only)
        self.key = _operation.new_key(self)
        self.verified = False
        self.outdated = False
        self.refusal = ""  # why the module, with these tensors, is left to transformers
        self.reason = ""  # why the latest call was

        self.layer: Layer | None = None
        self.signature: list[Any] = []
        self.copies: Copies | None = None
        self.shortcut: Shortcut | None = None
        self.passes, self.position = Passes(), 0
        self.captured: list[object] = []  # what CUDA graphs point into

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the module makes its own

    def verify(self, module: nn.Module) -> None:
        """Raises Declined unless the engine computes what the module does."""
        raise NotImplementedError

    def load(self, device: Device) -> tuple[Layer, list[torch.Tensor]]:
        """Returns a layer over the module's present tensors, and those of them that it has copied."""
        raise NotImplementedError

    def obstacle(self, module: nn.Module, tensors: list[torch.Tensor], x: torch.Tensor | None) -> str:
        """Says what keeps this one call from the engine, or returns ""."""
        if torch.is_grad_enabled() and (x is not None and x.requires_grad or any(t.requires_grad for t in tensors)):
            return "autograd needs gradients"
        if forward_ad._current_level >= 0:
            return "autograd needs tangents"
        if x is not None and x.dtype not in FLOAT_TYPES:
            return f"the input is {x.dtype}"
        if x is not None and tensors and x.device != tensors[0].device:
            return f"the input is on {x.device}, but the weights are on {tensors[0].device}"
        return watcher(self.parts.hooks)

    def settle(self, module: nn.Module) -> None:
        """Verifies the module if that is still to do, and loads its layer."""
        try:
            if self.parts.patched:
                raise Declined(f"the forward method of {self.parts.patched} has been replaced")
            if not self.verified:
                with torch.no_grad():
                    self.verify(module)
                self.verified = True
            self.current_layer()
        except Declined as declined:
            self.refuse(declined)

    def refuse(self, declined: Declined) -> None:
        self.refusal, self.signature, self.layer, self.copies = str(declined), self.sign(), None, None
        self.shortcut = None

    def sign(self) -> list[Any]:
        # The layer keeps addresses into tensors that may have been freed since. It is used only after this has matched.
        return [torch.get_num_threads(), *map(_sign, self.parts.live())]

    def device(self) -> Device:
        """Returns the device of the module's tensors, once it has checked that the engine can read them there."""
        tensors = self.parts.named()
        places = {t.device for t in tensors.values()}
        for name, t in tensors.items():
            if type(t) not in (nn.Parameter, torch.Tensor) or t.layout != torch.strided:
                raise Declined(f"{name} is a {type(t).__name__}, not a plain tensor")
            if t.dtype not in TENSOR_TYPES:
                raise Declined(f"{name} is {t.dtype}")
            if t.device.type not in DEVICE_TYPES or len(places) > 1:
                raise Declined(f"its tensors are on {' and '.join(sorted(map(str, places)))}")
            if not (t.is_contiguous() or is_swapped(t)) or t.dim() > 4 or t.numel() == 0:
                raise Declined(f"{name} is empty or not dense")
        if not places:
            raise Declined("it has no tensors")
        (place,) = places
        if place.type == "cuda":
            torch.cuda.synchronize(place)  # the engine reads some tensors at once, on a stream of its own
        return Device.of(place)

    def current_layer(self, capturing: bool = False) -> Layer:
        layer, copies = self.layer, self.copies
        if layer is not None and self.signature == self.sign() and (copies is None or capturing or not copies.stale()):
            return layer
        if capturing:
            raise RuntimeError("run the model once with its present weights before you capture it in a CUDA graph")
        if self.captured:
            self.key = _operation.new_key(self)  # makes torch.compile record its graphs again
        self.shortcut = None
        layer, copied = self.load(self.device())
        self.layer, self.copies, self.signature = layer, Copies(copied, self.passes, self.position) if copied else None, self.sign()
        return layer

    def run(self, x: torch.Tensor, types: MaybeTensor, token_ids: MaybeTensor, ids: MaybeTensor, weights: MaybeTensor) -> torch.Tensor:
        capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
        layer = self.current_layer(capturing)
        y = layer.forward(x, types, token_ids, ids, weights)
        if capturing:
            self.captured.append(layer)
            if self.copies is not None:
                self.copies.spoil_if_stale(layer.device.capture(), y, self.captured)
        return y

    def attempt(
        self,
        module: nn.Module,
        x: torch.Tensor,
        types: MaybeTensor = None,
        token_ids: MaybeTensor = None,
        ids: MaybeTensor = None,
        weights: MaybeTensor = None,
    ) -> MaybeTensor:
        """Runs the module's layer, or returns None and notes the reason."""
        tensors = self.parts.live()
        reason = self.obstacle(module, tensors, x)
        if not reason and weights is not None and weights.requires_grad and torch.is_grad_enabled():
            reason = "autograd needs gradients"
        if not (reason or self.verified or self.refusal):
            self.settle(module)
            reason = self.obstacle(module, tensors, x)  # which may now know of further hooks
        self.reason = reason = self.refusal or reason
        if reason:
            return None
        try:
            y = _operation.forward(x, types, token_ids, ids, weights, tensors, self.key)
        except Declined as declined:
            self.refuse(declined)
            self.reason = self.refusal
            return None
        if not _operation.is_observed(x) and self.layer is not None:
            self.shortcut = Shortcut(module, self.parts, self.layer, self.copies, x)
        return y


def _sign(t: torch.Tensor) -> tuple[Any, ...]:
    if type(t) not in (nn.Parameter, torch.Tensor) or t.layout != torch.strided:
        return (type(t),)
    return storage_address(t), t.storage_offset(), t.dtype, t.shape, t.stride()


B = TypeVar("B", bound=Binding)


def _current(module: nn.Module, kind: type[B]) -> B:
    binding = getattr(module, ATTRIBUTE, None)
    if binding is None or binding.outdated or binding.parts.changed(module) or (binding.refusal and binding.signature != binding.sign()):
        earlier, binding = binding, kind(module)
        binding.captured += earlier.captured if earlier else []
        vars(module)[ATTRIBUTE] = binding
    return binding


@torch.compiler.assume_constant_result
def _settle_before_tracing(module_id: int, kind: type[Binding]) -> None:
    # PyTorch 2.11 passes only constants to such a function, and so not the module. The caller keeps that alive.
    module = ctypes.cast(module_id, ctypes.py_object).value
    binding = _current(module, kind)
    with torch.no_grad():
        if not binding.refusal and not binding.obstacle(module, [], None):
            binding.settle(module)


def take_shortcut(
    module: nn.Module, x: torch.Tensor, types: MaybeTensor, token_ids: MaybeTensor, ids: MaybeTensor, weights: MaybeTensor
) -> MaybeTensor:
    """Runs the module's layer if nothing has changed since its last eager call, or returns None."""
    binding = None if is_dynamo_compiling() else module.__dict__.get(ATTRIBUTE)
    if binding is None or binding.shortcut is None or binding.outdated:
        return None
    binding.reason = ""
    return binding.shortcut.run(module, x, types, token_ids, ids, weights)


def bind(module: nn.Module, kind: type[B]) -> B:
    """Returns the module's binding, which is new if the module has changed."""
    if not is_dynamo_compiling():
        return _current(module, kind)
    # torch.compile runs the first call at once, with real tensors. It traces the second for the sake of its guards.
    _settle_before_tracing(id(module), kind)
    binding = getattr(module, ATTRIBUTE)
    if binding.outdated or binding.parts.changed(module):
        raise RuntimeError("the module changed while torch.compile traced it")
    return binding


def swap_axes(parameters: Iterable[torch.Tensor]) -> None:
    """Lays input-major stacks out as the engine reads them. Shapes and values stay, and no second copy is left to go stale."""
    for p in parameters:
        if type(p) is nn.Parameter and p.dim() == 3 and p.dtype in FLOAT_TYPES and p.device.type in DEVICE_TYPES and p.is_contiguous():
            with torch.inference_mode(p.is_inference()), torch.no_grad():
                p.data = p.data.mT.contiguous().mT
                if p.grad is not None:
                    p.grad = p.grad.mT.contiguous().mT
