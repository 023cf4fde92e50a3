import math
import re

import jax
import pytest
from jax.sharding import AxisType

both_axis_types = pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def cpu_mesh(axis_type, shape=(2, 2)):
    """Four CPU devices, which a machine with an accelerator has too."""
    return jax.make_mesh(shape, ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))


def _collective_results(compiled):
    names = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    for results, name in re.findall(rf" = (.*?) ({names})(?:-start)?\(", compiled.as_text()):
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", results):
            yield name, int(bits or 8) // 8, math.prod(int(n) for n in shape.split(",") if n)


def collective_elements(compiled):
    """How many elements each array has that a collective of the program delivers to one device."""
    return sorted(count for _, _, count in _collective_results(compiled))


def collective_bytes(compiled):
    """The larger of the operand and the result, added up over collectives. A loop counts once."""
    devices = len(jax.tree.leaves(compiled.input_shardings)[0].device_set)
    return sum(
        size * count * (devices if name == "reduce-scatter" else 1)
        for name, size, count in _collective_results(compiled)
    )
