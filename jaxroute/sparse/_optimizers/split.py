"""Splits an optimizer's update into a part for each table's rows, and the rest."""

from typing import NamedTuple

from jaxroute.sparse._optimizers.graph import Value, array_ancestors
from jaxroute.sparse._optimizers.row_wise import NotRowWiseError, Rows, follow_rows
from jaxroute.sparse._optimizers.update_trace import UpdateTrace


class Split(NamedTuple):
    """Tables are numbered by their position among the gradient's leaves."""

    rows: dict[Value, Rows]
    state_of: dict[int, list[int]]
    """For each table, the positions of the state's leaves that have a row for each of its rows."""


def split_update(trace: UpdateTrace, tables: list[int], starts_as_weights: list[bool]) -> Split:
    """Raises unless leaving the untouched rows out is right."""
    try:
        rows = _follow_through_state(trace, tables)
    except NotRowWiseError as error:
        raise ValueError(
            f"sparse.lazy: this optimizer does not work row by row: {error}. Give the tables "
            "one that does, such as adam or adagrad, with lazy(optax.multi_transform(...)) and "
            "labels chosen by name. Put global-norm clipping first in a chain."
        ) from None
    state_of: dict[int, list[int]] = {k: [] for k in tables}
    for position, new in enumerate(trace.new_state):
        if new in rows:
            state_of[rows[new].table].append(position)
    if _tracks_weights(trace, state_of, starts_as_weights):
        raise ValueError(
            "sparse.lazy: this optimizer keeps a running average of a table's weights, which "
            "would go stale while a row is idle. Average outside the optimizer, every so many "
            "steps: average = optax.incremental_update(params, average, step_size)."
        )
    return Split(rows, state_of)


def _follow_through_state(trace: UpdateTrace, tables: list[int]) -> dict[Value, Rows]:
    inputs = {each[k]: Rows(k) for each in (trace.grads, trace.params) if each for k in tables}
    # A leaf of the state belongs to the table that it is made from, maybe through another leaf.
    while True:
        rows = follow_rows(trace.steps, inputs, [trace.grads[k] for k in tables])
        pairs = zip(trace.state, trace.new_state, strict=True)
        by_row = {old: new for old, new in pairs if new in rows}
        if any(rows[new].axis != 0 or old.shape != new.shape for old, new in by_row.items()):
            raise NotRowWiseError("its state is not laid out by row")
        if by_row.keys() <= inputs.keys():
            break
        inputs |= {old: rows[new] for old, new in by_row.items()}
    if any(rows.get(update, Rows(k)) != Rows(k) for k, update in enumerate(trace.updates)):
        raise NotRowWiseError("it uses a table's rows to update something else")
    return rows


def _tracks_weights(
    trace: UpdateTrace, state_of: dict[int, list[int]], starts_as_weights: list[bool]
) -> bool:
    """Decay may pass through a moment, but a moment starts without weights, and moves them."""
    positions = [position for own in state_of.values() for position in own]
    if any(starts_as_weights[position] for position in positions):
        return True
    feeding_updates = trace.feeding_updates()
    onlookers = [trace.new_state[p] for p in positions if trace.state[p] not in feeding_updates]
    return not array_ancestors(onlookers).isdisjoint(trace.params)
