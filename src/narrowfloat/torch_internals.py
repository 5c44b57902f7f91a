"""The private names of torch that narrowfloat uses. tests/test_torch_internals.py checks them against a new torch.

This module never imports torch. Apart from `has_torch`, `is_compiling`, `torch_mode` and `may_intercept`, call its
functions only after the caller has imported torch.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

from narrowfloat.errors import InvalidTypeError

_T = TypeVar("_T")

# Code that Dynamo traces reads this after `has_torch`, and not `sys.modules`. Dynamo would iterate over that
# dictionary, and fail if another thread imported something meanwhile.
torch: Any = None


def dynamo_constant(function: _T) -> _T:
    """Makes Dynamo call `function` and not trace it: `torch.compiler.assume_constant_result`, without its import."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@dynamo_constant
def has_torch() -> bool:
    """Returns whether torch has been imported, and sets this module's `torch`."""
    global torch
    torch = sys.modules.get("torch")
    return torch is not None


def is_compiling() -> bool:
    """Returns whether Dynamo is tracing this call.

    `torch.compiler.is_compiling` would not do: it is true in every thread, and inside an operator that a tracer runs.
    """
    return has_torch() and torch.compiler.is_dynamo_compiling()


def torch_mode(operation: str, x: Any, w: Any = None) -> Literal["traced", "transformed"] | None:
    """Returns how torch intercepts a call on these operands, or None if it can go straight to a kernel.

    A call is "traced" under `torch.compile`, and under a dispatch mode such as `torch.export`'s if its operands are
    torch's. It is "transformed" under `torch.func`, `torch.vmap` and forward-mode AD. `torch.jit.trace` is refused.
    """
    if not has_torch():
        return None
    state = torch._C
    if state._are_functorch_transforms_active():
        return "transformed"
    if torch.compiler.is_dynamo_compiling():
        return "transformed" if torch.autograd.forward_ad._current_level >= 0 else "traced"
    if state._is_tracing() and (_is_torch(x) or _is_torch(w)):
        refuse_jit_trace(operation)
    if torch.autograd.forward_ad._current_level >= 0 and state._is_fwd_grad_enabled():
        return "transformed"
    if state._len_torch_dispatch_stack() and _is_torch(x) and (w is None or _is_torch(w)):
        return "traced"
    return None


def may_intercept() -> bool:
    """Returns whether `torch_mode` could return a mode, for a caller that cannot look at its operands yet."""
    return bool(torch_mode("", None) or (has_torch() and torch._C._len_torch_dispatch_stack()))


def _is_torch(x: Any) -> bool:
    """Returns whether `x` is a tensor, or an `Array` or a `Quantized` that belongs to torch."""
    return isinstance(x, torch.Tensor) or getattr(getattr(x, "elements", x), "framework", None) == "torch"


def run_eagerly(function: Callable[..., _T], *arguments: Any, **keywords: Any) -> _T:
    """Calls `function` outside any compiled graph, in which an operator would lose its tangent."""
    # After a graph break Dynamo is not compiling, but it would start again in the next function.
    if is_compiling() or "torch._dynamo" in sys.modules:
        result: _T = torch.compiler.disable(function)(*arguments, **keywords)
        return result
    return function(*arguments, **keywords)


def are_transforms_active() -> bool:
    """Returns whether the call is under `torch.func` or `torch.vmap`."""
    return has_torch() and torch._C._are_functorch_transforms_active()


def has_dual_level() -> bool:
    """Returns whether forward-mode AD has been entered, even if it is disabled at the moment."""
    return has_torch() and torch.autograd.forward_ad._current_level >= 0


def is_forward_ad_enabled() -> bool:
    return has_dual_level() and torch._C._is_fwd_grad_enabled()


@contextmanager
def transforms_suspended() -> Iterator[None]:
    """Turns off `torch.func`, `torch.vmap` and forward-mode AD."""
    torch = sys.modules["torch"]
    with (
        torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack(),
        torch.autograd.forward_ad._set_fwd_grad_enabled(False),
    ):
        yield


def wrapper_chain(tensor: Any) -> list[Any]:
    """Returns `tensor` and then the tensor inside each of `torch.func`'s wrappers. The last one has the memory."""
    functorch, chain = sys.modules["torch"]._C._functorch, [tensor]
    while functorch.is_functorch_wrapped_tensor(chain[-1]):
        chain.append(functorch.get_unwrapped(chain[-1]))
    return chain


def is_batched(tensor: Any) -> bool:
    """Returns whether `torch.vmap` has batched `tensor`, at any level."""
    return any(map(sys.modules["torch"]._C._functorch.is_batchedtensor, wrapper_chain(tensor)))


def unwrap(operation: str, tensor: Any) -> Any:
    """Returns the tensor that holds the values of `tensor`, without the wrappers that track derivatives."""
    functorch = sys.modules["torch"]._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor):
        if functorch.is_batchedtensor(tensor):
            raise InvalidTypeError(
                f"{operation}: torch.vmap cannot batch this call, whose input has the shape {tuple(tensor.shape)}",
                "call it outside vmap, on the whole batch or on each sample",
            )
        if functorch.is_functionaltensor(tensor):
            raise _functionalize_error(operation)
        tensor = functorch.get_unwrapped(tensor)
    return tensor


def readable(operation: str, tensor: Any) -> Any:
    """Returns `tensor` detached, with any lazy zeros or lazy negation written to memory."""
    state = sys.modules["torch"]._C
    if state._is_tracing():
        refuse_jit_trace(operation)
    if state._functorch.is_legacy_batchedtensor(tensor):
        raise InvalidTypeError(
            f"{operation}: cannot read the batches of vectorize=True or is_grads_batched=True",
            "use torch.func.jacrev, torch.func.jacfwd or torch.vmap",
        )
    return (tensor.clone() if tensor._is_zerotensor() else tensor).detach().resolve_neg()


def refuse_functionalize(operation: str) -> None:
    """Raises under `torch.func.functionalize`. Call it only while transforms are active."""
    functorch = sys.modules["torch"]._C._functorch
    if any(each.key() == functorch.TransformType.Functionalize for each in functorch.get_interpreter_stack()):
        raise _functionalize_error(operation)


def _functionalize_error(operation: str) -> InvalidTypeError:
    return InvalidTypeError(f"{operation}: torch.func.functionalize cannot follow this call", "use torch.export")


def refuse_jit_trace(operation: str) -> None:
    if sys.modules["torch"]._C._is_tracing():
        raise InvalidTypeError(
            f"{operation}: torch.jit.trace would record the result as a constant", "use torch.export or torch.compile"
        )


@dynamo_constant
def is_exporting() -> bool:
    """Returns whether `torch.export` is at work. Under Dynamo, torch's own function may be always true."""
    return bool(sys.modules["torch"].compiler.is_exporting())


def register_export_decomposition(operator: Any, decomposition: Callable[..., Any]) -> None:
    """Adds a decomposition to `torch.export.default_decompositions()`, which ONNX's and ExecuTorch's exporters apply.

    That table lists the operators with a CompositeImplicitAutograd kernel. Compilers and fake tensors try such a
    kernel too, so it declines unless `run_decompositions` is functionalizing the operator.
    """
    torch = sys.modules["torch"]

    def kernel(*arguments: Any) -> Any:
        first = arguments[0][0] if isinstance(arguments[0], list | tuple) else arguments[0]
        is_functional = isinstance(first, torch._subclasses.functional_tensor.FunctionalTensor)
        is_lowering = torch._C.DispatchKey.CPU in operator.py_kernels  # only `run_decompositions` adds that kernel
        if is_functional and is_lowering:
            return decomposition(*arguments)
        # Inductor copies that table when it is imported, and then refuses to call an operator that is listed.
        inductor = sys.modules.get("torch._inductor.decomposition")
        if inductor and inductor.decompositions.pop(operator, None):
            inductor.fast_random_decomps().pop(operator, None)
        return NotImplemented

    operator.py_impl(torch._C.DispatchKey.CompositeImplicitAutograd)(kernel)


def real_view(fake: Any, dtype: Any) -> Any:
    """Returns the tensor that `fake` stands for, viewed as `dtype` outside the trace, or None if there is none."""
    torch = sys.modules["torch"]
    if not isinstance(fake, torch._subclasses.FakeTensor):
        return None
    converter = fake.fake_mode.fake_tensor_converter
    for real, key in converter.meta_converter.describer.lookup_tensor.items():
        if converter.tensor_memo.get(key) is fake and type(real) is torch.Tensor:
            with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
                return real.view(dtype)
    return None


def is_view(tensor: Any) -> bool:
    """Returns whether autograd counts `tensor` as a view of another."""
    return bool(tensor._is_view())


def versions(tensors: Sequence[Any]) -> list[int]:
    """Returns how often each tensor has been written to. Tensors made in inference mode have no count."""
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def shares_memory(a: Any, b: Any) -> bool:
    """Returns whether two tensors have one storage, inside any of `torch.func`'s wrappers."""
    return bool(sys.modules["torch"]._C._is_alias_of(wrapper_chain(a)[-1], wrapper_chain(b)[-1]))


def is_storage_shared(tensor: Any) -> bool:
    """Returns whether another tensor has the storage of `tensor`."""
    storage = tensor.untyped_storage()
    return bool(sys.modules["torch"]._C._storage_Use_Count(storage._cdata) > 2)  # `tensor` and `storage` count


def disable_dynamo(function: _T) -> _T:
    """Decorates as `torch.compiler.disable` does, but imports Dynamo only when `function` is first called."""
    disabled: _T = sys.modules["torch"]._disable_dynamo(function)
    return disabled


def subclass_overrides_disabled() -> Any:
    """Returns a context in which the `__torch_function__` of tensor subclasses is not called."""
    return sys.modules["torch"]._C.DisableTorchFunctionSubclass()


def tree_map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to each instance of `kind` in nested tuples, lists and dicts."""
    return sys.modules["torch"].utils._pytree.tree_map_only(kind, function, tree)


def child_modules(module: Any) -> dict[str, Any]:
    """Returns the module's own dictionary of children. Unlike `named_children`, it has every name of a shared child."""
    children: dict[str, Any] = module._modules
    return children


def set_child_modules(module: Any, children: dict[str, Any]) -> None:
    """Gives the module a new dictionary of children, so that a shallow copy no longer shares the original's."""
    vars(module)["_modules"] = children


def own_buffers(module: Any) -> dict[str, Any]:
    buffers: dict[str, Any] = module._buffers
    return buffers


def has_hooks(module: Any) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def forward_hooks(module: Any) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def global_forward_hooks() -> list[Callable[..., Any]]:
    """Returns the hooks that run with the forward pass of every module."""
    modules = sys.modules["torch"].nn.modules.module
    return [*modules._global_forward_pre_hooks.values(), *modules._global_forward_hooks.values()]


def current_cuda_device() -> Any:
    """Returns `torch.cuda.current_device()`, without its check that CUDA is initialized."""
    return sys.modules["torch"]._C._cuda_getDevice()


def current_cuda_stream(index: int) -> Any:
    """Returns `torch.cuda.current_stream(index).cuda_stream`, without building a `Stream`."""
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(index)


def empty_strided_cuda() -> Any:
    """Returns Inductor's allocator for the current GPU. It takes a shape, strides and a dtype, and parses nothing."""
    return sys.modules["torch"]._C._dynamo.guards._empty_strided_cuda


def scaled_mm(*operands: Any, **options: Any) -> Any:
    """Runs cuBLAS's FP8 GEMM on two matrices and their scales."""
    has_torch()
    return torch._scaled_mm(*operands, **options)


def destroy_library(library: Any) -> None:
    """Removes the kernels that a `torch.library.Library` has registered."""
    library._destroy()


def compile_in_this_process_if(condition: Callable[[], bool]) -> Callable[[], None]:
    """Keeps Inductor from its worker processes whenever `condition` holds. Returns a function that undoes that."""
    from torch._inductor.async_compile import AsyncCompile

    original, uses_pool = vars(AsyncCompile)["use_process_pool"], AsyncCompile.use_process_pool
    AsyncCompile.use_process_pool = staticmethod(lambda: not condition() and uses_pool())
    return lambda: setattr(AsyncCompile, "use_process_pool", original)


def extension_path() -> Any:
    """Returns the path of torch's compiled extension, through which the libraries that it links can be found."""
    return sys.modules["torch"]._C.__file__


def tensor_at(address: int, device: Any, dtype: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """Returns a tensor that views the memory at `address` and does not own it."""
    torch = sys.modules["torch"]
    n_items = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    storage = torch._C._construct_storage_from_data_pointer(address, device, n_items * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def wrapper_subclass(kind: type, shape: Sequence[int], dtype: Any, device: object) -> Any:
    """Returns an instance of a tensor subclass that has no memory, and whose `__torch_dispatch__` does all the work."""
    import torch

    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def map_tensors(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to each instance of `kind` in nested lists, tuples and dictionaries."""
    from torch.utils._pytree import tree_map_only

    return tree_map_only(kind, function, tree)
