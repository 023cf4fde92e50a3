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


def collective_elements(compiled):
    """How many elements each array has that a collective of the program delivers to one device."""
    names = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    results = re.findall(rf" = (.*?) (?:{names})(?:-start)?\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(results))
    return sorted(math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)
