# %% [markdown]
# # A mixture of experts
#
# A router sends each image to 2 of 16 small networks, and `route` runs only those. The images are
# scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.

# %%
import importlib.util
import pathlib
import subprocess
import sys

# Set this to the path of your clone of jaxroute, or to its URL as "git+https://...".
SOURCE = ".."

if not all(map(importlib.util.find_spec, ["jaxroute", "sklearn", "matplotlib"])):
    if "://" not in SOURCE and not pathlib.Path(SOURCE, "pyproject.toml").exists():
        raise FileNotFoundError("Set SOURCE, above, to say where jaxroute is.")
    url = SOURCE if "://" in SOURCE else pathlib.Path(SOURCE).resolve().as_uri()
    subprocess.check_call(
        [sys.executable, "-m", "pip", "install", "-q", f"jaxroute[notebooks] @ {url}"]
    )

# %%
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxroute

images, digits = load_digits(return_X_y=True)
images = (images / 8 - 1).astype(np.float32)
rng = np.random.default_rng(0)
held_out, train = np.split(rng.permutation(len(images)), [400])

# %% [markdown]
# ## The model
#
# An expert is a function of its own parameters and one row. There is no capacity to set, and no
# image is dropped however uneven the load.

# %%
EXPERTS, TOP, HIDDEN = 16, 2, 256


def expert(params, image):
    return jax.nn.gelu(image @ params["in"]) @ params["out"]


def routed(ids, weights, params, images):
    return jaxroute.route(ids, expert, params, images, weights=weights)


def run_everything(ids, weights, params, images):
    results = jax.vmap(expert, (0, None), 1)(params, images)
    return (jnp.take_along_axis(results, ids[..., None], axis=1) * weights[..., None]).sum(1)


def forward(params, images, mix=routed):
    probabilities = jax.nn.softmax((images - images.mean(0)) @ params["router"])
    weights, ids = jax.lax.top_k(probabilities, TOP)
    logits = mix(ids, weights / weights.sum(1, keepdims=True), params["experts"], images)
    return logits, ids, probabilities


def loss(params, images, digits, balance, mix):
    logits, ids, probabilities = forward(params, images, mix)
    shares = jnp.bincount(ids.ravel(), length=EXPERTS) / ids.size
    unevenness = EXPERTS * shares @ probabilities.mean(0)
    return (
        optax.softmax_cross_entropy_with_integer_labels(logits, digits).mean()
        + balance * unevenness
    )


tx = optax.adam(3e-3)


@jax.jit(static_argnames="mix")
def step(params, state, batch, balance, mix=routed):
    updates, state = tx.update(jax.grad(loss)(params, *batch, balance, mix), state)
    return optax.apply_updates(params, updates), state


def draw(*shape):
    return jnp.asarray(rng.standard_normal(shape, np.float32) / shape[-2] ** 0.5)


start = {
    "router": draw(64, EXPERTS),
    "experts": {"in": draw(EXPERTS, 64, HIDDEN), "out": draw(EXPERTS, HIDDEN, 10)},
}

# %% [markdown]
# ## Load per expert
#
# Left alone, the router favours a few experts. A small balancing loss spreads the images out.

# %%
for shift, balance in [(-0.2, 0.0), (0.2, 0.1)]:
    params, state = start, tx.init(start)
    for rows in rng.choice(train, (300, 256)):
        params, state = step(params, state, (images[rows], digits[rows]), balance)
    logits, ids, _ = jax.jit(forward)(params, images[held_out])
    accuracy = (logits.argmax(1) == digits[held_out]).mean()
    loads = np.bincount(np.ravel(ids), minlength=EXPERTS)
    plt.bar(
        np.arange(EXPERTS) + shift, loads, 0.4, label=f"balance {balance}: accuracy {accuracy:.3f}"
    )
plt.gca().set(xlabel="expert", ylabel="held-out images", xticks=range(EXPERTS))
plt.legend()
plt.show()

# %% [markdown]
# ## The time saved
#
# Both ways give the same step. Here it is timed on the whole training set.

# %%
batch, milliseconds = jax.device_put((images[train], digits[train])), {}
for name, mix in [("route", routed), ("run every expert", run_everything)]:
    times = []
    for _ in range(15):
        began = time.perf_counter()
        jax.block_until_ready(step(params, state, batch, 0.1, mix))
        times.append(time.perf_counter() - began)
    milliseconds[name] = 1e3 * np.median(times)
np.testing.assert_allclose(
    *(loss(params, *batch, 0.1, mix) for mix in (routed, run_everything)), 1e-4
)

plt.figure(figsize=(6, 1.5))
plt.bar_label(plt.barh(list(milliseconds), list(milliseconds.values())), fmt="%.1f")
plt.xlabel("milliseconds for a training step")
plt.margins(x=0.1)
plt.show()

means = np.stack([images[train][digits[train] == digit].mean(0) for digit in range(10)])
nearest = ((images[held_out, None] - means) ** 2).sum(-1).argmin(1)
baseline = (nearest == digits[held_out]).mean()
print(f"held-out accuracy: {accuracy:.3f} (nearest class mean: {baseline:.3f})")
