"""The gradient of six layers in JAX."""

import jax
import jax.numpy as jnp


def loss(layers, x):
    for weights in layers:
        x = jax.nn.gelu(x @ weights)
        x = (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-5)
    return jnp.abs(x).mean()


widths = [256, 512, 768, 1024, 768, 512, 256]
keys = jax.random.split(jax.random.key(0), len(widths))
layers = [jax.random.normal(keys[n], widths[n : n + 2]) / 20 for n in range(len(widths) - 1)]
gradients = jax.jit(jax.grad(loss))(layers, jax.random.normal(keys[-1], (512, widths[0])))
print(f"{float(jnp.abs(gradients[0]).sum()):.0f}")
