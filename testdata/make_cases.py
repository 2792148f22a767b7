"""Write blocks.gguf, blocks.safetensors and the MulMatID cases, with ggml.

make_cases.py OUT_DIR
"""

import sys
from pathlib import Path

import gguf
import numpy as np
from ggml_library import TYPES, add_encoded, ggml_product, quantize, uneven_weights
from make_layers import finish
from safetensors.numpy import save_file


def write_blocks(folder: Path, rng: np.random.Generator) -> None:
    values = uneven_weights(rng, (2, 3, 512))
    values[1, 0] *= 100
    values[1, 1, 5::97] *= 12
    values[1, 1, 256:] *= 1e-3
    values[1, 2, :256] = 0
    writer, decoded = gguf.GGUFWriter(folder / "blocks.gguf", "blocks"), {}
    for kind in TYPES:
        raw, decoded[kind] = quantize(values, kind)
        add_encoded(writer, kind, raw, values.shape, kind)
    finish(writer)
    save_file(decoded, folder / "blocks.safetensors")


def write_mulmat(
    path: Path, rng: np.random.Generator, kind: str, E: int, M: int, K: int, T: int, U: int, R: int, repeat: bool = False, skip: float = 0.0
) -> None:
    """`repeat` lets a token name an expert more than once; `skip` is the share of ids set to -1."""
    raw, weights = quantize(uneven_weights(rng, (E, M, K)), kind)
    inputs = rng.standard_normal((T, R, K)).astype(np.float32)
    ids = np.array([rng.choice(E, U, replace=repeat) for _ in range(T)], np.int32)
    exact = np.einsum("tumk,tuk->tum", weights.astype(np.float64)[ids], inputs.astype(np.float64)[:, np.arange(U) % R])
    nmse = ((ggml_product(raw, weights.shape, kind, inputs, ids) - exact) ** 2).sum() / (exact**2).sum()
    assert nmse < 5e-4, (path, nmse)

    ids.flat[rng.permutation(ids.size)[: round(skip * ids.size)]] = -1
    exact[ids < 0] = 0
    writer = gguf.GGUFWriter(path, "mulmat")
    add_encoded(writer, "weights", raw, weights.shape, kind)
    writer.add_tensor("input", inputs)
    writer.add_tensor("ids", ids)
    writer.add_tensor("expected", exact.astype(np.float32))
    finish(writer)
    print(path.stem)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    (out / "mulmat").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(1)
    write_blocks(out, rng)
    write_mulmat(out / "mulmat/q4_k_broadcast.gguf", rng, "Q4_K", E=8, M=32, K=512, T=9, U=2, R=1)
    write_mulmat(out / "mulmat/q8_0_skips.gguf", rng, "Q8_0", E=6, M=35, K=96, T=11, U=4, R=4, skip=0.3)
    write_mulmat(out / "mulmat/f16_repeats.gguf", rng, "F16", E=3, M=17, K=72, T=5, U=4, R=2, repeat=True)
