"""Each device's traffic and memory, read from programs compiled for 2, 8 and 32 devices."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from tests.scaling_worker import CHOICES, EXPERTS, HIDDEN, IDS, MODEL, TABLE_ROWS, TOKENS, WIDTH

pytestmark = pytest.mark.thorough


def measure(names, axis_type, counts):
    tasks = [f"{name},{axis_type},{count}" for name in names for count in counts]
    command = [sys.executable, "-m", "tests.scaling_worker", *tasks]
    lines = subprocess.check_output(command, cwd=Path(__file__).parent.parent).splitlines()
    results = iter(map(json.loads, lines))
    return {name: {count: next(results) for count in counts} for name in names}


def assert_flat(by_count, figures=("moved", "temporaries")):
    for count, result in by_count.items():
        assert all(result[figure] <= 1.5 * by_count[2][figure] for figure in figures), count


def slots(items, devices):
    """As docs/scaling.md has it."""
    mean = items / devices
    return devices * math.ceil(max(1.25 * mean, mean + 4.5 * math.sqrt(mean)))


def test_split_tables():
    results = measure(["adam", "adam_without_kernels", "dense"], "Explicit", [2, 8, 32])
    for name, most_rows in [("adam", 4), ("adam_without_kernels", 8), ("dense", 4)]:
        assert_flat(results[name])
        for devices, result in results[name].items():
            count = slots(IDS, devices)
            assert result["moved"] == pytest.approx(8 * count * (WIDTH + 1), rel=0.01)
            assert result["temporaries"] <= 4 * most_rows * count * WIDTH
    resident = 4 * 3 * TABLE_ROWS * WIDTH
    assert results["adam"][32]["arguments"] == pytest.approx(resident, rel=1e-3)


def test_bags_are_pooled_before_they_travel():
    result = measure(["bags"], "Explicit", [8])["bags"][8]
    assert result["moved"] == 4 * 4096 * (50 + 2 * WIDTH) < 3e6
    assert result["temporaries"] < 4 * 4096 * 50 * WIDTH / 4


@pytest.mark.parametrize(("axis_type", "counts"), [("Explicit", [2, 8, 32]), ("Auto", [2, 8])])
def test_split_experts(axis_type, counts):
    results = measure(["experts"], axis_type, counts)["experts"]
    assert_flat(results)
    for devices, result in results.items():
        count, weights = slots(TOKENS * CHOICES, devices), 4 * EXPERTS * 2 * MODEL * HIDDEN
        # The first round sends rows four times. The loops over later ones, which at an even load
        # never turn, hold five more.
        assert 4 <= result["moved"] / (4 * count * (MODEL + 1)) <= 9
        assert result["temporaries"] <= 4 * count * (4 * HIDDEN + 8 * MODEL) + 2 * weights


def test_auto_axes_divide_the_work():
    for by_count in measure(["branches", "scan"], "Auto", [2, 8]).values():
        assert_flat(by_count, ("moved", "temporaries", "flops"))
