"""The engine's objects, in terms of PyTorch's tensors. Each is closed when its last reference goes."""

import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_int32, c_int64, c_uint64, c_void_p, string_at
from typing import Any

import torch

from . import _library
from ._library import Batch, Choice, check, library

FLOAT_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
TENSOR_TYPES = {torch.float32: b"F32", torch.float16: b"F16", torch.bfloat16: b"BF16", torch.int32: b"I32", torch.int64: b"I64"}
DEVICE_TYPES = ("cpu", "cuda")


def _close(handle: int) -> None:
    library().moe_free(library().moe_close(handle))  # a finalizer has nobody to tell of an error


class Handle:
    def __init__(self, handle: int) -> None:
        self.handle = handle
        weakref.finalize(self, _close, handle).atexit = False  # type: ignore[misc]  # the end of the process frees it


def _opened(function: Callable[..., int | None], *arguments: Any) -> int:
    handle = c_uint64()
    check(function(*arguments, byref(handle)))
    return handle.value


def _described(function: Callable[..., int | None], *arguments: Any) -> dict[str, Any]:
    text = c_void_p()
    check(function(*arguments, byref(text)))
    try:
        return json.loads(string_at(text))
    finally:
        library().moe_free(text)


class Device(Handle):
    """The layers on one of PyTorch's devices share one of these, and so its threads and its scratch memory."""

    _open: "weakref.WeakValueDictionary[tuple[torch.device, int], Device]" = weakref.WeakValueDictionary()

    def __init__(self, place: torch.device, threads: int) -> None:
        super().__init__(_opened(library().moe_device_open, place.type.encode(), place.index or 0, threads))
        self.place, self.threads = place, threads
        self.gpu: int | None = place.index if place.type == "cuda" else None
        self._streams: dict[int, Handle] = {}

    @classmethod
    def of(cls, place: torch.device) -> "Device":
        key = place, torch.get_num_threads() if place.type == "cpu" else 0
        device = cls._open.get(key)
        if device is None:
            device = cls._open[key] = cls(*key)
        return device

    def stream(self) -> int:
        """The engine's stream over PyTorch's current one."""
        current = 0 if self.gpu is None else torch._C._cuda_getCurrentRawStream(self.gpu)
        stream = self._streams.get(current)
        if stream is None:
            stream = self._streams.setdefault(current, Handle(_opened(library().moe_stream_open, self.handle, current)))
        return stream.handle

    def sync(self) -> None:
        """Waits for the current stream, and raises what the GPU found wrong."""
        check(library().moe_stream_sync(self.stream()))

    def capture(self) -> int:
        """The id of the capture that the current stream is in, or 0."""
        return _opened(library().moe_stream_capture, self.stream())

    def loaded_bytes(self) -> int:
        count = c_int64()
        check(library().moe_device_loaded(self.handle, byref(count)))
        return count.value


def _address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class Layer(Handle):
    def __init__(self, device: Device, handle: int) -> None:
        super().__init__(handle)
        self.device = device
        self.path = b""  # of the latest call
        hidden, top_k = c_int32(), c_int32()
        check(library().moe_layer_sizes(handle, byref(hidden), byref(top_k)))
        self.hidden, self.top_k = hidden.value, top_k.value

    @classmethod
    def of_experts(cls, device: Device, experts: _library.Experts) -> "Layer":
        return cls(device, _opened(library().moe_layer_of_experts, device.handle, experts))

    def forward(
        self,
        x: torch.Tensor,
        types: torch.Tensor | None = None,
        token_ids: torch.Tensor | None = None,
        ids: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
        chosen: tuple[torch.Tensor, torch.Tensor] | None = None,
        call: Callable[[int, int, Batch], int | None] | None = None,
    ) -> torch.Tensor:
        """Runs x, [..., H]. `ids` and `weights` replay slots, and `chosen` receives the ids and weights that ran.

        `call` takes the place of moe_forward.
        """
        # The engine sees only addresses, so this is the last place where a wrong size can be caught.
        if x.shape[-1] != self.hidden or x.device != self.device.place or x.dtype not in FLOAT_TYPES:
            raise ValueError(
                f"the input is {x.dtype} {list(x.shape)} on {x.device}, want floats [..., {self.hidden}] on {self.device.place}"
            )
        x = x.contiguous()
        y = torch.empty_like(x)
        tokens = x.numel() // self.hidden
        batch = Batch(tokens, FLOAT_TYPES[x.dtype], 0, x.data_ptr(), y.data_ptr())
        if types is not None:
            types = self._dense("token types", types, torch.int32, tokens)
            batch.token_types = types.data_ptr()
        if token_ids is not None:
            token_ids = self._dense("token ids", token_ids, torch.int32, tokens)
            batch.token_ids = token_ids.data_ptr()
        if ids is not None:
            batch.slots = ids.shape[-1]
            ids = self._dense("expert ids", ids, torch.int32, tokens * batch.slots)
            weights = None if weights is None else self._dense("routing weights", weights, torch.float32, ids.numel())
            batch.replay_ids, batch.replay_weights = ids.data_ptr(), _address(weights)
        if chosen is not None:
            batch.ids, batch.weights = chosen[0].data_ptr(), chosen[1].data_ptr()
        check((call or library().moe_forward)(self.handle, self.device.stream(), batch))
        self.path = batch.path or self.path
        return y

    def _dense(self, what: str, tensor: torch.Tensor, dtype: torch.dtype, count: int) -> torch.Tensor:
        if tensor.numel() != count:
            raise ValueError(f"the {what} are {list(tensor.shape)}, want {count} values")
        return tensor.to(self.device.place, dtype).contiguous()


def is_swapped(tensor: torch.Tensor) -> bool:
    """Whether a tensor would be contiguous with its last two axes in the other order."""
    return tensor.dim() > 1 and not tensor.is_contiguous() and tensor.mT.is_contiguous()


class Model(Handle):
    @classmethod
    def open(cls, path: os.PathLike[str]) -> "Model":
        return cls(_opened(library().moe_model_open, os.fsencode(path)))

    @classmethod
    def borrow(cls, device: Device, config: str, tensors: Mapping[str, torch.Tensor]) -> "Model":
        """Each tensor is on the device, has one of TENSOR_TYPES, and is contiguous or swapped."""
        listed = (_library.Tensor * len(tensors))()
        for entry, (name, t) in zip(listed, tensors.items(), strict=True):
            entry.name, entry.dtype, entry.data = name.encode(), TENSOR_TYPES[t.dtype], t.data_ptr()
            entry.rank, entry.swapped, entry.shape = t.dim(), is_swapped(t), tuple(t.shape)
        return cls(_opened(library().moe_model_borrow, device.handle, config.encode(), listed, len(listed)))

    def describe(self) -> dict[str, Any]:
        return _described(library().moe_model_describe, self.handle)

    def describe_layer(self, layer: int) -> dict[str, Any]:
        return _described(library().moe_model_describe_layer, self.handle, layer)

    def matrix_shape(self, module: str) -> tuple[int, int]:
        shape = (c_int64 * 2)()
        check(library().moe_model_matrix(self.handle, module.encode(), shape, None))
        return shape[0], shape[1]

    def matrix(self, module: str) -> torch.Tensor:
        """The dequantized weights of a linear module."""
        values = torch.empty(self.matrix_shape(module), dtype=torch.float32, device="cpu")
        check(library().moe_model_matrix(self.handle, module.encode(), (c_int64 * 2)(), values.data_ptr()))
        return values

    def load(self, device: Device, choice: Choice) -> Layer:
        return Layer(device, _opened(library().moe_layer_load, device.handle, self.handle, choice))

    def load_within(self, device: Device, choices: Sequence[Choice], memory: int, host_memory: int) -> tuple[list[Layer], bool]:
        """Loads layers that share so many bytes of a GPU and of the host, and tells whether any experts were left off the device."""
        handles, offloaded = (c_uint64 * len(choices))(), c_int32()
        listed = (Choice * len(choices))(*choices)
        check(library().moe_layers_load(device.handle, self.handle, listed, len(listed), memory, host_memory, handles, byref(offloaded)))
        return [Layer(device, handle) for handle in handles], bool(offloaded)
