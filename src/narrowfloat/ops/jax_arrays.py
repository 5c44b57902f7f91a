"""Finds the calls that JAX traces. This module imports nothing of JAX unless the caller has."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized


def is_traced_by_jax(*arguments: Any) -> bool:
    """Returns whether an argument belongs to JAX, and the call is under `jit`, `vmap`, `grad` or the like.

    A call on constants counts too. Otherwise a jitted `dequantize` would compile its weight in as floats.
    """
    if sys.modules.get("jax") is None or not _belongs_to_jax(arguments):
        return False
    current_trace, no_trace = _traces()
    return current_trace(()) is not no_trace


def _belongs_to_jax(arguments: tuple[Any, ...]) -> bool:
    for each in arguments:
        kind: Any = type(each)
        if each is None:
            continue
        if isinstance(each, Quantized):  # `jax.grad` traces only the leaves that are floats
            if _belongs_to_jax((each.elements, each.scales, each.tensor_scale)):
                return True
        elif each.framework == "jax" if isinstance(each, Array) else _is_jax_type(kind):
            return True
    return False


@cache
def _is_jax_type(kind: Any) -> bool:
    """Answers by type, because `isinstance` with `jax.Array` runs Python code."""
    jax = sys.modules["jax"]
    return issubclass(kind, (jax.Array, jax.core.Tracer))


@cache
def _traces() -> tuple[Callable[[Any], Any], Any]:
    """Returns the function that finds the current trace, and its result outside every transformation."""
    from jax.extend import core

    with core.take_current_trace():
        return core.find_top_trace, core.find_top_trace(())
