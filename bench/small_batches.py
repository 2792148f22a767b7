#!/usr/bin/env python3
"""Times batches of 1 to 64 tokens on a GPU, and prints as Markdown tables how they meet their three targets.

FILE gets the times. Without --moe, the tables are made from the times that it already holds.
"""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

COMMON_TYPES = ("bf16", "f16", "q4_0", "q4_K", "mxfp4", "f8_e4m3")
FEWER_BITS = (
    "q1_0",
    "iq1_s",
    "iq1_m",
    "tq1_0",
    "tq2_0",
    "iq2_xxs",
    "iq2_xs",
    "iq2_s",
    "q2_K",
    "iq3_xxs",
    "iq3_s",
    "q3_K",
    "int4_g128",
    "iq4_xs",
    "mxfp4",
)
SHAPES, TOKENS = "qwen3,qwen3-next,granite,ernie", "1,3,8,24,64"
COMPARED_SHAPE, COMPARED_TOKENS = "qwen3", (1, 8, 64)
FLOOR_FACTOR, FLOOR_MICROS = 1.1, 12.0
FEWER_BITS_LIMIT, FLOAT_LIMIT = 1.3, 1.05


class Cell(NamedTuple):
    shape: str
    weights: str
    inputs: str  # empty for the default of moe bench
    tokens: int


class Time(NamedTuple):
    micros: float
    floor: float

    @property
    def excess(self) -> float:
        """The microseconds by which the time is over its target."""
        return self.micros - FLOOR_FACTOR * self.floor - FLOOR_MICROS


def measure(moe: str, shapes: str, tokens: str, path: Path) -> None:
    compared = ",".join(map(str, COMPARED_TOKENS))
    runs = [
        (shapes, ",".join(COMMON_TYPES), "", tokens),
        (COMPARED_SHAPE, ",".join(kind for kind in FEWER_BITS if kind not in COMMON_TYPES), "", compared),
        *((COMPARED_SHAPE, "bf16,q4_0", inputs, compared) for inputs in ("f16", "f32")),
    ]
    with path.open("w", encoding="utf-8", newline="") as file:
        for shape, weights, inputs, counts in runs:
            command = [moe, "bench", "--device", "cuda", "--brief", "--json", "--shape", shape, "--type", weights, "--tokens", counts]
            command += ["--input-type", inputs] if inputs else []
            output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            csv.writer(file, lineterminator="\n").writerows(
                (row["shape"], row["type"], inputs, row["tokens"], f"{row['microseconds']:.1f}", f"{row['floor_microseconds']:.1f}")
                for row in json.loads(output)["rows"]
            )
            file.flush()


def read(path: Path) -> dict[Cell, Time]:
    with path.open(encoding="utf-8", newline="") as file:
        return {
            Cell(shape, weights, inputs, int(tokens)): Time(float(micros), float(floor))
            for shape, weights, inputs, tokens, micros, floor in csv.reader(file)
        }


def floor_table(times: dict[Cell, Time]) -> str:
    lines = [
        f"| Type | Cells | Within {FLOOR_FACTOR}× the floor plus {FLOOR_MICROS:.0f} µs | The others, and their excess in µs |",
        "|---|--:|--:|---|",
    ]
    for kind in COMMON_TYPES:
        cells = {cell: time.excess for cell, time in times.items() if cell.weights == kind and not cell.inputs}
        missed = [f"`{cell.shape}` at {cell.tokens} ({excess:.1f})" for cell, excess in cells.items() if excess > 0]
        lines.append(f"| `{kind}` | {len(cells)} | {len(cells) - len(missed)} | {', '.join(missed)} |")
    return "\n".join(lines)


def ratio_table(times: dict[Cell, Time]) -> str:
    """The time of each type over that of the one that it must keep up with. A ratio over its limit is bold."""
    pairs = [(kind, "", "q4_0", FEWER_BITS_LIMIT) for kind in FEWER_BITS] + [("f16", "", "bf16", FLOAT_LIMIT)]
    pairs += [(kind, inputs, kind, FLOAT_LIMIT) for kind in ("bf16", "q4_0") for inputs in ("f16", "f32")]
    lines = [
        f"| Weights | Input | Over | Limit | {' | '.join(map(str, COMPARED_TOKENS))} |",
        "|---|---|---|--:|" + "--:|" * len(COMPARED_TOKENS),
    ]
    for weights, inputs, other, limit in pairs:
        ratios = []
        for tokens in COMPARED_TOKENS:
            own, base = times.get(Cell(COMPARED_SHAPE, weights, inputs, tokens)), times.get(Cell(COMPARED_SHAPE, other, "", tokens))
            ratio = own.micros / base.micros if own and base else None
            ratios.append("" if ratio is None else f"**{ratio:.2f}**" if ratio > limit else f"{ratio:.2f}")
        lines.append(f"| `{weights}` | {inputs} | `{other}` | {limit} | {' | '.join(ratios)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--moe", help="the moe binary to measure")
    parser.add_argument("--shapes", default=SHAPES, help="the shapes that are held to the floor (default: %(default)s)")
    parser.add_argument("--tokens", default=TOKENS, help="and their token counts (default: %(default)s)")
    args = parser.parse_args()
    try:
        if args.moe:
            measure(args.moe, args.shapes, args.tokens, args.file)
        times = read(args.file)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    print(floor_table(times), ratio_table(times), sep="\n\n")


if __name__ == "__main__":
    main()
