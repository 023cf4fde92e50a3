import jax


def cpu_mesh(axis_type):
    """Four CPU devices, which a machine with an accelerator has too."""
    return jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
