"""The operations under `jax.jit`, `jax.vmap` and `jax.grad`. Importing any module here imports JAX."""
