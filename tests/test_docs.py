"""Every example in the manual and in the docstrings runs."""

import doctest
import importlib.util
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxroute

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.usefixtures("standard_promotion")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(p)],
    ids=lambda p: p.name,
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": page.stem}
    for example in examples(page):
        for optional in ("flax", "equinox", "keras"):
            if optional in example and not importlib.util.find_spec(optional):
                pytest.skip(f"the rest of the page needs {optional}")
        exec(compile(example, page.name, "exec"), namespace)


FUNCTIONS = {
    name: getattr(module, name)
    for module in (jaxroute, jaxroute.sparse)
    for name in module.__all__
    if name.islower()
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring(name):
    names = {"jax": jax, "jnp": jnp, "optax": optax, "jaxroute": jaxroute, **FUNCTIONS}
    (test,) = doctest.DocTestFinder().find(FUNCTIONS[name], globs=names)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted
    assert not result.failed
