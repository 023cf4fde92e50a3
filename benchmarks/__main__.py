"""Times jaxroute beside its peers and its floor, and prints the ratios."""

import argparse
import importlib.util
import multiprocessing
import os
import pkgutil
from concurrent.futures import ProcessPoolExecutor

from benchmarks import report, suites
from benchmarks.runner import run_suite

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def main() -> None:
    """Runs each suite in a fresh process, so that none inherits another's allocator state."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all but sweep"
    )
    parser.add_argument("-k", default="", metavar="REGEX", help="run only work named like this")
    parser.add_argument("--chart", metavar="FILE", help="draw the headline rows; needs matplotlib")
    arguments = parser.parse_args()
    if arguments.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}")
    # PyTorch shares the GPU with JAX.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Some containers pin BLAS to an older processor, which halves its speed.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    rows = []
    for suite in arguments.suites or [suite for suite in SUITES if suite != "sweep"]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows += pool.submit(run_suite, suite, arguments.k).result()
    print(f"\n### Worst against the best peer\n\n{report.HEADER}")
    print(*map(report.format_row, report.worst(rows, 12)), sep="\n")
    if arguments.chart:
        report.draw_chart(rows, arguments.chart)


if __name__ == "__main__":
    main()
