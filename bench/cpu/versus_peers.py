"""Times one routed layer on our CPU device and on its peers, in turns, and prints a table of the medians.

Exits 1 if a peer's output differs from ours, or if a cell is slower than the best peer by more than the noise.

Each side is a process that keeps its weights loaded. Ours writes the layer to a folder, and the peers read it from there. After a
side has printed "ready", it answers each line "TOKENS FIRST CALLS" with the microseconds that a call took and the last token's output.
The calls are numbered from FIRST on, and a call's number picks its input and its copy of the weights. A peer that lacks the
layout that it is asked for exits at once.
"""

import argparse
import contextlib
import math
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

SHAPES = {"qwen3": (2048, 768, 128, 8), "ernie": (2560, 1536, 64, 6)}
BITS = {
    "bf16": 16,
    "q8_0": 8.5,
    "q6_K": 6.56,
    "q4_K": 4.5,
    "q3_K": 3.44,
    "q2_K": 2.63,
    "iq4_xs": 4.25,
    "iq3_xxs": 3.06,
    "iq2_xs": 2.31,
    "iq1_s": 1.56,
    "mxfp4": 4.25,
}
LEAST_BITS = 1.125
# Each peer's column, program and layout. llama.cpp repacks weights by default, and ik_llama.cpp only with --run-time-repack.
PEERS = [("ggml", "ggml", "plain"), ("ggml", "ggml", "repack"), ("ik", "ik", "plain"), ("ik repacked", "ik", "repack")]
NOISE = 0.03
# The peers round activations to 8 bits, and some of their kernels round the weights again.
LARGEST_ERROR = 0.15
# A peer's layout is left out of a cell if the untimed first round took this much longer in it than in the other layout.
CLEARLY_SLOWER = 1.4
COLD_FACTOR = 6
LAST_LEVEL = Path("/sys/devices/system/cpu/cpu0/cache/index3/size")


class Side:
    """A process that times the layer. It is stopped between its turns, so that its idle threads take no time from another's."""

    def __init__(self, name: str, process: subprocess.Popen[str]) -> None:
        self.name, self.process = name, process

    def read(self) -> list[str]:
        """Returns the words of the next line, and none if the process has ended well."""
        assert self.process.stdout
        words: list[str] = self.process.stdout.readline().split()
        if not words and self.process.wait() != 0:
            sys.exit(f"{self.name} failed")
        self.process.send_signal(signal.SIGSTOP)
        return words

    def time(self, tokens: int, first: int, calls: int) -> tuple[float, list[float]]:
        """Returns the microseconds of a call, and the last token's output."""
        self.process.send_signal(signal.SIGCONT)
        print(tokens, first, calls, file=self.process.stdin, flush=True)
        micros, *output = map(float, self.read())
        return micros, output


@contextlib.contextmanager
def started(name: str, *command: object) -> Iterator[Side]:
    with subprocess.Popen([str(word) for word in command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Side(name, process)
        finally:
            process.kill()


def take_turns(sides: list[Side], tokens: int, calls: int, rounds: int) -> dict[Side, list[float]]:
    """Returns each side's time in each round. Every other round runs the sides in reverse order."""
    times: dict[Side, list[float]] = {side: [] for side in sides}
    for turn in range(1, rounds + 1):
        for side in sides[:: 1 if turn % 2 else -1]:
            times[side].append(side.time(tokens, turn * calls, calls)[0])
    return times


def copies_of(args: argparse.Namespace, shape: str, weights: str) -> int:
    """Returns how many copies of a layer keep its weights out of the cache. A type that is not listed counts as the smallest."""
    hidden, width, experts, _ = SHAPES[shape]
    cache_kib = args.cache_kib or int(LAST_LEVEL.read_text().strip().removesuffix("K"))
    return math.ceil(COLD_FACTOR * 1024 * cache_kib / (3 * hidden * width * experts * BITS.get(weights, LEAST_BITS) / 8))


def add_timing_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", required=True)
    parser.add_argument("--rounds", type=int, default=5, help="how often each side is timed")
    parser.add_argument("--round-tokens", type=int, default=64, help="a round repeats a small batch until it has this many tokens")
    parser.add_argument("--cache-kib", type=int, help=f"the weights fill {COLD_FACTOR} times this much (default: the last-level cache)")


def time_cell(ours: Side, peers: list[Side], tokens: int, calls: int, rounds: int) -> tuple[list[float], dict[str, list[float]], float]:
    """Returns our time in each round, each peer's in its faster layout, and the largest error of a peer's output."""
    _, want = ours.time(tokens, 0, calls)
    first, errors = {}, []
    for peer in peers:
        first[peer], got = peer.time(tokens, 0, calls)
        errors.append(math.dist(got, want) / math.hypot(*want))
        if not errors[-1] <= LARGEST_ERROR:
            sys.exit(f"at {tokens} tokens, the output of {peer.name} is off by {errors[-1]:.2g} of ours")
    kept = [p for p in peers if all(first[p] < CLEARLY_SLOWER * first[other] for other in peers if other.name == p.name)]
    times = take_turns([ours, *kept], tokens, calls, rounds)
    slowest_first = sorted(kept, key=lambda peer: statistics.median(times[peer]), reverse=True)
    return times[ours], {peer.name: times[peer] for peer in slowest_first}, max(errors)


def compare(args: argparse.Namespace, shape: str, weights: str) -> Iterator[tuple[float, float]]:
    """Prints the rows of one layer, and yields their speed-ups: over ggml and ik, and over the best of all the columns."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        layer = (folder, args.threads, copies_of(args, shape, weights), *SHAPES[shape], weights)
        ours = stack.enter_context(started("moe", args.moe, *layer))
        ours.read()
        peers = [stack.enter_context(started(column, getattr(args, program), *layer, layout)) for column, program, layout in PEERS]
        peers = [peer for peer in peers if peer.read()]
        for tokens in args.tokens:
            own, theirs, error = time_cell(ours, peers, tokens, math.ceil(args.round_tokens / tokens), args.rounds)
            theirs.setdefault("ik repacked", theirs["ik"])
            ratios = {column: statistics.median(t / o for t, o in zip(times, own, strict=True)) for column, times in theirs.items()}
            usual, best = min(ratios["ggml"], ratios["ik"]), min(ratios.values())
            medians = " | ".join(f"{statistics.median(times):.0f}" for times in (own, theirs["ggml"], theirs["ik"], theirs["ik repacked"]))
            print(f"| {shape} | {weights} | {tokens} | {medians} | {usual:.2f} | {best:.2f} | {error:.0e} |", flush=True)
            yield usual, best


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("moe", help="moe_layer")
    parser.add_argument("ggml", help="ggml_layer, linked to a ggml that was compiled for this processor")
    parser.add_argument("ik", help="the same for the ggml of ik_llama.cpp")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--types", nargs="+", choices=BITS, default=list(BITS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64, 512])
    add_timing_options(parser)
    args = parser.parse_args()

    print("| Shape | Type | Tokens | moe, µs | ggml | ik | ik repacked | Speed-up | Over ik repacked too | Peers' error |")
    print("|---|---|" + "--:|" * 8)
    usual, best = zip(*(cell for shape in args.shapes for weights in args.types for cell in compare(args, shape, weights)), strict=True)
    for over, ratios in ("ggml and ik", usual), ("ik repacked too", best):
        mean, slower = statistics.geometric_mean(ratios), sum(ratio < 1 - NOISE for ratio in ratios)
        print(f"\nOver {over}, the geometric mean is {mean:.2f}, the least {min(ratios):.2f}; {slower} of {len(ratios)} cells are slower.")
    return int(min(best) < 1 - NOISE)


if __name__ == "__main__":
    sys.exit(main())
