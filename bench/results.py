"""The measurements behind report.py, and their CSV files. Times are in microseconds."""

import csv
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any, Self

TUNED = ("ernie", "ernie-vision", "ernie-vl", "longcat", "longcat-lite", "qwen3", "mixtral")
UNTUNED = ("deepseek-v3", "gpt-oss", "olmoe")
TOKENS = (1, 8, 64, 512, 4096, 16384)

Peers = dict[tuple[str, int], dict[str, float]]
"""Each peer's time, by shape and tokens."""


@dataclass(frozen=True)
class Cell:
    run: str
    shape: str
    variant: str
    tokens: int
    micros: float
    floor: float
    touched_bytes: float
    flops: float
    # Only the overhead run measures these.
    host: float = 0
    allocations: float = 0
    scratch_mib: float = 0

    @classmethod
    def of(cls, run: str, row: dict[str, Any]) -> Self:
        """The cell for a row of `moe bench --json`."""
        figures = [row[key] for key in ("microseconds", "floor_microseconds", "touched_bytes", "flops")]
        if overhead := row.get("overhead"):
            figures += [overhead["host_microseconds"], overhead["allocations"], overhead["scratch_bytes"] / 2**20]
        return cls(run, row["shape"], row.get("variant", ""), row["tokens"], *(float(f"{figure:.6g}") for figure in figures))

    @property
    def ratio(self) -> float:
        return self.micros / self.floor

    def __str__(self) -> str:
        return f"`{self.shape}` at {self.tokens}"


@dataclass(frozen=True)
class Results:
    device: str
    tb_per_s: float
    tflop_per_s: float
    cells: list[Cell]

    def save(self, path: Path) -> None:
        """Writes a row with the device and its ceilings, a heading, and the cells."""
        with path.open("w", encoding="utf-8", newline="") as file:
            head = [(self.device, self.tb_per_s, self.tflop_per_s), [field.name for field in fields(Cell)]]
            csv.writer(file, lineterminator="\n").writerows([*head, *map(astuple, self.cells)])

    @classmethod
    def load(cls, path: Path) -> Self:
        with path.open(encoding="utf-8", newline="") as file:
            try:
                (device, bandwidth, rate), _, *rows = csv.reader(file)
                cells = [Cell(run, shape, variant, int(tokens), *map(float, rest)) for run, shape, variant, tokens, *rest in rows]
                return cls(device, float(bandwidth), float(rate), cells)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{path} is not a file of results: {error}") from error

    def cells_of(self, run: str, variant: str = "") -> list[Cell]:
        return [cell for cell in self.cells if (cell.run, cell.variant) == (run, variant)]

    def by_shape(self, run: str) -> dict[str, list[Cell]]:
        shapes: dict[str, list[Cell]] = {}
        for cell in self.cells_of(run):
            shapes.setdefault(cell.shape, []).append(cell)
        return shapes

    def pairs(self, run: str, variant: str) -> list[tuple[Cell, Cell]]:
        """Each plain cell with that of a variant."""
        varied = {(cell.shape, cell.tokens): cell for cell in self.cells_of(run, variant)}
        return [(cell, varied[key]) for cell in self.cells_of(run) if (key := (cell.shape, cell.tokens)) in varied]


def read_peers(path: Path) -> Peers:
    """Reads the BF16 rows of peer,shape,type,tokens,microseconds, but for the floor's."""
    peers: Peers = {}
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.reader(file):
            if len(row) == 5 and row[0] != "floor" and row[2] == "bf16":
                peers.setdefault((row[1], int(row[3])), {})[row[0]] = float(row[4])
    return peers
