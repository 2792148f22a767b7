"""ggml's own quantizers, decoders and MUL_MAT_ID. GGML_LIB_DIR names the folder of libggml-base and libggml-cpu."""

import ctypes as c
import os
from collections.abc import Sequence
from typing import Any

import gguf
import numpy as np

# fmt: off
TYPES = {
    "F32": 0, "F16": 1, "BF16": 30, "Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8,
    "Q2_K": 10, "Q3_K": 11, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14,
    "IQ2_XXS": 16, "IQ2_XS": 17, "IQ3_XXS": 18, "IQ1_S": 19, "IQ4_NL": 20, "IQ3_S": 21,
    "IQ2_S": 22, "IQ4_XS": 23, "IQ1_M": 29, "TQ1_0": 34, "TQ2_0": 35,
    "MXFP4": 39, "NVFP4": 40, "Q1_0": 41,
}
# fmt: on
I32 = 26
PTR, I64 = c.c_void_p, c.c_int64


class Traits(c.Structure):
    _fields_ = [
        ("name", c.c_char_p),
        ("block", I64),
        ("interleave", I64),
        ("bytes", c.c_size_t),
        ("quantized", c.c_bool),
        ("to_float", c.CFUNCTYPE(None, PTR, PTR, I64)),
        ("from_float", PTR),
    ]


class InitParams(c.Structure):
    _fields_ = [("size", c.c_size_t), ("buffer", PTR), ("no_alloc", c.c_bool)]


def bind(library: c.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(library, name)
    function.restype, function.argtypes = result, arguments
    return function


base, cpu = (c.CDLL(os.path.join(os.environ.get("GGML_LIB_DIR", ""), f"libggml-{part}.so"), c.RTLD_GLOBAL) for part in ("base", "cpu"))
type_traits = bind(base, "ggml_get_type_traits", c.POINTER(Traits), c.c_int)
row_size = bind(base, "ggml_row_size", c.c_size_t, c.c_int, I64)
needs_importance = bind(base, "ggml_quantize_requires_imatrix", c.c_bool, c.c_int)
quantize_chunk = bind(base, "ggml_quantize_chunk", c.c_size_t, c.c_int, PTR, PTR, I64, I64, I64, PTR)
new_context = bind(base, "ggml_init", PTR, InitParams)
free_context = bind(base, "ggml_free", None, PTR)
new_tensor = bind(base, "ggml_new_tensor", PTR, PTR, c.c_int, c.c_int, PTR)
tensor_data = bind(base, "ggml_get_data", PTR, PTR)
mul_mat_id = bind(base, "ggml_mul_mat_id", PTR, PTR, PTR, PTR, PTR)
new_graph = bind(base, "ggml_new_graph", PTR, PTR)
expand_graph = bind(base, "ggml_build_forward_expand", None, PTR, PTR)
compute_graph = bind(cpu, "ggml_graph_compute_with_ctx", c.c_int, PTR, PTR, c.c_int)
bind(cpu, "ggml_cpu_init", None)()


def quantize(values: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the encoded bytes of `values` and ggml's own decoding of those bytes."""
    values = np.ascontiguousarray(values, np.float32)
    type_id, columns = TYPES[kind], values.shape[-1]
    rows = values.size // columns
    raw = np.zeros(rows * row_size(type_id, columns), np.uint8)
    ones = np.ones(columns, np.float32)
    importance = ones.ctypes.data if needs_importance(type_id) else None
    assert quantize_chunk(type_id, values.ctypes.data, raw.ctypes.data, 0, rows, columns, importance) == raw.size
    decoded = values.copy()
    if kind != "F32":
        type_traits(type_id).contents.to_float(raw.ctypes.data, decoded.ctypes.data, values.size)
    assert np.isfinite(decoded).all()
    return raw, decoded


def add_encoded(writer: gguf.GGUFWriter, name: str, raw: np.ndarray, shape: Sequence[int], kind: str) -> None:
    # Passed as int8, the bytes are stored as they are, even for types the gguf package does not know.
    writer.add_tensor(name, raw.view(np.int8), raw_shape=shape, raw_dtype=TYPES[kind])


def uneven_weights(rng: np.random.Generator, shape: Sequence[int]) -> np.ndarray:
    """Normal values whose spread and mean change every 16 columns, so that sub-block scales differ."""
    groups = (*shape[:-1], -(-shape[-1] // 16))
    spread, mean = (np.repeat(part, 16, -1)[..., : shape[-1]] for part in (2 ** rng.uniform(-1.5, 1, groups), rng.normal(0, 0.25, groups)))
    return (rng.standard_normal(shape) + mean) * spread / np.sqrt(shape[-1])


def ggml_product(raw: np.ndarray, shape: Sequence[int], kind: str, inputs: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Run MUL_MAT_ID on ggml's CPU backend. No id may be negative."""
    context = new_context(InitParams(64 << 20, None, False))

    def tensor(type_id: int, dims: Sequence[int], data: np.ndarray) -> int:
        made = new_tensor(context, type_id, len(dims), (I64 * len(dims))(*dims[::-1]))
        c.memmove(tensor_data(made), data.ctypes.data, data.nbytes)
        return made

    node = mul_mat_id(context, tensor(TYPES[kind], shape, raw), tensor(0, inputs.shape, inputs), tensor(I32, ids.shape, ids))
    graph = new_graph(context)
    expand_graph(graph, node)
    assert compute_graph(context, graph, 1) == 0
    result = np.empty((*ids.shape, shape[1]), np.float32)
    c.memmove(result.ctypes.data, tensor_data(node), result.nbytes)
    free_context(context)
    return result
