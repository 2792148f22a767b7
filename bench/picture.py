#!/usr/bin/env python3
"""Draws our speed-up over the best peer of each cell, from the times that strongest.py saved."""

import argparse
from pathlib import Path

from matplotlib import pyplot
from results import TOKENS
from strongest import PEERS, fastest

COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9")  # people who are colour-blind can tell these apart
SPEEDUPS = (0.6, 0.8, 1, 1.25, 1.5, 2, 2.5)


def draw(times: Path, picture: Path) -> None:
    """Draws a panel for each weight type, with a line for each shape."""
    ours, peers = fastest(times), fastest(PEERS)
    colors = dict(zip(sorted({cell.shape for cell in peers}), COLORS, strict=True))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "moe", "font.size": 9, "font.family": "sans-serif"})
    figure, grid = pyplot.subplots(2, 4, figsize=(9, 4.2), sharex=True, sharey=True, layout="constrained")
    lines = {}
    for panel, kind in zip(grid.flat, sorted({cell.kind for cell in peers}), strict=True):
        panel.axhspan(SPEEDUPS[0], 1, color="#eeeeee")
        for shape, color in colors.items():
            if cells := sorted(cell for cell in peers.keys() & ours.keys() if cell[:2] == (kind, shape)):
                speedups = [peers[cell] / ours[cell] for cell in cells]
                (lines[shape],) = panel.plot([cell.tokens for cell in cells], speedups, ".-", color=color, linewidth=1.2)
        panel.set(title=kind, xscale="log", yscale="log", ylim=(SPEEDUPS[0], SPEEDUPS[-1]))
        panel.set_xticks(TOKENS, [f"{count // 1024}k" if count > 1024 else str(count) for count in TOKENS])
        panel.set_yticks(SPEEDUPS, [f"{speedup:g}×" for speedup in SPEEDUPS])
        panel.minorticks_off()
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(lines), frameon=False)
    figure.supxlabel("tokens (in the grey area, a peer is faster)", fontsize=9)
    figure.supylabel("speed-up over the fastest peer", fontsize=9)
    figure.savefig(picture, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, metavar="FILE")
    parser.add_argument("picture", type=Path, metavar="PICTURE")
    args = parser.parse_args()
    draw(args.times, args.picture)


if __name__ == "__main__":
    main()
