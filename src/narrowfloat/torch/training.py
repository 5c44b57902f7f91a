"""`TrainingLinear`: full-precision weights, with all three products in FP8 or FP4."""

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
from narrowfloat.recipes.plan import select
from narrowfloat.torch.nn.packed_weight import autocast_dtype, view_bits
from narrowfloat.torch.selection import PACKED_BY_DEFAULT, ModelReport, candidates, skipped_modules, summarize
from narrowfloat.torch_internals import run_eagerly, torch_mode


class _Recipe(NamedTuple):
    activations: Scheme  # and gradients
    weights: Scheme
    transform: Hadamard | None = None  # of both operands of the weight's gradient
    gradient_rounding: str = "nearest_even"
    gradient_rule: str | None = None
    fuses_bias: bool = True


_RECIPES = {
    "fp8_row": _Recipe(schemes.fp8_row, schemes.fp8_row),
    "fp8_block": _Recipe(schemes.fp8_group, schemes.fp8_block, fuses_bias=False),  # cuBLAS takes none with blocks
    "mxfp8": _Recipe(schemes.mxfp8, schemes.mxfp8),
    # The default rule clips a block's largest values, which would bias the gradient.
    "mxfp4": _Recipe(schemes.mxfp4, schemes.mxfp4, Hadamard(), "stochastic", "rceil"),
    "nvfp4": _Recipe(schemes.nvfp4, replace(schemes.nvfp4, block=(16, 16)), Hadamard(), "stochastic"),
}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class TrainingLinear(nn.Linear):
    """An `nn.Linear` that quantizes the operands of its output's product and of both its gradients' products.

    The parameters stay as they are. What it saves for the backward pass is quantized.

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
        name = _recipe_name("TrainingLinear", scheme)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.scheme = name

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if torch_mode("TrainingLinear", input) == "transformed":
            run_eagerly(_refuse_transforms, input, weight, bias)
        dtype = _check(input, weight)
        x = input.reshape(math.prod(input.shape[:-1]), weight.shape[1])
        if not torch.is_grad_enabled():  # a Function would still be told that its parameters need gradients
            x, weight = x.detach(), weight.detach()
        y = _Products.apply(x, weight, bias, self.scheme, dtype)
        return y.view(*input.shape[:-1], weight.shape[0])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme!r}"


def convert_for_training(
    model: nn.Module, scheme: str | Scheme, *, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> ModelReport:
    """Turns each `nn.Linear` into a `TrainingLinear`, in place. Its parameters, ties and hooks stay the same objects.

    Output heads and routers are kept. Call it before wrapping the model for DDP or FSDP, and before compiling.

    Args:
        include, exclude: globs over the modules' names, as in `quantize_model`.
    """
    recipe = _recipe_name("convert_for_training", scheme)
    first_names = {f"{name}.weight": module for name, module in model.named_modules()}  # a module may have several
    layers = [
        replace(each, obstacle=_obstacle(first_names[each.name]), tie=None)
        for each in candidates(model)
        if each.name in first_names
    ]
    selected, kept = select(layers, include, exclude, PACKED_BY_DEFAULT)
    chosen, skipped = tuple(layer.module for (layer,) in selected), skipped_modules(kept)
    if not chosen:
        raise InvalidValueError(
            f"convert_for_training: nothing to convert ({summarize(skipped)})", "pass a model that has nn.Linear layers"
        )
    for name in chosen:
        module = first_names[f"{name}.weight"]
        module.__class__, module.scheme = TrainingLinear, recipe
    return ModelReport(chosen, skipped)


def _obstacle(module: nn.Module) -> str | None:
    return None if type(module) in (nn.Linear, TrainingLinear) else f"a {type(module).__name__}, not a plain nn.Linear"


class _Products(torch.autograd.Function):
    """Every product is a `linear` of two row-major matrices blocked along their rows, which FP8 tensor cores need."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scheme: str, dtype: Any) -> Tensor:
        recipe = _RECIPES[scheme]
        x_rows, x_turned = _quantize(x, recipe.activations, context.needs_input_grad[1], recipe.transform)
        w_rows, w_turned = _quantize(weight, recipe.weights, context.needs_input_grad[0])
        context.save_for_backward(*_take_apart(x_turned), *_take_apart(w_turned))
        context.scheme, context.dtype = scheme, dtype
        if bias is None or recipe.fuses_bias:
            y = linear(x_rows, w_rows, None if bias is None else bias.to(dtype), out_dtype=dtype)
        else:
            y = linear(x_rows, w_rows, out_dtype=dtype).add_(bias.to(dtype))
        return y.detach()  # torch forbids changing in place a view that was made in here

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        recipe, saved = _RECIPES[context.scheme], context.saved_tensors
        needs_x, needs_weight, needs_bias = context.needs_input_grad[:3]
        of_x = of_weight = of_bias = None
        if needs_x or needs_weight:
            seed = _draw_seed(gradient.device) if recipe.gradient_rounding == "stochastic" else None
            options = {"scale_rule": recipe.gradient_rule, "rounding": recipe.gradient_rounding, "seed": seed}
            rows, turned = _quantize(gradient, recipe.activations, needs_weight, recipe.transform, **options)
        if needs_x:
            w_turned = _put_together(saved[3:], recipe.weights, gradient.shape[1], None)
            of_x = linear(rows, w_turned, out_dtype=context.dtype)
        if needs_weight:
            x_turned = _put_together(saved[:3], recipe.activations, gradient.shape[0], recipe.transform)
            of_weight = linear(turned, x_turned, out_dtype=context.dtype)
        if needs_bias:
            of_bias = gradient.sum(0, dtype=torch.float32)
        return of_x, of_weight, of_bias, None, None


def _quantize(
    x: Tensor, scheme: Scheme, both: bool, transform: Hadamard | None = None, **options: Any
) -> tuple[Quantized, Quantized | None]:
    """`x`, and if `both` also `x.T` after the transform, each blocked along its rows."""
    if not both:
        return quantize(x, scheme, **options), None
    rows, columns = quantize_both(x, scheme, transform=transform, **options)
    return rows, columns.T


def _draw_seed(device: torch.device) -> Tensor:
    """From torch's generator, which CUDA graphs and the compiler advance. Ranks often seed theirs alike.

    It is drawn in the backward pass, so running the forward pass again for a checkpoint cannot affect it.
    """
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.randint(1 << 62, (1,), device=device) + (torch.distributed.get_rank() if is_distributed else 0)


def _take_apart(q: Quantized | None) -> tuple[Tensor | None, ...]:
    """As tensors, since checkpointing and offloading see nothing else."""
    if q is None:
        return None, None, None
    return q.elements.data, q.scales.data if q.scheme.scale.is_narrow else q.scales, q.tensor_scale


def _put_together(parts: Sequence[Any], scheme: Scheme, columns: int, transform: Hadamard | None) -> Quantized:
    elements, scales, tensor_scale = parts
    return view_bits(elements, scales, tensor_scale, scheme, (elements.shape[0], columns), -1, transform)


def _recipe_name(operation: str, scheme: str | Scheme) -> str:
    name = scheme if isinstance(scheme, str) else parse_scheme(operation, scheme).name
    return check_choice(operation, "scheme", name.lower(), _RECIPES)


def _refuse_transforms(*operands: Tensor | None) -> None:
    """A recipe says how gradients are quantized, and nothing of tangents or of batches."""
    if torch._C._are_functorch_transforms_active() or any(
        each is not None and torch.autograd.forward_ad.unpack_dual(each).tangent is not None for each in operands
    ):
        raise InvalidTypeError(
            "TrainingLinear: it does not run under torch.func, torch.vmap or forward-mode AD",
            "use backward() or torch.autograd.grad, or exclude the layer from convert_for_training",
        )


def _check(x: Tensor, weight: Tensor) -> torch.dtype:
    """The products' dtype. Under autocast the operands are quantized as they are, which saves a pass and a rounding."""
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
