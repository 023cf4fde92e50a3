"""The error for a Flax that is missing, or that doesn't import on this JAX."""

import importlib


def require_flax(api: str) -> None:
    """Imports `flax.<api>`, or says what to install."""
    try:
        importlib.import_module(f"flax.{api}")
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"jaxroute.{api} needs a Flax that works with the installed JAX, but importing "
            f"flax.{api} failed: {error}\n"
            'Install jaxroute with its flax extra, as in: pip install "<path to jaxroute>[flax]"'
        ) from error
