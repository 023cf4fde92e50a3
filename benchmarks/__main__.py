"""Times jaxroute beside its peers and its floor, and prints the ratios."""

import argparse
import multiprocessing
import os
import pkgutil
from concurrent.futures import ProcessPoolExecutor

from benchmarks import suites
from benchmarks.runner import run_suite

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def main() -> None:
    """Runs each suite in a fresh process, so that none inherits another's allocator state."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("-k", default="", metavar="REGEX", help="run only work named like this")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}")
    # PyTorch shares the GPU with JAX.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for suite in arguments.suites or SUITES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(run_suite, suite, arguments.k).result()


if __name__ == "__main__":
    main()
