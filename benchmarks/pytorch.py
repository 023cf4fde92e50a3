"""PyTorch as a peer, on the device that JAX uses."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Contender


def device() -> str:
    """PyTorch's name for JAX's default device."""
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def tensor(x: Any, *, grad: bool = False) -> Any:
    """A copy of an array. Ids become int64, the dtype that every PyTorch op takes."""
    import torch

    if x.dtype == jax.numpy.bfloat16:
        copy = torch.from_numpy(np.array(x, np.float32)).bfloat16()
    else:
        copy = torch.from_numpy(np.array(x, np.int64 if x.dtype == np.int32 else None))
    return copy.to(device()).requires_grad_(grad)


def contender(
    step: Callable[[int], Any], result: Callable[[Any], Any] | None = lambda out: out
) -> Contender:
    """Wraps a step that returns tensors."""
    import torch

    def finished_step(n: int) -> Any:
        out = step(n)
        if on_gpu:
            torch.cuda.synchronize()
        return out

    def to_numpy(out: Any) -> Any:
        return jax.tree.map(lambda t: t.detach().float().cpu().numpy(), result(out))

    on_gpu = device() == "cuda"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    return Contender(finished_step, result and to_numpy, spins=True)
