"""Runs one suite and prints its table."""

import importlib
import re
from typing import Any

import jax

from benchmarks import harness, report


def run_suite(suite: str, pattern: str) -> list[dict[str, Any]]:
    """Runs the contests whose names match, and returns their rows."""
    print(f"\n### {suite} (JAX {jax.__version__}, {jax.devices()[0].device_kind})\n")
    print(report.HEADER, flush=True)
    # On a GPU, float32 products would otherwise be rounded to TF32, and differently for each side.
    jax.config.update("jax_default_matmul_precision", "highest")
    rows = []
    for contest in importlib.import_module(f"benchmarks.suites.{suite}").contests():
        if re.search(pattern, contest.name):
            for row in harness.run(contest):
                print(report.format_row(row), flush=True)
                rows.append(row)
    return rows
