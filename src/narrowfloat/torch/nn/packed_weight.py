"""`PackedWeight`: holds a `Quantized` in a module's buffers."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from narrowfloat import torch_internals
from narrowfloat.arrays.array import Array, arrange
from narrowfloat.arrays.quantized import Quantized, assemble
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.transforms import Hadamard
from narrowfloat.ops.cast import cast
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.ops.gemm import linear
from narrowfloat.ops.torch.decompositions import keep_bytes, view_elements, view_floats
from narrowfloat.ops.torch_tensors import without_transforms
from narrowfloat.torch.nn import foreign_saves
from narrowfloat.torch.nn.tensor_protocol import TensorLike, call_read_only, refuse_write
from narrowfloat.torch_internals import torch_mode

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class PackedWeight(TensorLike):
    """The `weight` of a packed module. Tied modules share one.

    Its buffers are all integers, so `.to(device)` moves them and a change of dtype leaves them alone. A model's code
    may read it like a tensor, which dequantizes it temporarily. It copies shared memory before it writes to it.

    Args:
        value: a matrix or a stack of matrices, quantized along one of its last two axes and without a transform.
        dtype: the dtype that the model computes in.

    Attributes:
        elements: the packed codes of `value`, row-major.
        scales: the bits of its block scales, row-major.
        tensor_scale: the bits of its tensor scale, or None.
        format: the scheme and the axis as text, so that `load_state_dict` can refuse another scheme's bytes.
    """

    requires_grad, grad = False, None
    _is_conv1d = False  # whether the model's code would expect the transpose

    def __init__(self, value: Quantized, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        if not isinstance(value, Quantized):
            raise InvalidTypeError(
                f"PackedWeight: the weight is a {type(value).__name__}", "pass the result of nf.quantize"
            )
        if value.ndim < 2 or value.axis < -2 or value.transform:
            raise InvalidValueError(
                f"PackedWeight: the weight is {value!r}", "pass matrices blocked along one of their axes, untransformed"
            )
        value = value.to_torch().with_layout("plain")
        self.scheme, self.axis, self.shape = value.scheme, value.axis, torch.Size(value.shape)
        self._row_scheme = replace(value.scheme, block=(1, value.scheme.block[1]))
        self.register_buffer("elements", _bits(value.elements))
        self.register_buffer("scales", _bits(value.scales))
        self.register_buffer("tensor_scale", None if value.tensor_scale is None else _bits(value.tensor_scale))
        self.register_buffer("format", torch.tensor(list(self._format()), dtype=torch.uint8, device=value.device))
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device=value.device), persistent=False)
        self._cache: tuple[tuple[int, ...], Quantized] | None = None

    @property
    def value(self) -> Quantized:
        """The `Quantized` that views the buffers. It stays the same object until they move, so launches stay cached."""
        if torch.compiler.is_compiling():
            return self._view(view_elements(self.elements, self.scheme.element), self.scales, self.tensor_scale)
        buffers = self._buffers
        elements, scales, t = buffers["elements"], buffers["scales"], buffers["tensor_scale"]
        if type(elements) is not Tensor or elements.is_meta:  # a fake tensor has no address
            return self._view(elements, scales, t)
        try:
            addresses = elements.data_ptr(), scales.data_ptr(), 0 if t is None else t.data_ptr()
        except RuntimeError:  # a buffer that `torch.func` has wrapped has none either
            return self._view(elements, scales, t)
        if (cache := self._cache) is None or cache[0] != addresses:
            self._cache = cache = addresses, self._cacheable_view()
        return cache[1]

    def _cacheable_view(self) -> Quantized:
        """Returns a view that stays valid after the current inference mode or `torch.func` transform has ended."""
        if torch_mode("PackedWeight", self.elements) == "transformed":
            return without_transforms(self._cacheable_view)
        with torch.inference_mode(False):  # an inference tensor could not be used in training
            return self._view(self.elements.detach(), self.scales.detach(), self.tensor_scale)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model computes in. It follows `.to(dtype)`, as an ordinary weight's would."""
        return self._like.dtype

    @property
    def device(self) -> torch.device:
        return self.elements.device

    @property
    def is_cuda(self) -> bool:
        return bool(self.elements.is_cuda)

    @property
    def is_cpu(self) -> bool:
        return bool(self.elements.is_cpu)

    @property
    def is_meta(self) -> bool:
        return bool(self.elements.is_meta)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dequantize(self) -> Tensor:
        """Returns the weight's values as a tensor of `dtype`."""
        return dequantize(self.value, self.dtype)

    def rows(self, index: Tensor) -> Tensor:
        """Returns `dequantize()[index]`. If the matrix is blocked along its rows, only those rows are dequantized."""
        is_batched = torch_mode("Embedding", index) == "transformed" and torch_internals.is_batched(index)
        if is_batched or (self.ndim, self.axis) != (2, -1):
            return self.dequantize()[index]
        flat, height = index.reshape(-1), self.scheme.block[0]
        scales = self.scales.index_select(0, flat // (height or self.shape[0]))
        keep_bytes(self.elements)
        elements = self.elements.index_select(0, flat)
        selected = self._view(elements, scales, self.tensor_scale, (flat.shape[0], self.shape[1]))
        values = dequantize(assemble(selected, scheme=self._row_scheme), self.dtype)
        return values.reshape(*index.shape, self.shape[1])

    def mul_(self, factor: float) -> Self:
        """Multiplies the weight by a positive number through its scales. Raises if they cannot hold the result."""
        self._rescale("mul_", factor, 1)
        return self

    def div_(self, divisor: float) -> Self:
        """Divides the weight by a positive number through its scales. Raises if they cannot hold the result."""
        self._rescale("div_", divisor, -1)
        return self

    __imul__, __itruediv__ = mul_, div_

    @torch_internals.disable_dynamo
    def _rescale(self, operation: str, number: float, power: int) -> None:
        if not isinstance(number, int | float) or not 0 < number < math.inf:
            refuse_write(operation)
        if number == 1:
            return
        old, factor = self.value, float(number) ** power
        with torch.inference_mode(False):
            if old.tensor_scale is not None:
                name, part = "tensor_scale", old.tensor_scale * factor
            elif isinstance(old.scales, Array):
                name, part = "scales", cast(dequantize(old.scales) * factor, old.scales.dtype)
            else:
                name, part = "scales", old.scales * factor
            # Values are compared and not scales, because a block of zeros may already have the lowest scale.
            found, wanted = dequantize(assemble(old, **{name: part})), dequantize(old).mul_(factor)
            if not torch.allclose(found, wanted, rtol=2**-20, atol=0, equal_nan=True):
                raise InvalidValueError(
                    f"{operation}: the scales of this {self.scheme} weight cannot be multiplied by {factor:g} without "
                    "changing its values",
                    "exclude its module from quantizing, or use a scheme with float32 scales",
                )
            del old  # otherwise `_writable` would count it as a caller's view
            self._writable(name).copy_(_bits(part))

    def _writable(self, name: str) -> Tensor:
        """Returns the buffer, ready to be written to.

        It is replaced by a copy if a `Quantized`, another module or a mapped file has the same memory. Otherwise it
        stays where it is, because a CUDA graph may be reading it there.
        """
        self._cache, buffer = None, self._buffers[name]
        is_borrowed = not buffer.untyped_storage().resizable()
        if torch_internals.is_storage_shared(buffer) or is_borrowed or buffer.is_inference():
            with torch.inference_mode(False):
                self._buffers[name] = buffer.clone()
        return self._buffers[name]

    def _as_tensor(self) -> Tensor:
        if self._is_conv1d:
            raise InvalidTypeError(
                f"PackedWeight: this Conv1D's weight is packed transposed, as {tuple(self.shape)}",
                "call its module, use weight.dequantize().T, or exclude that module from quantizing",
            )
        return self.dequantize()

    def _view(self, elements: Tensor, scales: Any, t: Tensor | None, shape: tuple[int, ...] = ()) -> Quantized:
        return view_bits(elements, scales, t, self.scheme, shape or tuple(self.shape), self.axis)

    def _format(self) -> bytes:
        return f"{self.scheme.composed_name} along axis {self.axis}".encode()

    def extra_repr(self) -> str:
        return f"{self.scheme}, shape={tuple(self.shape)}"

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_bits(tensor: Tensor) -> Tensor:
            result = function(tensor)  # `Module.type` converts even integers
            return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

        self._cache = None
        super()._apply(keeping_bits, recurse)
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        foreign_saves.check_caller()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Refuses another format or another dtype, because torch would convert the bits by value."""
        errors, found = rest[-1], state_dict.get(f"{prefix}format")
        if found is not None and not found.is_meta and (text := bytes(found.byte().tolist())) != self._format():
            errors.append(
                f"{prefix[:-1]} is {self._format().decode()}, but the state is {text.decode(errors='replace')}"
            )
            return
        for name, buffer in self._buffers.items():
            if buffer is not None and (given := state_dict.get(prefix + name, buffer)).dtype != buffer.dtype:
                errors.append(f"{prefix}{name} holds bits as {buffer.dtype}, but the state has {given.dtype}")
                return
        self._cache = None
        names = [name for name, buffer in self._buffers.items() if buffer is not None and prefix + name in state_dict]
        is_assigned = rest[0].get("assign_to_params_buffers", False)
        for name in () if is_assigned else names:
            self._writable(name)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        for name in names if is_assigned else ():  # a separate view lets `_writable` notice the caller's tensor
            self._buffers[name] = self._buffers[name].detach()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": None}

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """Handles torch functions that a model's code calls on the weight itself."""
        keywords = keywords or {}
        if function is nn.functional.linear and len(arguments) > 1 and isinstance(arguments[0], Tensor):
            x, weight, bias = (*arguments, keywords.get("bias"))[:3]
            if isinstance(weight, PackedWeight):
                x, bias = under_autocast(x, bias)
                return linear(x, weight.value, bias)
        if function is nn.functional.embedding and keywords.get("max_norm") is None:
            return arguments[1].rows(arguments[0])
        return call_read_only(function, arguments, keywords)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def under_autocast(x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Casts the operands as autocast would for `F.linear`."""
    if (dtype := autocast_dtype(x)) is None:
        return x, bias
    return x.to(dtype), None if bias is None else bias.to(dtype)


def view_bits(
    elements: Tensor,
    scales: Any,
    t: Tensor | None,
    scheme: Scheme,
    shape: tuple[int, ...],
    axis: int,
    transform: Hadamard | None = None,
) -> Quantized:
    """Returns a `Quantized` that views these packed, row-major tensors. Nothing is checked."""
    if scales.dtype == torch.uint8:
        scales = Array(scales, scheme.scale, tuple(scales.shape), framework="torch")
    else:
        scales = view_floats(scales, getattr(torch, scheme.scale.name))
    return assemble(
        elements=Array(elements, scheme.element, shape, framework="torch"),
        scales=scales,
        scheme=scheme,
        axis=axis,
        tensor_scale=None if t is None else view_floats(t, torch.float32),
        layout="plain",
        transform=transform,
    )


def as_weight(weight: Quantized | PackedWeight, ndim: int, operation: str, dtype: torch.dtype | None) -> PackedWeight:
    packed = weight if isinstance(weight, PackedWeight) else PackedWeight(weight, dtype)
    if packed.ndim != ndim:
        raise InvalidValueError(
            f"{operation}: the weight has the shape {tuple(packed.shape)}", f"pass one with {ndim} axes"
        )
    return packed


def _bits(part: Any) -> Tensor:
    data = arrange(part, True, False, None).data if isinstance(part, Array) else part
    return data.contiguous().view(_INTEGERS[data.itemsize]).detach()
