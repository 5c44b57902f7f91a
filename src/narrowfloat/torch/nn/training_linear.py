"""`TrainingLinear`: a linear layer with high-precision weights, whose three GEMMs run in FP8 or FP4."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import InvalidTypeError, InvalidValueError, check_choice
from narrowfloat.formats import schemes
from narrowfloat.formats.schemes import Scheme, parse_scheme
from narrowfloat.formats.transforms import Hadamard
from narrowfloat.ops.gemm import linear
from narrowfloat.ops.quantize import quantize, quantize_both
from narrowfloat.ops.torch import operators  # noqa: F401  (registers the operators)
from narrowfloat.ops.torch.flattening import flatten
from narrowfloat.torch.nn.packed_weight import autocast_dtype, view_bits
from narrowfloat.torch_internals import are_transforms_active, run_eagerly, torch_mode


class _GemmConfig(NamedTuple):
    """How the operands of the three GEMMs are quantized."""

    activations: Scheme  # output gradients use it too
    weights: Scheme
    transform: Hadamard | None = None  # applied to both operands of the weight gradient's GEMM
    gradient_rounding: str = "nearest_even"
    gradient_scale_rule: str | None = None
    fuses_bias: bool = True


_GEMM_CONFIGS = {
    "fp8_row": _GemmConfig(schemes.fp8_row, schemes.fp8_row),
    # The block-scaled GEMM of cuBLAS takes no bias.
    "fp8_block": _GemmConfig(schemes.fp8_group, schemes.fp8_block, fuses_bias=False),
    "mxfp8": _GemmConfig(schemes.mxfp8, schemes.mxfp8),
    # The default scale rule clips a block's largest values, which would bias the gradient.
    "mxfp4": _GemmConfig(schemes.mxfp4, schemes.mxfp4, Hadamard(), "stochastic", "rceil"),
    "nvfp4": _GemmConfig(schemes.nvfp4, replace(schemes.nvfp4, block=(16, 16)), Hadamard(), "stochastic"),
}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class TrainingLinear(nn.Linear):
    """An `nn.Linear` whose forward, input-gradient and weight-gradient GEMMs take quantized operands.

    The parameters stay in high precision. The tensors that it saves for the backward pass are quantized. All arguments
    except `scheme` are those of `nn.Linear`.

    Args:
        scheme: "fp8_row", "fp8_block", "mxfp8", "mxfp4" or "nvfp4".
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: str | Scheme,
    ) -> None:
        name = parse_training_scheme("TrainingLinear", scheme)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.scheme = name

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if torch_mode("TrainingLinear", input) == "transformed":
            run_eagerly(_refuse_transforms, input, weight, bias)
        dtype = _output_dtype(input, weight)
        x = input.reshape(math.prod(input.shape[:-1]), weight.shape[1])
        if not torch.is_grad_enabled():  # a Function would still be told that its parameters need gradients
            x, weight = x.detach(), weight.detach()
        y = _QuantizedLinear.apply(x, weight, bias, self.scheme, dtype)
        return y.view(*input.shape[:-1], weight.shape[0])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme!r}"


class _QuantizedLinear(torch.autograd.Function):
    """Each GEMM takes two row-major matrices that are blocked along K, as FP8 tensor cores require."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scheme: str, dtype: Any) -> Tensor:
        config = _GEMM_CONFIGS[scheme]
        x_quantized, x_transposed = _quantize(x, config.activations, context.needs_input_grad[1], config.transform)
        w_quantized, w_transposed = _quantize(weight, config.weights, context.needs_input_grad[0])
        context.save_for_backward(*_to_tensors(x_transposed), *_to_tensors(w_transposed))
        context.scheme, context.dtype = scheme, dtype
        if bias is None or config.fuses_bias:
            y = _linear(x_quantized, w_quantized, None if bias is None else bias.to(dtype), dtype)
        else:
            y = _linear(x_quantized, w_quantized, None, dtype).add_(bias.to(dtype))
        return y.detach()  # torch forbids in-place changes to a view that a Function returns

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        config, saved = _GEMM_CONFIGS[context.scheme], context.saved_tensors
        needs_x, needs_weight, needs_bias = context.needs_input_grad[:3]
        x_grad = weight_grad = bias_grad = None
        if needs_x or needs_weight:
            seed = _draw_seed(gradient.device) if config.gradient_rounding == "stochastic" else None
            options = {"scale_rule": config.gradient_scale_rule, "rounding": config.gradient_rounding, "seed": seed}
            grad, grad_transposed = _quantize(gradient, config.activations, needs_weight, config.transform, **options)
        if needs_x:
            w_transposed = _from_tensors(saved[3:], config.weights, gradient.shape[1], None)
            x_grad = _linear(grad, w_transposed, None, context.dtype)
        if needs_weight:
            x_transposed = _from_tensors(saved[:3], config.activations, gradient.shape[0], config.transform)
            weight_grad = _linear(grad_transposed, x_transposed, None, context.dtype)
        if needs_bias:
            bias_grad = gradient.sum(0, dtype=torch.float32)
        return x_grad, weight_grad, bias_grad, None, None


def _linear(x: Any, w: Quantized, bias: Tensor | None, dtype: Any) -> Tensor:
    """On a GPU, block-scaled operands may be expanded whole: a training step can spare that memory."""
    if not (w.scheme.scale.is_narrow and w.elements.data.is_cuda):
        return linear(x, w, bias, out_dtype=dtype)
    operands = *flatten("TrainingLinear", "x", x), *flatten("TrainingLinear", "w", w)
    return torch.ops.narrowfloat.expanded_linear(*operands, bias, dtype)


def _quantize(
    x: Tensor, scheme: Scheme, needs_transpose: bool, transform: Hadamard | None = None, **options: Any
) -> tuple[Quantized, Quantized | None]:
    """Quantizes `x`, and if needed the transformed `x.T`. Each is blocked along its last axis."""
    if not needs_transpose:
        return quantize(x, scheme, **options), None
    rows, columns = quantize_both(x, scheme, transform=transform, **options)
    return rows, columns.T


def _draw_seed(device: torch.device) -> Tensor:
    """Draws from torch's generator, which CUDA graphs advance, and adds the rank because ranks often share a seed.

    Only the backward pass draws, so activation checkpointing cannot change the seed by repeating the forward pass.
    """
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.randint(1 << 62, (1,), device=device) + (torch.distributed.get_rank() if is_distributed else 0)


def _to_tensors(q: Quantized | None) -> tuple[Tensor | None, ...]:
    """Returns the parts as plain tensors, because activation checkpointing and offloading handle nothing else."""
    if q is None:
        return None, None, None
    return q.elements.data, q.scales.data if q.scheme.scale.is_narrow else q.scales, q.tensor_scale


def _from_tensors(parts: Sequence[Any], scheme: Scheme, columns: int, transform: Hadamard | None) -> Quantized:
    elements, scales, tensor_scale = parts
    return view_bits(elements, scales, tensor_scale, scheme, (elements.shape[0], columns), -1, transform)


def parse_training_scheme(operation: str, scheme: str | Scheme) -> str:
    name = scheme if isinstance(scheme, str) else parse_scheme(operation, scheme).name
    return check_choice(operation, "scheme", name.lower(), _GEMM_CONFIGS)


def _refuse_transforms(*operands: Tensor | None) -> None:
    """The quantization of tangents and of vmap's batches is not defined."""
    if are_transforms_active() or any(
        each is not None and torch.autograd.forward_ad.unpack_dual(each).tangent is not None for each in operands
    ):
        raise InvalidTypeError(
            "TrainingLinear: the layer does not run under torch.func, torch.vmap or forward-mode AD",
            "use backward() or torch.autograd.grad, or exclude the layer from convert_for_training",
        )


def _output_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Checks the input, and returns the output's dtype. Autocast sets only that, which saves the operands a cast."""
    if x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise InvalidValueError(
            f"TrainingLinear: the input has the shape {tuple(x.shape)}", f"pass one that ends in {weight.shape[1]}"
        )
    autocast = autocast_dtype(x)
    if x.dtype not in _FLOATS or weight.dtype not in _FLOATS or (autocast is None and x.dtype != weight.dtype):
        raise InvalidTypeError(
            f"TrainingLinear: the input is {x.dtype} and the weight {weight.dtype}",
            "use float32, bfloat16 or float16, and the same for both except under autocast",
        )
    return x.dtype if autocast is None else autocast
