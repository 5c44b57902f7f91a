"""The packed linear layer of a diffusers model.

diffusers and PEFT recognize layers as instances of `nn.Linear`, and sequential offloading moves only a layer's own
parameters. So unlike `nft.Linear`, this layer is an `nn.Linear`, and holds its bytes in integer parameters.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from narrowfloat import torch_internals
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.formats.schemes import Scheme, fp8_row, parse_scheme
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.ops.gemm import linear
from narrowfloat.ops.torch.flattening import flatten, unflatten_weight
from narrowfloat.ops.torch_tensors import needs_gradient
from narrowfloat.torch.nn import foreign_saves
from narrowfloat.torch.nn.packed_weight import PackedWeight, under_autocast, view_bits
from narrowfloat.torch.nn.tensor_protocol import TensorLike, call_read_only

_E4M3_MAX = 448.0


class PackedLinear(nn.Linear):
    """An `nn.Linear` whose weight stays packed. `weight` reads like a tensor, and refuses writes."""

    def __init__(self, weight: PackedWeight, bias: nn.Parameter | None, activations: str | Scheme | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.scheme, self.axis, self.activations, self.compute_dtype = (
            weight.scheme,
            weight.axis,
            activations,
            weight.dtype,
        )
        self.register_parameter("bias", bias)  # first, because some models cast inputs to their first parameter's dtype
        t = None if weight.tensor_scale is None else weight.tensor_scale.reshape(1)
        for name, bits in (("elements", weight.elements), ("scales", weight.scales), ("tensor_scale", t)):
            self.register_parameter(f"weight_{name}", None if bits is None else nn.Parameter(bits, requires_grad=False))
        self.__dict__["weight"] = _Weight(self)  # not a child, so that nothing tries to move it or hook it
        self._format = list(f"{self.scheme.composed_name} along axis {self.axis}".encode())
        is_fp8 = activations not in (None, "int8") and parse_scheme("Linear", activations) == self.scheme == fp8_row
        self._suits_scaled_mm = is_fp8 and self.axis == -1 and not (self.in_features % 16 or self.out_features % 16)

    @property
    def value(self) -> Quantized:
        """The `Quantized` that views the parameters. It is not cached, which would keep offloaded weights on a GPU."""
        t = None if self.weight_tensor_scale is None else self.weight_tensor_scale.detach().reshape(())
        shape = self.out_features, self.in_features
        return view_bits(self.weight_elements.detach(), self.weight_scales.detach(), t, self.scheme, shape, self.axis)

    def forward(self, input: Tensor) -> Tensor:
        x, bias = under_autocast(input, self.bias)
        if self._suits_scaled_mm and torch.compiler.is_compiling() and _takes_scaled_mm(x, bias):
            return fp8_row_linear(x, self.weight_elements, self.weight_scales, bias)
        w = self.value
        if x.is_cuda and w.elements.data.is_cuda and not (torch_internals.may_intercept() or needs_gradient(x, bias)):
            # This view does not own the memory, so it can keep a cached launch without hindering offloading.
            return linear(x, unflatten_weight(*flatten("Linear", "weight", w)), bias, activations=self.activations)
        return linear(x, w, bias, activations=self.activations, out_dtype=x.dtype)

    def extra_repr(self) -> str:
        text = f"{super().extra_repr()}, scheme={self.scheme}"
        return text + (f", activations={str(self.activations)!r}" if self.activations else "")

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_bits(tensor: Tensor) -> Tensor:
            result = function(tensor)  # `Module.type` converts even integers
            return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

        self.compute_dtype = function(torch.empty(0, dtype=self.compute_dtype)).dtype
        super()._apply(keeping_bits, recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        foreign_saves.check_caller()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Flux's LoRA loader looks "weight" up here. It holds the format, so that another scheme's bytes are refused.
        destination[f"{prefix}weight"] = torch.tensor(self._format, dtype=torch.uint8)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        found = state_dict.pop(f"{prefix}weight", None)
        if found is not None and (found.ndim != 1 or found.tolist() != self._format):
            rest[-1].append(f"{prefix}weight is packed as {bytes(self._format).decode()}, and the state's is not")
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)


class _Weight(TensorLike):
    """What a `PackedLinear` shows as its weight."""

    requires_grad, grad, ndim = False, None, 2

    def __init__(self, layer: PackedLinear) -> None:
        super().__init__()
        self.__dict__["layer"] = layer
        self.shape = torch.Size((layer.out_features, layer.in_features))

    @property
    def dtype(self) -> torch.dtype:
        return self.layer.compute_dtype

    @property
    def device(self) -> torch.device:
        return self.layer.weight_elements.device

    def _as_tensor(self) -> Tensor:
        if self.device.type == "meta":  # it is offloaded
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        return dequantize(self.layer.value, self.dtype)

    dequantize = _as_tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return call_read_only(function, arguments, keywords or {})


def fp8_row_linear(x: Tensor, elements: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `nf.linear` for fp8_row weights and activations in torch's own operations.

    Inductor cannot see into our operator. Written like this, the quantization joins the kernel that computes `x`, and
    projections of the same input share that kernel.
    """
    rows = x.reshape(-1, x.shape[-1]).float()
    x_scales = (rows.abs().amax(-1, keepdim=True) / _E4M3_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (rows / x_scales).clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)
    w, w_scales = elements.view(torch.float8_e4m3fn).T, scales.view(torch.float32).reshape(1, -1)
    y = torch_internals.scaled_mm(codes, w, x_scales, w_scales, bias=bias, out_dtype=x.dtype)
    return y.reshape(*x.shape[:-1], elements.shape[0])


def _takes_scaled_mm(x: Tensor, bias: Tensor | None) -> bool:
    operands = [x] if bias is None else [x, bias]
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    is_bfloat16 = all(each.dtype == torch.bfloat16 for each in operands)
    return bool(x.is_cuda and is_bfloat16 and not needs_gradient and _has_row_scaling(x.device.index))


@torch_internals.dynamo_constant
def _has_row_scaling(index: int) -> bool:
    from narrowfloat.backends.gpu.runtime.device import target_at

    return target_at(index).capability >= 89
