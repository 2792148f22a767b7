"""The declarations of capi/moe.h, for ctypes."""

import ctypes
import functools
from ctypes import POINTER, Structure, c_char_p, c_double, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

ABI = 2
UNSUPPORTED, FORKED = 2, 3  # codes of errors
GATE_FIRST, INTERLEAVED, UNGATED = range(3)
SILU, GELU, GELU_TANH, RELU, RELU2, SIGMOID = range(6)


class EngineError(RuntimeError):
    """A failure that the engine reports. `code` is that of moe.h."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Error(Structure):
    _fields_ = [("code", c_int32), ("message", c_char_p)]


class Tensor(Structure):
    _fields_ = [*_fields(c_char_p, "name dtype"), ("data", c_void_p), *_fields(c_int32, "rank swapped"), ("shape", c_int64 * 4)]


class Choice(Structure):
    _fields_ = [
        *_fields(c_int32, "layer bank without_shared top_k"),
        ("min_share", c_float),
        ("min_slots", c_int32),
        ("banned", POINTER(c_int32)),
        ("banned_count", c_size_t),
        ("removed", POINTER(c_int32)),
        ("removed_count", c_size_t),
        ("quantize", c_char_p),
    ]


class Activation(Structure):
    _fields_ = [*_fields(c_int32, "function limit_after"), *_fields(c_float, "alpha limit offset gate_cap up_cap")]


class Experts(Structure):
    _fields_ = [
        *_fields(c_int32, "count hidden width type layout"),
        ("activation", Activation),
        *_fields(c_void_p, "up down up_bias down_bias"),
    ]


class Batch(Structure):
    _fields_ = [
        ("tokens", c_int64),
        *_fields(c_int32, "type slots"),
        *_fields(c_void_p, "input output token_types token_ids replay_ids replay_weights ids weights"),
        ("path", c_char_p),
    ]


_HANDLE, _OUT = c_uint64, c_void_p
_ARGUMENTS: dict[str, list[Any]] = {
    "moe_close": [_HANDLE],
    "moe_device_open": [c_char_p, c_int32, c_int32, _OUT],
    "moe_device_loaded": [_HANDLE, _OUT],
    "moe_stream_open": [_HANDLE, c_void_p, _OUT],
    "moe_stream_sync": [_HANDLE],
    "moe_stream_capture": [_HANDLE, _OUT],
    "moe_model_open": [c_char_p, _OUT],
    "moe_model_borrow": [_HANDLE, c_char_p, POINTER(Tensor), c_size_t, _OUT],
    "moe_model_describe": [_HANDLE, _OUT],
    "moe_model_describe_layer": [_HANDLE, c_int32, _OUT],
    "moe_model_matrix": [_HANDLE, c_char_p, _OUT, c_void_p],
    "moe_layer_load": [_HANDLE, _HANDLE, POINTER(Choice), _OUT],
    "moe_layers_load": [_HANDLE, _HANDLE, POINTER(Choice), c_size_t, c_int64, c_int64, _OUT, _OUT],
    "moe_layer_of_experts": [_HANDLE, POINTER(Experts), _OUT],
    "moe_layer_sizes": [_HANDLE, _OUT, _OUT],
    "moe_forward": [_HANDLE, _HANDLE, POINTER(Batch)],
    "moe_capture_create": [c_char_p, c_int32, _OUT],
    "moe_capture_tokens": [_HANDLE, POINTER(c_int32), c_size_t],
    "moe_capture_forward": [_HANDLE, c_int32, _HANDLE, _HANDLE, POINTER(Batch)],
    "moe_capture_commit": [_HANDLE],
    "moe_model_least": [_HANDLE, c_int32, c_char_p, c_char_p, c_uint64, c_double, _OUT],
}


@functools.cache
def library() -> ctypes.CDLL:
    """Loads the engine. That starts Go's threads, after which a forked child cannot use it, so it happens as late as possible."""
    loaded = ctypes.CDLL(str(Path(__file__).with_name("libmoe.so")))
    if loaded.moe_abi() != ABI:
        raise EngineError(f"libmoe.so has interface {loaded.moe_abi()}, but moe_torch needs {ABI}: install moe_torch again")
    loaded.moe_free.argtypes, loaded.moe_free.restype = [c_void_p], None
    for name, arguments in _ARGUMENTS.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = arguments, c_void_p
    return loaded


def check(result: int | None) -> None:
    """Raises the error that a call returned, if any."""
    if result:
        error = Error.from_address(result)
        message, code = error.message.decode(errors="replace"), error.code
        library().moe_free(result)
        raise EngineError(message, code)
