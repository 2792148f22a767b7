"""Times weight types or levels of our CPU device in turns with a baseline, and prints each one's median time over the baseline's.

A way is a type, such as q4_K, or a type and a level, such as bf16@amx.
"""

import argparse
import contextlib
import math
import statistics
import tempfile
from collections.abc import Iterator

from versus_peers import SHAPES, Side, add_timing_options, copies_of, started, take_turns


@contextlib.contextmanager
def loaded(args: argparse.Namespace, way: str) -> Iterator[Side]:
    weights, _, level = way.partition("@")
    copies = copies_of(args, args.shape, weights)
    with (
        tempfile.TemporaryDirectory() as folder,
        started(way, args.moe, folder, args.threads, copies, *SHAPES[args.shape], weights, level) as side,
    ):
        side.read()
        side.time(args.tokens, 0, 1)  # allocates the scratch memory
        yield side


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("moe", help="moe_layer")
    parser.add_argument("baseline")
    parser.add_argument("ways", nargs="+")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3")
    parser.add_argument("--tokens", type=int, default=1)
    add_timing_options(parser)
    args = parser.parse_args()

    print(f"| Way | µs | {args.baseline}, µs | Share of its time |\n|---|--:|--:|--:|")
    with loaded(args, args.baseline) as baseline:
        for way in args.ways:
            with loaded(args, way) as side:
                own, base = take_turns([side, baseline], args.tokens, math.ceil(args.round_tokens / args.tokens), args.rounds).values()
            share = statistics.median(o / b for o, b in zip(own, base, strict=True))
            print(f"| {way} | {statistics.median(own):.0f} | {statistics.median(base):.0f} | {share:.3f} |", flush=True)


if __name__ == "__main__":
    main()
