"""Write the MulMatID case: F16 weights, two input rows for four slots, and ids that repeat within a token.

make_mulmat.py OUT_DIR
"""

import argparse
from pathlib import Path

import gguf
import numpy as np
from make_layers import finish

EXPERTS, OUTPUTS, INPUTS, TOKENS, SLOTS, ROWS = 3, 17, 72, 5, 4, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out_dir", type=Path)
    folder = parser.parse_args().out_dir
    rng = np.random.default_rng(1)
    weights = (rng.standard_normal((EXPERTS, OUTPUTS, INPUTS)) / np.sqrt(INPUTS)).astype(np.float16)
    inputs = rng.standard_normal((TOKENS, ROWS, INPUTS)).astype(np.float32)
    ids = rng.integers(EXPERTS, size=(TOKENS, SLOTS), dtype=np.int32)
    rows = inputs.astype(np.float64)[:, np.arange(SLOTS) % ROWS]
    expected = np.einsum("tumk,tuk->tum", weights.astype(np.float64)[ids], rows).astype(np.float32)

    folder.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(folder / "f16_repeats.gguf", "mulmat")
    writer.add_tensor("weights", weights)
    writer.add_tensor("input", inputs)
    writer.add_tensor("ids", ids)
    writer.add_tensor("expected", expected)
    finish(writer)


if __name__ == "__main__":
    main()
