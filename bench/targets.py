"""The speed targets of the BF16 layer, and how results stand against them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import geometric_mean

from results import TOKENS, TUNED, UNTUNED, Cell, Peers, Results

VLLM_SHAPES = ("ernie", "ernie-vision", "qwen3", "mixtral")
MASKED_SHAPES = ("ernie-vl", "longcat", "longcat-lite")
FLOOR_LIMITS = {8: 1.15, 64: 1.15, 512: 1.25, 4096: 1.6, 16384: 1.6}
LONG_BATCHES = (16384, 163840)


@dataclass(frozen=True)
class Check:
    """A figure, and the most that it may be."""

    place: object
    value: float
    limit: float

    def __str__(self) -> str:
        return f"{self.place}: {self.value:.4g} (limit {self.limit:.4g})"


@dataclass(frozen=True)
class Target:
    claim: str
    checks: list[Check]

    def misses(self) -> list[Check]:
        return [check for check in self.checks if check.value > check.limit]

    def verdict(self) -> str:
        if not self.checks:
            return "not measured"
        missed = len(self.misses())
        return f"**missed** in {missed} of {len(self.checks)}" if missed else f"met in {len(self.checks)} of {len(self.checks)}"

    def detail(self) -> str:
        worst = sorted(self.checks, key=lambda check: check.value / (check.limit or 1))[-1:]
        return "; ".join(map(str, self.misses() or worst))


def shared_cost(found: Results, whole: Cell, routed: Cell) -> float:
    """The time to read the shared expert's weights, plus that of its arithmetic, at the ceilings."""
    return ((whole.touched_bytes - routed.touched_bytes) / found.tb_per_s + (whole.flops - routed.flops) / found.tflop_per_s) / 1e6


def against_peers(cells: list[Cell], peers: Peers) -> Iterator[Target]:
    best = {cell: min(peers[key].values()) for cell in cells if (key := (cell.shape, cell.tokens)) in peers}
    yield Target(
        "No slower than the best peer, or within 1.1× of the floor (µs)",
        [Check(cell, cell.micros, max(peer, 1.1 * cell.floor)) for cell, peer in best.items()],
    )
    gains = [peer / cell.micros for cell, peer in best.items() if cell.shape in VLLM_SHAPES]
    mean = [geometric_mean(gains)] if len(gains) == len(VLLM_SHAPES) * len(TOKENS) else []
    yield Target(
        "1.15× as fast as the best peer, in the geometric mean of vLLM's shapes",
        [Check(f"{gain:.3f}× as fast, or of its time", 1 / gain, 1 / 1.15) for gain in mean],
    )


def against_floor(cells: list[Cell]) -> Iterator[Target]:
    yield Target(
        "`ernie-vl` and the `longcat` shapes over the floor",
        [Check(cell, cell.ratio, FLOOR_LIMITS[cell.tokens]) for cell in cells if cell.shape in MASKED_SHAPES and cell.tokens > 1],
    )
    yield Target(
        "One token within 1.1× the floor plus 8 µs (µs)",
        [Check(cell, cell.micros, 1.1 * cell.floor + 8) for cell in cells if cell.tokens == 1],
    )
    tuned = {count: [cell.ratio for cell in cells if cell.shape in TUNED and cell.tokens == count] for count in TOKENS}
    yield Target(
        "Untuned shapes over the floor, within 10% of the tuned shapes' geometric mean",
        [Check(c, c.ratio, 1.1 * geometric_mean(tuned[c.tokens])) for c in cells if c.shape in UNTUNED and tuned[c.tokens]],
    )


def slowdown(fewer: Cell, more: Cell) -> float:
    """A count's time over a larger one's. Where the smaller drew more experts, its higher floor is allowed for."""
    return fewer.micros / more.micros / max(fewer.floor / more.floor, 1)


def cliffs(sweeps: list[list[Cell]]) -> Iterator[Target]:
    """Judges sweeps of rising token counts."""
    falls = [
        max((Check(f"{cell} over {more.tokens}", slowdown(cell, more), 1.05) for more in cells[place:]), key=lambda check: check.value)
        for cells in sweeps
        for place, cell in enumerate(cells[:-1], 1)
    ]
    yield Target("No count 5% slower than a larger one", falls)
    steps = [(cell, after) for cells in sweeps for cell, after in pairwise(cells) if after.tokens == cell.tokens + 1]
    yield Target(
        "One more token raises the ratio to the floor by at most 15%",
        [Check(f"{after} over {cell.tokens}", after.ratio / cell.ratio, 1.15) for cell, after in steps],
    )


def variants(found: Results) -> Iterator[Target]:
    yield Target(
        "Skewed routing at most 5% slower than uniform",
        [Check(even, skewed.micros / even.micros, 1.05) for even, skewed in found.pairs("variants", "skew=1")],
    )
    shared = found.pairs("shared", "no-shared")
    yield Target(
        "The shared expert costs at most its bytes and FLOPs plus 10% (µs)",
        [Check(whole, whole.micros - routed.micros, 1.1 * shared_cost(found, whole, routed)) for whole, routed in shared],
    )


def overheads(cells: list[Cell]) -> Iterator[Target]:
    single = [cell for cell in cells if cell.tokens == 1]
    yield Target("One token takes under 15 µs of host time", [Check(cell, cell.host, 15) for cell in single])
    yield Target("One token allocates nothing", [Check(cell, cell.allocations, 0) for cell in single])
    long = [(a, b) for a, b in pairwise(cells) if a.shape == b.shape and (a.tokens, b.tokens) == LONG_BATCHES]
    yield Target("163840 tokens take at most 11 times as long as 16384", [Check(b, b.micros / a.micros, 11) for a, b in long])
    yield Target("163840 tokens take no more scratch than 16384 (MiB)", [Check(b, b.scratch_mib, a.scratch_mib) for a, b in long])


def judge(found: Results, peers: Peers) -> list[Target]:
    cells = found.cells_of("table")
    return [
        *against_peers(cells, peers),
        *against_floor(cells),
        *cliffs(list(found.by_shape("sweep").values())),
        *variants(found),
        *overheads(found.cells_of("overhead")),
    ]
