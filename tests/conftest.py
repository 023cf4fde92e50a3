import gc
import os
from importlib.metadata import version

# Nearly all test time is compilation of tiny programs, which LLVM's optimizer would only slow.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 " + os.environ.get("XLA_FLAGS", "")
)
if version("jaxlib").startswith("0.10."):
    # Its older code generator compiles twice as fast. `helpers.compiled` uses the default one.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# Test workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest
from hypothesis import HealthCheck, settings

# Tracing makes many long-lived objects, and source locations that no test reads.
gc.set_threshold(100_000)
jax.config.update("jax_include_full_tracebacks_in_locations", False)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=20,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=["inline", "kernel", "portable", "tiled"])
def every_form(request, form_of_the_case):
    from jaxroute._primitives.forms import named_form

    with named_form(request.param):
        yield


@pytest.fixture(autouse=True)
def form_of_the_case(request):
    from jaxroute._primitives.forms import named_form

    case = getattr(request.node, "callspec", None) and request.node.callspec.params.get("case")
    with named_form(getattr(case, "form", None)):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def standard_promotion():
    """Flax, optax and checkify are not written for strict promotion."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
