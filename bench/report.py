#!/usr/bin/env python3
"""Benchmarks the BF16 layer, and writes its tables against the peers and the floor, its speed targets and a plot.

FOLDER gets results.csv, report.md and performance.svg. Without --moe, the last two are made from the first.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import results
import targets
from results import TOKENS, TUNED, UNTUNED, Cell, Results

HERE = Path(__file__).parent
RUNS = ("table", "overhead", "variants", "shared", "sweep")
PEERS = {"vllm-triton": "vLLM", "ggml-gpu": "ggml", "torch-grouped": "PyTorch"}
ERNIE_SHARED_WIDTH = 3072


def sweep_tokens() -> list[int]:
    """Every small count, both sides of each power of two and of the points half-way between, and a few odd ones."""
    powers = [1 << exponent for exponent in range(4, 15)]
    counts = {*range(1, 14), 777, 3001, 10001}
    counts |= {power + step for power in powers for step in (-1, 0, 1)}
    counts |= {power * 3 // 2 + step for power in powers for step in (0, 1)}
    return sorted(count for count in counts if count <= max(TOKENS))


def arguments(run: str, args: argparse.Namespace) -> list[str]:
    """What `moe bench` takes for one run."""

    def cells(shapes: str | None, tokens: tuple[int, ...] | list[int]) -> list[str]:
        return [*(["--shape", shapes] if shapes else []), "--tokens", ",".join(map(str, tokens))]

    shared = [args.model] if args.model else ["--shape", "ernie-vl", "--shared", str(ERNIE_SHARED_WIDTH)]
    return {
        "table": cells(",".join(TUNED + UNTUNED), TOKENS),
        "overhead": [*cells(args.shapes, (1, *targets.LONG_BATCHES)), "--brief", "--overhead"],
        "variants": [*cells(args.shapes, TOKENS), "--brief", "--versus", "--skew", "1", "--batch-invariant"],
        "shared": [*shared, *cells(None, TOKENS), "--brief", "--versus", "--no-shared"],
        "sweep": [*cells(args.shapes, sweep_tokens()), "--brief"],
    }[run]


def output(name: str, command: list[str]) -> tuple[str, bool]:
    """Runs a command, and returns what it printed and whether it succeeded."""
    start = time.monotonic()
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(f"{name}: {time.monotonic() - start:.1f} s, exit status {done.returncode}", file=sys.stderr)
    return done.stdout, done.returncode == 0


def measure(args: argparse.Namespace, path: Path) -> bool:
    """Saves the results after each run, and returns whether all succeeded."""
    ceilings = args.ceilings
    if not ceilings:
        ceilings, passed = output("ceilings", [sys.executable, str(HERE / "torch_layer.py"), "--ceilings"])
        if not passed:
            sys.exit("measuring the ceilings takes PyTorch, Triton and a GPU; --ceilings gives them instead")
    common = [args.moe, "bench", "--device", args.device, "--json", "--ceilings", ceilings.strip()]
    cells: list[Cell] = []
    succeeded = True
    for run in args.runs:
        text, passed = output(run, common + arguments(run, args))
        succeeded &= passed
        if text:
            report: dict[str, Any] = json.loads(text)
            cells += [Cell.of(run, row) for row in report["rows"] if "mismatch" not in row]
            Results(report["device"], report["ceilings"]["tb_per_s"], report["ceilings"]["tflop_per_s"], cells).save(path)
    if not cells:
        sys.exit("nothing was measured")
    return succeeded


def micros(value: float | None) -> str:
    return "" if value is None else f"{value:.{1 if abs(value) < 99.95 else 0}f}"


def table(title: str, heading: list[str], rows: list[list[str]], words: int = 1) -> str:
    """A section with a table, of which the first columns are words and the others figures. No rows give no section."""
    rule = "|" + "---|" * words + "--:|" * (len(heading) - words)
    lines = ["| " + " | ".join(row) + " |" for row in (heading, *rows)]
    return "\n".join([f"## {title}\n", lines[0], rule, *lines[1:], "", ""]) if rows else ""


def peer_table(found: Results, peers: results.Peers) -> str:
    rows = []
    for shape, cells in found.by_shape("table").items():
        for cell in cells:
            times = peers.get((shape, cell.tokens), {})
            best = min(times.values(), default=None)
            ours = f"**{micros(cell.micros)}**" if best and cell.micros <= best else micros(cell.micros)
            figures = [ours, micros(cell.floor), *(micros(times.get(peer)) for peer in PEERS)]
            ratios = [f"{best / cell.micros:.2f}" if best else "", f"{cell.ratio:.2f}"]
            rows.append([f"`{shape}`" if cell is cells[0] else "", str(cell.tokens), *figures, *ratios])
    return table("BF16", ["Shape", "Tokens", "moe", "Floor", *PEERS.values(), "Best peer / moe", "moe / floor"], rows)


def by_tokens(title: str, lines: dict[str, dict[int, str]]) -> str:
    return table(title, ["Tokens", *map(str, TOKENS)], [[name, *(line.get(count, "") for count in TOKENS)] for name, line in lines.items()])


def variant_table(title: str, pairs: list[tuple[Cell, Cell]]) -> str:
    lines: dict[str, dict[int, str]] = {}
    for plain, varied in pairs:
        lines.setdefault(f"`{plain.shape}`", {})[plain.tokens] = f"{varied.micros / plain.micros:.2f}"
    return by_tokens(title, lines)


def shared_table(found: Results) -> str:
    lines: dict[str, dict[int, str]] = {}
    for whole, routed in found.pairs("shared", "no-shared"):
        for name, value in {
            f"`{whole.shape}`": whole.micros,
            "without the shared expert": routed.micros,
            "the difference": whole.micros - routed.micros,
            "its bytes and FLOPs": targets.shared_cost(found, whole, routed),
        }.items():
            lines.setdefault(name, {})[whole.tokens] = micros(value)
    return by_tokens("The shared expert", lines)


def overhead_table(found: Results) -> str:
    rows = [
        [f"`{cell.shape}`", str(cell.tokens), micros(cell.micros), micros(cell.host), f"{cell.allocations:g}", f"{cell.scratch_mib:.0f}"]
        for cell in found.cells_of("overhead")
    ]
    return table("Host time and scratch memory", ["Shape", "Tokens", "Device", "Host", "Allocations", "Scratch MiB"], rows)


def markdown(found: Results, peers: results.Peers) -> str:
    verdicts = [[target.claim, target.verdict(), target.detail()] for target in targets.judge(found, peers)]
    return "".join(
        [
            f"Microseconds a layer on {found.device}. The floor is for {found.tb_per_s:g} TB/s and {found.tflop_per_s:g} TFLOP/s.\n\n",
            table("Targets", ["Target", "Verdict", "The worst, or all that miss"], verdicts, words=3),
            peer_table(found, peers),
            variant_table("Skewed routing over uniform routing", found.pairs("variants", "skew=1")),
            variant_table("Batch invariance over the default", found.pairs("variants", "batch-invariant")),
            shared_table(found),
            overhead_table(found),
        ]
    )


def plot(found: Results, peers: results.Peers, path: Path) -> None:
    """Draws time over the floor against tokens, with a panel for each shape that has peers."""
    from matplotlib import pyplot  # only the plot needs it

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "moe", "font.size": 9, "font.family": "sans-serif"})
    figure, grid = pyplot.subplots(2, 4, figsize=(9, 4.4), sharey=True, layout="constrained")
    *panels, key = grid.flat
    measured, swept = found.by_shape("table"), found.by_shape("sweep")
    lines = {}
    for panel, shape in zip(panels, TUNED, strict=True):
        cells = measured.get(shape, [])
        for (peer, name), color in zip(PEERS.items(), ("#e69f00", "#009e73", "#999999"), strict=True):
            points = [(cell.tokens, took / cell.floor) for cell in cells if (took := peers.get((shape, cell.tokens), {}).get(peer))]
            if points:
                (lines[name],) = panel.plot(*zip(*points, strict=True), ".-", color=color, linewidth=1)
        ours = swept.get(shape, cells)
        marks = [place for place, cell in enumerate(ours) if cell.tokens in TOKENS]
        (lines["moe"],) = panel.plot(
            [c.tokens for c in ours], [c.ratio for c in ours], ".-", color="#0072b2", linewidth=1.8, markevery=marks
        )
        panel.set(title=shape, xscale="log", yscale="log", xlim=(0.7, 24000), ylim=(0.95, 8))
        panel.set_xticks(TOKENS, [f"{count // 1024}k" if count > 1024 else str(count) for count in TOKENS])
        panel.set_yticks([1, 1.5, 2, 3, 5, 8], ["1", "1.5", "2", "3", "5", "8"])
        panel.minorticks_off()
        panel.grid(axis="y", color="#e5e5e5")
        panel.spines[["top", "right"]].set_visible(False)
    key.axis("off")
    key.legend(lines.values(), lines.keys(), loc="center", frameon=False)
    figure.supxlabel("tokens", fontsize=9)
    figure.supylabel("time / floor", fontsize=9)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--moe", help="the moe binary to measure")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--shapes", default="qwen3,ernie-vl,longcat-lite", help="of the overhead, variants and sweep runs (%(default)s)")
    parser.add_argument("--model", help="a checkpoint for the shared run, in place of ernie-vl with a shared expert")
    parser.add_argument("--ceilings", metavar="TB/S,TFLOP/S", help="in place of measuring them")
    parser.add_argument("--peers", type=Path, default=HERE / "h100.csv", help="the peers' times (h100.csv)")
    args = parser.parse_args()

    saved, succeeded = args.folder / "results.csv", True
    try:
        peers = results.read_peers(args.peers)
        if args.moe:
            args.folder.mkdir(parents=True, exist_ok=True)
            succeeded = measure(args, saved)
        found = Results.load(saved)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    text = markdown(found, peers)
    print(text, end="", flush=True)
    (args.folder / "report.md").write_text(text, encoding="utf-8")
    plot(found, peers, args.folder / "performance.svg")
    sys.exit(None if succeeded else "a run failed, and its cells are missing")


if __name__ == "__main__":
    main()
