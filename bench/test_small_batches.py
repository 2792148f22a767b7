import unittest

from small_batches import Cell, Time, floor_table, ratio_table

TIMES = {
    Cell("qwen3", "q4_0", "", 1): Time(23, 10),
    Cell("qwen3", "q4_0", "", 8): Time(69.5, 50),
    Cell("qwen3", "q4_0", "f32", 1): Time(46, 10),
    Cell("qwen3", "iq2_xs", "", 1): Time(27.6, 5),
}


class SmallBatches(unittest.TestCase):
    def test_a_cell_over_its_target_is_named(self) -> None:
        self.assertIn("| `q4_0` | 2 | 1 | `qwen3` at 8 (2.5) |", floor_table(TIMES).splitlines())

    def test_each_type_meets_its_own_limit(self) -> None:
        lines = ratio_table(TIMES).splitlines()
        self.assertIn("| `iq2_xs` |  | `q4_0` | 1.3 | 1.20 |  |  |", lines)
        self.assertIn("| `q4_0` | f32 | `q4_0` | 1.05 | **2.00** |  |  |", lines)
