"""Every example in the manual and in the docstrings runs."""

import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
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
        if "flax" in example:
            pytest.importorskip("flax")
        exec(compile(example, page.name, "exec"), namespace)


@pytest.mark.parametrize("name", jaxroute.__all__)
def test_docstring(name):
    names = {"jax": jax, "jnp": jnp, **vars(jaxroute)}
    (test,) = doctest.DocTestFinder().find(getattr(jaxroute, name), globs=names)
    result = doctest.DocTestRunner().run(test)
    assert result.attempted
    assert not result.failed
