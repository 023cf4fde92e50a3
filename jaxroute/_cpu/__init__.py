"""Numba kernels that XLA calls. Imported only when a primitive is lowered to one."""
