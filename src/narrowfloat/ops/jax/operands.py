"""Turns arguments into operands whose leaves JAX takes, and into stand-ins that the eager checks can read."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array, from_leaf, swap_last
from narrowfloat.arrays.description import stored_bytes_shape
from narrowfloat.arrays.imports import to_buffer_or_array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import InvalidValueError
from narrowfloat.formats.dtypes import DType, from_numpy
from narrowfloat.formats.layouts import Tiling
from narrowfloat.ops.eager.arguments import check_rounding


def take(operation: str, value: Any) -> Any:
    """Returns ordinary floats, an `Array` or a `Quantized`, whose leaves belong to JAX or NumPy."""
    if value is None:
        return None
    if isinstance(value, jax.Array):
        if any(map(jax.export.is_symbolic_dim, value.shape)):
            raise InvalidValueError(f"{operation}: the shape {value.shape} is symbolic", "export with fixed shapes")
        dtype = from_numpy(value.dtype) if isinstance(value.dtype, np.dtype) else None
        if dtype is None or not dtype.is_narrow:
            return value
        codes = lax.bitcast_convert_type(jnp.atleast_1d(value), f"uint{dtype.bits}").astype(jnp.uint8)
        return from_leaf(codes, dtype, value.shape, dtype.bits == 8)
    if not isinstance(value, Quantized):
        if getattr(value, "requires_grad", False):
            raise InvalidValueError(f"{operation}: JAX cannot give a torch tensor its gradient", "detach it")
        value = to_buffer_or_array(operation, value)[0]
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else _on_host(operation, leaf), value)


def _on_host(operation: str, leaf: Any) -> Any:
    return frameworks.share_with_numpy(frameworks.to_buffer(operation, leaf)[0])


def check_precision(operation: str, dtype: Any) -> None:
    if dtype == np.float64 and not jax.config.jax_enable_x64:
        raise InvalidValueError(f"{operation}: JAX would cut float64 to 32 bits", "use float32, or set jax_enable_x64")


def stand_in(value: Any) -> Any:
    """Returns `value` with NumPy ones, which take no memory, in place of its leaves."""
    return jax.tree.map(lambda leaf: np.broadcast_to(np.ones((), leaf.dtype), leaf.shape), value)


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def seed_words(operation: str, rounding: str, seed: Any) -> Any:
    """Checks the rounding, and returns the low and high 32 bits of its seed, if it has one."""
    if not isinstance(seed, jax.core.Tracer):
        number = check_rounding(operation, rounding, seed, 0).seed
        return None if seed is None else np.array(divmod(number, 1 << 32)[::-1], np.uint32)
    if not (jnp.issubdtype(seed.dtype, jnp.integer) and seed.size == 1):
        raise InvalidValueError(
            f"{operation}: seed is {seed.dtype} of shape {seed.shape}", "pass one integer, such as jax.random.bits(key)"
        )
    check_rounding(operation, rounding, 0, 0)
    seed = seed.reshape(())
    high = seed >> 32 if seed.dtype.itemsize == 8 else -(seed < 0).astype(jnp.int32)
    return jnp.stack([seed.astype(jnp.uint32), high.astype(jnp.uint32)])


def seed_number(words: Any) -> int | None:
    """Inverts `seed_words`."""
    return None if words is None else int(words[0]) | int(words[1]) << 32


def shaped_array(
    dtype: DType, shape: tuple[int, ...], packed: bool = True, transposed: bool = False, tiling: Tiling | None = None
) -> Array:
    """Returns an `Array` whose leaf is the `ShapeDtypeStruct` of its bytes."""
    stored = stored_bytes_shape(dtype, swap_last(shape) if transposed else shape or (1,), packed, tiling)
    return from_leaf(jax.ShapeDtypeStruct(stored, np.uint8), dtype, shape, packed, transposed, tiling)
