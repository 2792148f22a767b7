"""Tests of the verdicts, on made-up results."""

import tempfile
import unittest
from pathlib import Path

import targets
from results import Cell, Results


def cell(tokens: int, micros: float, floor: float, run: str = "sweep") -> Cell:
    return Cell(run, "qwen3", "", tokens, micros, floor, 0, 0)


def places(target: targets.Target) -> list[str]:
    return [str(check.place) for check in target.misses()]


class Targets(unittest.TestCase):
    def test_a_count_is_held_to_every_larger_one(self) -> None:
        falls, _ = targets.cliffs([[cell(8, 108, 90), cell(9, 104, 90), cell(64, 100, 90)]])
        self.assertEqual(places(falls), ["`qwen3` at 8 over 64"])

    def test_a_higher_floor_is_no_cliff(self) -> None:
        falls, _ = targets.cliffs([[cell(8, 110, 99), cell(9, 100, 90)]])
        self.assertEqual(falls.verdict(), "met in 1 of 1")

    def test_only_one_more_token_is_a_step(self) -> None:
        _, steps = targets.cliffs([[cell(8, 100, 100), cell(9, 128, 110), cell(10, 150, 120), cell(64, 900, 200)]])
        self.assertEqual(places(steps), ["`qwen3` at 9 over 8"])

    def test_near_the_floor_counts_as_no_slower_than_a_peer(self) -> None:
        peers = {("qwen3", tokens): {"fast": 100.0, "slow": 200.0} for tokens in (1, 8, 64)}
        each, mean = targets.against_peers([cell(1, 99, 50), cell(8, 104, 95), cell(64, 104, 90)], peers)
        self.assertEqual(places(each), ["`qwen3` at 64"])
        self.assertEqual(mean.verdict(), "not measured")

    def test_results_survive_their_file(self) -> None:
        found = Results("cuda (H100, sm_90)", 3.23, 793, [cell(1, 30.5, 23.4, "table")])
        with tempfile.TemporaryDirectory() as folder:
            found.save(Path(folder, "results.csv"))
            self.assertEqual(Results.load(Path(folder, "results.csv")), found)
