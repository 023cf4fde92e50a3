"""Checkpoints of every format open whole, and train on."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

pytest.importorskip("flax")

import orbax.checkpoint as ocp
from flax import nnx

from jaxroute import sparse
from tests.helpers import assert_close, assert_same
from tests.stored_runs import BATCHES, INTERFACES, OPTIMIZERS, as_floats

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format_1")
    shutil.unpack_archive(Path(__file__).parent / "data" / "checkpoints_format_1.zip", folder)
    return folder


def restore(path, target=None):
    if target is not None:
        return ocp.StandardCheckpointer().restore(path, target)
    # As NumPy, whichever device wrote it.
    checkpointer = ocp.PyTreeCheckpointer()
    as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
    args = jax.tree.map(lambda _: as_numpy, checkpointer.metadata(path).item_metadata.tree)
    return checkpointer.restore(path, restore_args=args)


def load(run, saved):
    if hasattr(run, "model"):
        nnx.update(run.model, saved["params"])
        nnx.update(run.optimizer, saved["optimizer"])
    elif hasattr(run, "state"):
        run.state = saved
    else:
        run.params, run.opt_state = saved["params"], saved["opt_state"]


def upgrade(run, tx, old):
    """The steps of CHANGELOG.md."""
    if hasattr(run, "model"):
        stored = old["optimizer"]
        values = jax.tree.leaves(nnx.restore_int_paths(old["params"]))
        nnx.update(run.model, jax.tree.structure(run.params).unflatten(values))
        state = sparse.carry_over(tx, nnx.state(run.model, nnx.Param), stored.get("opt_state", {}))
        nnx.update(run.optimizer.opt_state, nnx.state(state))
        run.optimizer.step[...] = stored["step"]["value"]
        return
    old["params"] = jax.tree.structure(run.params).unflatten(jax.tree.leaves(old["params"]))
    old["opt_state"] = sparse.carry_over(tx, old["params"], old["opt_state"])
    load(run, run.state.replace(**old) if hasattr(run, "state") else old)


def recorded(path):
    with np.load(f"{path}.npz") as arrays:
        return list(arrays.values())


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.thorough
def test_format_1(interface, name, folder, tmp_path):
    (tx, dtype), path = OPTIMIZERS[name], folder / f"{interface}_{name}"
    run = INTERFACES[interface](tx, dtype)
    if name in ("adam", "rowwise"):
        load(run, restore(path, run.saved()))
    else:
        upgrade(run, tx, restore(path))
    own = [
        leaf
        for keys, leaf in jax.tree.leaves_with_path(run.saved())
        if "decay" not in str(keys) and "rounding_step" not in str(keys)
    ]
    assert_same(as_floats(own), recorded(f"{path}_saved"))

    run.train(BATCHES[-1])
    # Format 1 did its arithmetic in bfloat16, and rounded to the nearest.
    tolerance = 2**-6 if "bfloat16" in name else 1e-5
    assert_close(as_floats(run.params), recorded(f"{path}_next"), tolerance)

    # In today's format, the run resumes bit for bit.
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "today", run.saved())
    resumed = INTERFACES[interface](tx, dtype)
    load(resumed, restore(tmp_path / "today", resumed.saved()))
    assert_same(as_floats(resumed.saved()), as_floats(run.saved()))
    stored = restore(tmp_path / "today")
    upgrade(resumed, tx, stored)
    assert_same(as_floats(resumed.saved()), as_floats(run.saved()))
