"""`route`, with a number for each row."""

from collections.abc import Callable
from typing import Any

from jaxroute._core.arrays import ArrayInput, PyTree, as_tree
from jaxroute._core.ids import as_integers
from jaxroute._core.options import static_int
from jaxroute._layers.row_state import Numbers, number_rows
from jaxroute._ops.route import route


def check_num_experts(num_experts: Any) -> int:
    """Returns it as an int."""
    count = static_int("Experts", "num_experts", num_experts)
    if count < 1:
        raise ValueError(f"Experts: num_experts must be at least 1, got {count}.")
    return count


def row_shape(ids: ArrayInput, weights: ArrayInput | None) -> tuple[int, ...]:
    """The leading axes of `x` that count rows."""
    shape = as_integers("Experts", "ids", ids).shape
    return shape if weights is None else shape[:-1]


def run_experts(
    expert: Callable[[PyTree, Numbers, PyTree], PyTree],
    state: PyTree,
    ids: ArrayInput,
    x: PyTree,
    weights: ArrayInput | None,
    ignore_label: int | None,
) -> PyTree:
    """Routes rows through `expert(state, numbers, row)`."""
    x = as_tree("Experts", "x", x)
    rows = {"number": number_rows(row_shape(ids, weights), x), "x": x}
    return route(
        ids,
        lambda state, row: expert(state, Numbers([row["number"]]), row["x"]),
        state,
        rows,
        weights=weights,
        ignore_label=ignore_label,
    )
