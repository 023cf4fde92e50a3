"""Forces each way of running route, switch_rows and masked_scan, whatever the size or platform."""

import contextlib
from unittest import mock

from jaxroute._ops import blocks, masked_scan, route, switch_rows


def _otherwise(tactic, otherwise, *operands):
    return otherwise(*operands)


LARGE = [
    (route, "MOST_COPIED_PARAMETERS", 0),
    (route, "FREE_PARAMETERS_PER_ROW", 0),
    (route, "MOST_UNLOOPED_COST", 0),
    (switch_rows, "MOST_UNGROUPED_COST", 0),
    (masked_scan, "LEAST_STEP_COST", 0),
    (blocks, "TURN_COST", 0),
]
SETTINGS = {
    "small": [],
    "large": LARGE,
    "accelerator": [
        *LARGE,
        *((m, "on_one_cpu", _otherwise) for m in (route, switch_rows, masked_scan)),
    ],
}


@contextlib.contextmanager
def forced(name):
    with contextlib.ExitStack() as stack:
        for setting in SETTINGS[name]:
            stack.enter_context(mock.patch.object(*setting))
        yield
