"""Makes an operation a JAX primitive, which calls the kernels on a CPU and lowers to ordinary operations elsewhere."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from narrowfloat.arrays.array import Array, from_leaf
from narrowfloat.arrays.quantized import Quantized, assemble
from narrowfloat.backends.cpu import copy_into
from narrowfloat.errors import InvalidValueError


@dataclass(frozen=True, repr=False)
class Call:
    """Everything about a call except the operands' leaves.

    Attributes:
        name: The public function's name.
        eager: Computes the result from NumPy operands. It has the arguments of `lowered`.
        lowered: A function of `lowering.py`.
        options: Their keyword arguments.
        takes_batch: Whether a leading axis on the first operand just gives one to each leaf of the result.
        needs_kernels: What in this call `lowered` cannot do, and a remedy.
        needs_float64: Whether `lowered` sums in float64.
        operands: The structure of the operands.
        result: The structure of the result.
        leaves: The shape and dtype of each leaf of the result.
    """

    name: str
    eager: Callable[..., Any]
    lowered: Callable[..., list[Any]]
    options: tuple[tuple[str, Any], ...] = ()
    takes_batch: bool = False
    needs_kernels: tuple[str, str] | None = None
    needs_float64: bool = False
    operands: Any = None
    result: Any = None
    leaves: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return self.name

    def compute(self, function: Callable[..., Any], leaves: Sequence[Any]) -> Any:
        return function(self.result.unflatten(self.leaves), *self.operands.unflatten(leaves), **dict(self.options))


def define(name: str) -> Primitive:
    """Returns a primitive whose only parameter is a `Call`, and whose results have no derivatives."""
    primitive = Primitive(f"narrowfloat_{name}")
    primitive.multiple_results = True
    compiled = jax.jit(primitive.bind, static_argnames="call")

    def run(*leaves: Any, call: Call) -> Any:
        with jax.disable_jit(False):
            return compiled(*leaves, call=call)

    def detached(leaves: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
        results = primitive.bind(*leaves, call=call)
        return results, [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]

    primitive.def_impl(run)
    primitive.def_abstract_eval(_result_types)
    mlir.register_lowering(primitive, _lower, cacheable=False)
    ad.primitive_jvps[primitive] = detached
    batching.primitive_batchers[primitive] = partial(_batch, primitive)
    return primitive


def bind(primitive: Primitive, call: Call, like: Any, *operands: Any) -> Any:
    """Applies the primitive. `like` is the result, with a `ShapeDtypeStruct` for each leaf."""
    (leaves, structure), (result_leaves, result) = jax.tree.flatten(operands), jax.tree.flatten(like)
    call = replace(call, operands=structure, result=result, leaves=tuple(result_leaves))
    if any(each.dtype == np.float64 for each in (*leaves, *result_leaves)):
        call = replace(call, needs_kernels=("float64", "use float32"))
    # An axis that is sharded explicitly is gathered, because a block or a sum may cross its shards.
    leaves = [
        jax.sharding.reshard(leaf, sharding.update(spec=jax.P()))
        if any((sharding := jax.typeof(leaf).sharding).spec)
        else leaf
        for leaf in leaves
    ]
    # Under shard_map, all operands must vary along the same axes of the mesh.
    varying = [jax.typeof(leaf).manual_axis_type.varying for leaf in leaves]
    if axes := frozenset().union(*varying):
        leaves = [lax.pcast(leaf, tuple(axes - own), to="varying") for leaf, own in zip(leaves, varying, strict=True)]
    return result.unflatten(primitive.bind(*leaves, call=call))


def _result_types(first: Any, *rest: Any, call: Call) -> list[Any]:
    meshes = (each.sharding.mesh for each in rest if not each.sharding.mesh.empty)
    replicated = jax.NamedSharding(next(meshes, first.sharding.mesh), jax.P())
    return [
        jax.core.ShapedArray(leaf.shape, leaf.dtype, sharding=replicated, manual_axis_type=first.manual_axis_type)
        for leaf in call.leaves
    ]


def _lower(context: Any, *leaves: Any, call: Call) -> Any:
    module = context.module_context
    # An exported program cannot hold a callback, and must run without narrowfloat.
    if tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export:
        return mlir.lower_fun(buffer_callback(partial(_run_kernels, call), list(call.leaves)))(context, *leaves)
    if call.needs_kernels:
        what, remedy = call.needs_kernels
        raise InvalidValueError(f"{call.name}: JAX runs {what} only on a CPU, and cannot export it", remedy)
    if call.needs_float64 and not set(module.platforms) <= {"cpu", "cuda", "rocm"}:
        raise InvalidValueError(
            f"{call.name}: this scale rule sums in float64, which {', '.join(module.platforms)} may lack",
            "leave scale_rule out, or quantize on a CPU or a GPU",
        )
    with jax.enable_x64(call.needs_float64 or jax.config.jax_enable_x64), jax.numpy_dtype_promotion("standard"):
        return mlir.lower_fun(lambda *leaves: call.compute(call.lowered, leaves))(context, *leaves)


def _run_kernels(call: Call, context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
    """Runs the eager operation on XLA's own buffers. XLA calls this through its FFI."""
    result = call.compute(call.eager, [np.asarray(each) for each in inputs])
    for output, leaf in zip(outputs, jax.tree.leaves(result), strict=True):
        copy_into(np.asarray(output), leaf)


def _batch(primitive: Primitive, leaves: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    """Runs a batch as one call if that gives each sample its own result, and otherwise as one call per sample."""
    batched = {i: jax.numpy.moveaxis(leaves[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}

    def run(changed: dict[int, Any], call: Call = call) -> Any:
        return primitive.bind(*(changed.get(i, leaf) for i, leaf in enumerate(leaves)), call=call)

    if call.takes_batch and list(batched) == [0]:
        results = run(batched, replace(call, **_with_batch(call, len(batched[0]))))
    else:
        results = lax.map(run, batched)
    return results, [0] * len(results)


def _with_batch(call: Call, size: int) -> dict[str, Any]:
    """Returns the `result` and the `leaves` of a call whose first operand has gained a leading axis."""

    def grow(part: Any) -> Any:
        if not isinstance(part, Array):
            return jax.ShapeDtypeStruct((size, *part.shape), part.dtype)
        leaf = grow(part._peek("data"))
        return from_leaf(leaf, part.dtype, (size, *part.shape), part.packed, part.transposed, part.tiling)

    like = call.result.unflatten(call.leaves)
    if isinstance(like, Quantized):
        like = assemble(like, elements=grow(like.elements), scales=grow(like.scales))
    leaves, result = jax.tree.flatten(like if isinstance(like, Quantized) else grow(like))
    return {"result": result, "leaves": tuple(leaves)}
