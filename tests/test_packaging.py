import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_import_loads_no_flax_optax_or_numba_and_starts_no_backend():
    result = run(
        "import sys, jax, jaxroute\n"
        "assert not {'flax', 'optax', 'numba'} & set(sys.modules)\n"
        # JAX refuses this once a backend has started.
        "jax.config.update('jax_num_cpu_devices', 3)"
    )
    assert result.returncode == 0, result.stderr


def test_small_inputs_need_no_numba():
    result = run(
        "import sys; sys.modules['numba'] = None\n"
        "import jax.numpy as jnp, jaxroute\n"
        "tx, params = jaxroute.sparse.rowwise_adagrad(0.1), {'embedding': jnp.ones((999, 8))}\n"
        "loss = lambda p: jaxroute.embed_bag([[1, 2]] * 16, p['embedding']).sum()\n"
        "tx.update(jaxroute.sparse.grad(loss)(params), tx.init(params), params)"
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_without_flax_the_error_says_what_to_install(api):
    result = run(f"import sys; sys.modules['flax'] = None; import jaxroute.{api}")
    assert f"ImportError: jaxroute.{api} needs a Flax" in result.stderr
    assert "[flax]" in result.stderr


def test_run_calls_pip_only_when_something_has_changed(tmp_path):
    shutil.copy(Path(__file__).parent.parent / "run", tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for program in ("pip", "python"):
        (tmp_path / ".venv/bin" / program).write_text(f'#!/bin/sh\necho {program} "$@"\n')
        (tmp_path / ".venv/bin" / program).chmod(0o755)

    def installs(version, **variables):
        (tmp_path / "pyproject.toml").write_text(version)
        variables["PATH"] = os.environ["PATH"]
        output = subprocess.check_output([tmp_path / "run", "test"], env=variables, text=True)
        return [line.split()[-1] for line in output.splitlines() if line.startswith("pip")]

    assert [installs("1"), installs("1"), installs("2")] == [[".[flax,test]"], [], [".[flax,test]"]]
    assert installs("2", GPU="cuda13") == [".[flax,test,cuda13]"]
    assert installs("2") == []
